//! Jobs whose provider has a fallback. Calls are in `http/v1/fallback.rs`.

use std::collections::HashSet;

use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::batch_files;

/// `rig` with a fallback that has this `script`, and costs ten times as much.
pub fn with_spare(
    rig: Rig,
    script: impl Fn(&Request) -> Reply + Send + Sync + 'static,
) -> (Rig, Provider) {
    let spare = Provider::start(script);
    let price = |usd: f64| json!({"input": usd, "output": usd});
    let settings = json!({"baseUrl": spare.url(), "model": "reserve", "price": price(10.0)});
    let rig = rig.config(json!({"providers": {"spare": settings}}));
    (rig.provider_config(json!({"fallback": ["spare"], "price": price(1.0)})), spare)
}

/// The ways in which a provider is out.
pub const TROUBLES: [fn(&Request) -> Reply; 4] = [
    |_| Reply::error(503, "server_error", "Overloaded."),
    |_| Reply::error(429, "insufficient_quota", "You exceeded your current quota."),
    |_| Reply::error(429, "rate_limit_exceeded", "Slow down.").header("retry-after", 300),
    |_| Reply::error(529, "overloaded_error", "Overloaded.").header("retry-after", 300),
];

fn labels(request: &Request) -> Reply {
    Reply::each(request, |prompt| label_of(prompt).into())
}

fn of_labels(count: usize) -> Value {
    let mut job = Workload::Choices(300).arguments(count);
    merge(&mut job, json!({"mode": "consolidate"}));
    job
}

fn count_by(tasks: &[Value], model: &str) -> usize {
    tasks.iter().filter(|task| task["answered_by"] == model).count()
}

#[test]
fn a_job_goes_to_the_fallback_once_and_is_billed_at_its_price() {
    for trouble in TROUBLES {
        let (rig, spare) = with_spare(Rig::new(trouble), Reply::sound);
        let (host, prompts) = (rig.batcher(), prompts("question", 200));
        let list = host.call("submit_prompts", json!({"prompts": prompts, "mode": "consolidate"}));
        let tasks = host.all_tasks(&list);
        assert_answered(&tasks, &prompts);
        assert_eq!((count_by(&tasks, "reserve"), spare.texts().len()), (200, 200));
        assert!(
            spare.count() < 30 && rig.provider.count() < 60,
            "{} {}",
            spare.count(),
            rig.provider.count()
        );
        assert_near(&list["savings"]["estimated_cost_usd"], spare.tokens() as f64 * 1e-5, 0.001);
        assert_eq!(rig.metrics(200)["total"]["total_tokens"], spare.tokens());
    }
}

#[test]
fn it_gets_nothing_while_the_provider_is_well_or_only_refuses_a_task_or_stumbles() {
    let rig = Rig::new(|request| match request.texts().concat() {
        _ if request.number == 0 => Reply::error(500, "server_error", "Oops."),
        _ if request.number == 1 => {
            Reply::error(429, "rate_limit_exceeded", "Slow down.").header("retry-after", 1)
        }
        text if text.contains("rude") => Reply::error(400, "content_filter", "Filtered."),
        text if text.contains("malformed") => Reply::error(400, "invalid_request_error", "Bad."),
        text if text.contains("poison") => Reply::error(500, "server_error", "Oops."),
        _ => Reply::sound(request),
    });
    let (rig, spare) = with_spare(rig, Reply::sound);
    let host = rig.batcher();
    for (prompt, status) in [
        ("fine", "done"),
        ("rude", "failed"),
        ("malformed", "failed"),
        ("poison", "failed"),
        ("fine", "done"),
    ] {
        assert_eq!(
            host.call("submit_prompt", json!({"prompt": prompt}))["status"],
            status,
            "{prompt}"
        );
    }
    assert_eq!(spare.count(), 0);
}

#[test]
fn a_job_moves_midway_and_returns_and_each_model_is_tested_for_itself() {
    let slow = |request: &Request| labels(request).after(ms(40));
    let (rig, spare) = with_spare(Rig::new(slow), slow);
    let rig = rig.config(
        json!({"providers": {"default": {"maxConcurrent": 4}, "spare": {"maxConcurrent": 2}}}),
    );
    let (host, mut job) = (rig.batcher(), of_labels(4_000));
    job["wait_ms"] = json!(0);
    let list = host.call("submit_prompts", job.clone());
    rig.provider.request(100);
    rig.provider.go_down();
    spare.request(70);
    let before = rig.provider.count();
    rig.provider.come_back();
    let (list, wrong) = labelled(&host, &job, &list);
    let tasks = host.all_tasks(&host.call("get_results", json!({"job_id": list["job_id"]})));
    assert_eq!((wrong, count_by(&tasks, "reserve") + count_by(&tasks, "scripted")), (0, 4_000));
    assert!(
        count_by(&tasks, "reserve") > 200 && rig.provider.count() > before + 100,
        "{}",
        list["plans"]
    );
    assert!(spare.requests().iter().filter(|it| it.is_lone()).count() > 20);
    assert_eq!(list["plans"][2]["tasks"], count_by(&tasks, "reserve"), "{}", list["plans"]);
}

#[test]
fn trust_in_the_provider_is_not_lent_to_a_fallback_that_batches_badly() {
    let (rig, spare) = with_spare(Rig::new(labels), |request| match request.is_lone() {
        true => labels(request),
        false => Reply::each(request, |_| label_of("any").into()),
    });
    let job = of_labels(300);
    assert_eq!((label(&rig, &job).1, spare.count()), (0, 0));
    rig.provider.go_down();
    assert_eq!(label(&rig, &job).1, 0);
}

#[test]
fn a_job_with_a_guarantee_waits_for_its_own_model_and_holds_up_no_other() {
    let (rig, spare) = with_spare(Rig::new(labels), Reply::sound);
    let host = rig.batcher();
    host.call("submit_prompt", json!({"prompt": "first"}));
    rig.provider.go_down();
    let mut job = of_labels(200);
    merge(&mut job, json!({"guarantee": 0.9, "wait_ms": 0, "priority": 9}));
    let list = host.call("submit_prompts", job.clone());
    host.held_up_by("outage");
    assert_eq!(host.call("submit_prompt", json!({"prompt": "other"}))["answered_by"], "reserve");
    rig.provider.come_back();
    assert_eq!((labelled(&host, &job, &list).1, spare.texts()), (0, vec!["other".to_owned()]));
}

#[test]
fn the_next_in_the_chain_answers_and_a_job_fails_when_all_are_out() {
    let ((rig, second), third) =
        (with_spare(Rig::new(TROUBLES[0]), TROUBLES[1]), Provider::start(Reply::sound));
    let more = json!({"spare": {"fallback": ["third"]}, "third": {"baseUrl": third.url(), "model": "last"}});
    let rig = rig.config(json!({"providers": more}));
    assert_eq!(rig.batcher().call("submit_prompt", json!({"prompt": "a"}))["answered_by"], "last");
    assert_eq!(second.count(), 1);

    for troubles in
        [[TROUBLES[0], TROUBLES[1]], [TROUBLES[1], TROUBLES[1]], [TROUBLES[0], TROUBLES[0]]]
    {
        let (rig, spare) = with_spare(Rig::new(troubles[0]), troubles[1]);
        let list = rig.batcher().call(
            "submit_prompts",
            json!({"prompts": prompts("question", 3_000), "mode": "consolidate"}),
        );
        assert_eq!(list["counts"], json!({"failed": 3_000}));
        assert!(
            rig.provider.count() + spare.count() < 200,
            "{} {}",
            rig.provider.count(),
            spare.count()
        );
    }
}

#[test]
fn a_task_that_is_too_large_for_a_fallback_goes_to_the_next_or_fails_alone() {
    let ((rig, _small), large) =
        (with_spare(Rig::new(TROUBLES[0]), Reply::sound), Provider::start(Reply::sound));
    let rig = rig.config(json!({"providers": {"spare": {"contextTokens": 2_000}}}));
    let items = ["word ".repeat(5_000), "short".into()].map(|text| json!({"text": text}));
    let job = json!({"template": "{{ item.text }}", "items": items, "mode": "separate"});
    let list = rig.batcher().call("submit_prompts", job.clone());
    assert_failed(&tasks(&list)[0], "too_large");
    assert_eq!(tasks(&list)[1]["answered_by"], "reserve");

    let more = json!({"spare": {"fallback": ["large"]}, "large": {"baseUrl": large.url(), "model": "large"}});
    let list = rig.config(json!({"providers": more})).batcher().call("submit_prompts", job);
    assert_eq!(column(tasks(&list), "answered_by"), ["large", "reserve"]);
}

#[test]
fn a_file_names_who_answered_and_a_fallbacks_answer_is_not_reused() {
    let (rig, is_out) = Rig::faulty(TROUBLES[0]);
    let (rig, _spare) = with_spare(rig, Reply::sound);
    rig.write("rows.txt", "a\nb\na\n");
    let output = rig.run_rows(&["rows.txt", "--dedupe", "-o", "out.csv"]).expect_code(0);
    assert_mentions(&output.stderr, &["3 by reserve, as a fallback"]);
    assert_eq!(rig.read("out.csv").matches(",done,,reserve").count(), 3);
    is_out.set(false);
    rig.run(Program::Batcher, &["check"]);
    rig.run_rows(&["rows.txt", "--dedupe", "-o", "out.csv"]).expect_code(0);
    assert_eq!(rig.read("out.csv").matches(",done,,scripted").count(), 3);
}

#[test]
fn a_run_that_is_resumed_at_a_fallback_pays_for_no_row_twice() {
    // Alone, and in batches that the test holds back when the cap is reached.
    for (mode, cap) in [("separate", "0.2"), ("consolidate", "0.1")] {
        let ((rig, spare), job) = (with_spare(Rig::new(TROUBLES[1]), labels), of_labels(200));
        let run = || label_file(&rig, &job, &["--mode", mode, "--max-cost", cap]);
        let runs = (1..20).map(|number| (number, run())).find(|(_, (it, _))| it.code != Some(3));
        let (number, (output, wrong)) = runs.expect("each run gets further");
        assert!(number > 1 && wrong == 0, "{mode} {number} {wrong}");
        assert_eq!(count_by(&output.expect_code(0).json_lines(), "reserve"), 200);
        for is_lone in [true, false] {
            let requests = spare.requests().into_iter().filter(|it| it.is_lone() == is_lone);
            let asked: Vec<String> = requests.flat_map(|it| it.texts()).collect();
            assert_eq!(asked.iter().collect::<HashSet<_>>().len(), asked.len(), "{mode}");
        }
    }
}

#[test]
fn rows_that_its_own_model_has_answered_are_not_asked_again_in_an_outage() {
    let (rig, spare) = with_spare(Rig::new(labels), labels);
    label_file(&rig, &of_labels(150), &["--mode", "consolidate"]).0.expect_code(0);
    rig.provider.go_down();
    let (output, wrong) = label_file(&rig, &of_labels(300), &["--mode", "consolidate"]);
    assert_eq!((wrong, count_by(&output.json_lines(), "scripted")), (0, 150));
    assert!(spare.texts().iter().all(|text| row_of(text) >= 150));
}

#[test]
fn a_batch_file_names_the_fallback_and_its_merged_lines_reach_either_dialect() {
    for kind in ["openai", "anthropic"] {
        let (rig, spare) = with_spare(Rig::new(TROUBLES[1]), Reply::sound);
        let rig = rig.config(json!({"providers": {"spare": {"kind": kind}}}));
        rig.write("in.jsonl", batch_files::lines(3));
        let output = rig.run_rows(&["in.jsonl"]).expect_code(0);
        assert_mentions(&output.stderr, &["3 by reserve, as a fallback"]);
        for (line, prompt) in output.json_lines().iter().zip(prompts("q", 3)) {
            let body = &line["response"]["body"];
            assert_eq!(body["choices"][0]["message"]["content"], answer_to(&prompt));
            assert_eq!(body["model"], "reserve");
        }
        assert!(spare.count() == 1 && spare.request(0).system.starts_with("Be brief."));
    }
}

#[test]
fn a_cycle_an_unknown_name_and_an_ambiguous_alias_are_errors_of_the_configuration() {
    for (spare, words) in [
        (json!({"fallback": ["default"]}), ["providers.default.fallback", "cycle"]),
        (json!({"fallback": ["thrid"]}), ["providers.spare.fallback", "`thrid`"]),
        (json!({"aliases": ["scripted"]}), ["providers.spare.aliases", "provider `default`"]),
    ] {
        let rig =
            with_spare(Rig::sound(), Reply::sound).0.config(json!({"providers": {"spare": spare}}));
        assert_mentions(&rig.run(Program::Batcher, &["check"]).expect_code(2).stderr, &words);
    }
}
