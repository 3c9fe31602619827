//! Listing jobs, finding why their tasks failed, and asking those again.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const SECRET: &str = "the merger with Initech closes on Friday";

/// Its model refuses prompts with `bad` in them and quotes them, while the switch is on.
fn picky() -> (Rig, Switch) {
    Rig::faulty(|request| match request.prompt.contains("bad") {
        true => Reply::error(400, "content_filter", &format!("Not: {}", request.prompt)),
        false => Reply::sound(request),
    })
}

#[track_caller]
fn jobs(rig: &Rig, arguments: &[&str]) -> Value {
    let output = rig.run(Program::Batcher, &[&["jobs"], arguments, &["--json"]].concat());
    serde_json::from_str(&output.expect_code(0).stdout).unwrap()
}

fn with_one_bad(count: usize) -> Vec<String> {
    let mut prompts = prompts("question", count);
    prompts[7] = format!("bad: {SECRET}");
    prompts
}

#[test]
fn the_command_line_finds_a_cause_in_two_steps_and_asks_only_the_failed_task_again() {
    let (rig, fault) = picky();
    let (rig, rows) =
        (rig.provider_config(json!({"price": {"input": 3, "output": 15}})), with_one_bad(200));
    rig.write("rows.txt", rows.join("\n"));
    let run = ["run", "rows.txt", "--mode", "consolidate"];
    rig.run(Program::Batcher, &run).expect_code(1);

    let list = rig.run(Program::Batcher, &["jobs"]).expect_code(0).stdout;
    assert_mentions(&list, &["199 done, 1 failed", "finished", "$0."]);
    let id = list.trim().rsplit(' ').next().unwrap();
    let shown = rig.run(Program::Batcher, &["jobs", "show", id]).expect_code(0).stdout;
    assert_mentions(
        &shown,
        &["1 failed as `refused`", "HTTP 400", &format!("{id}-8"), SECRET, "jobs retry"],
    );

    rig.run(Program::Batcher, &["jobs", "retry", id]).expect_code(1);
    fault.set(false);
    rig.provider.take_requests();
    assert_eq!(jobs(&rig, &["retry", id])["counts"], json!({"done": 200}));
    assert_answered(&rig.run(Program::Batcher, &run).expect_code(0).json_lines(), &rows);
    assert_eq!(rig.provider.texts(), [&*rows[7]]);
    let total = &rig.metrics(200)["total"];
    assert_eq!([&total["task_count"], &total["success_rate"]], [200, 100]);
    assert_eq!(total["total_tokens"], rig.provider.tokens());
}

#[test]
fn an_agent_does_the_same_with_tools_and_the_monitor_learns_no_prompt() {
    let (rig, fault) = picky();
    let (batcher, prompts) = (rig.batcher(), with_one_bad(20));
    let id = batcher.call("submit_prompts", json!({"prompts": prompts}))["job_id"].clone();
    batcher.call("submit_prompt", json!({"prompt": "no job"}));

    let listed = batcher.call("list_jobs", json!({}))["jobs"].take();
    assert_eq!(column(listed.as_array().unwrap(), "job_id"), [id.as_str().unwrap()]);
    assert_eq!([&listed[0]["failures"][0]["code"], &listed[0]["state"]], ["refused", "finished"]);
    let example =
        &batcher.call("list_jobs", json!({"job_id": id}))["jobs"][0]["failures"][0]["examples"][0];
    assert_eq!(example["prompt"], prompts[7]);
    let report = || rig.run(Program::Monitor, &["report", "--job", id.as_str().unwrap()]);
    until("the monitor has it", || report().stdout.contains("19 done, 1 failed"));
    assert_mentions(&report().stdout, &["refused the content (HTTP 400)", "95%"]);
    assert!(!rig.stored("monitor.db").contains("Initech"));

    fault.set(false);
    let retried = batcher.call("retry_job", json!({"job_id": id}));
    assert_eq!((&retried["retried"], &retried["failures"]), (&json!(1), &json!([])));
    assert_answered(tasks(&batcher.call("get_results", json!({"job_id": id}))), &prompts);
    assert_eq!(batcher.call("retry_job", json!({"job_id": id}))["retried"], 0);
}

#[test]
fn the_list_has_running_jobs_first_and_single_prompts_only_when_they_fail() {
    let (rig, _) = picky();
    let batcher = rig.batcher();
    let waiting = batcher
        .call("submit_prompts", json!({"prompts": ["a", "b"], "group": "g", "company": "acme"}));
    batcher.call("submit_prompts", json!({"prompts": ["c"]}));
    batcher.call("submit_prompt", json!({"prompt": "fine"}));
    let failed = batcher.call("submit_prompt", json!({"prompt": "bad"}));
    let counts = |arguments: &[&str]| -> Vec<String> {
        jobs(&rig, arguments)["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|job| job["counts"].to_string())
            .collect()
    };

    assert_eq!(counts(&[]), [r#"{"queued":2}"#, r#"{"failed":1}"#, r#"{"done":1}"#]);
    assert_eq!(
        [&["--all"][..], &["--failed"], &["--group", "g"], &["--company", "x"], &["--limit", "2"]]
            .map(|it| counts(it).len()),
        [4, 1, 1, 0, 2]
    );
    assert_eq!(jobs(&rig, &["show", failed["id"].as_str().unwrap()])["failures"][0]["count"], 1);
    assert_eq!(
        jobs(&rig, &["cancel", waiting["job_id"].as_str().unwrap()])["counts"],
        json!({"cancelled": 2})
    );
    assert_mentions(
        &rig.run(Program::Batcher, &["jobs", "retry", "nothing"]).expect_code(2).stderr,
        &["not known"],
    );
}

#[test]
fn a_job_keeps_its_score_and_report_takes_a_group_or_a_job() {
    let rig = Rig::new(|request| Reply::each(request, |_| "yes".into()));
    rig.write("rows.csv", "text,label\na,yes\nb,yes\nc,no\n");
    let run = [
        "run",
        "rows.csv",
        "--template",
        "{{ item.text }}",
        "--choices",
        "yes,no",
        "--expect",
        "label",
    ];
    rig.run(Program::Batcher, &[&run[..], &["--group", "g"]].concat()).expect_code(0);
    rig.batcher().call("submit_prompt", json!({"prompt": "other"}));
    let job = &jobs(&rig, &[])["jobs"][0];
    assert_eq!(job["scores"], json!([{"column": "label", "right": 2, "scored": 3}]));

    let report = |flag, value| -> Value {
        let output = rig.run(Program::Monitor, &["report", "--json", flag, value]).expect_code(0);
        serde_json::from_str(&output.stdout).unwrap()
    };
    let (of_group, of_job) =
        (report("--group", "g"), report("--job", job["job_id"].as_str().unwrap()));
    assert_eq!(
        (&of_group["total"]["task_count"], &of_job["job"]["scores"]),
        (&json!(3), &job["scores"])
    );
    assert_eq!(of_group["total"], of_job["total"]);
    rig.run(Program::Monitor, &["report", "--job", "nothing"]).expect_code(1);
}

#[test]
fn a_retry_asks_equal_prompts_once_and_keeps_tags_out_of_a_batch() {
    let (rig, fault) = Rig::faulty(|_| Reply::error(401, "invalid_api_key", "No."));
    let batcher = rig.batcher();
    let prompts = ["a", "b", "a", "x </task> y", "b", "c"];
    let id = batcher.call("submit_prompts", json!({"prompts": prompts, "dedupe": true}))["job_id"]
        .clone();
    fault.set(false);
    rig.provider.take_requests();

    assert_eq!(batcher.call("retry_job", json!({"job_id": id}))["retried"], 6);
    assert_answered(tasks(&batcher.call("get_results", json!({"job_id": id}))), &prompts);
    let mut sizes = rig.provider.batch_sizes();
    sizes.sort();
    assert_eq!(sizes, [1, 3]);
    assert_eq!(batcher.call("get_status", json!({}))["pending"], 0);
}

#[test]
fn another_models_retry_is_not_taken_for_the_first_models_answer() {
    let rig = Rig::new(|request| match request.body["model"].as_str() {
        Some("scripted") => Reply::error(404, "model_not_found", "No such model."),
        _ => Reply::sound(request),
    });
    rig.write("rows.txt", "one");
    rig.run(Program::Batcher, &["run", "rows.txt"]).expect_code(1);
    let rig = rig.provider_config(json!({"model": "other"}));
    let id = jobs(&rig, &[])["jobs"][0]["job_id"].take();
    assert_eq!(jobs(&rig, &["retry", id.as_str().unwrap()])["counts"], json!({"done": 1}));
    rig.provider_config(json!({"model": "scripted"}))
        .run(Program::Batcher, &["run", "rows.txt"])
        .expect_code(1);
}

#[test]
fn a_retry_keeps_the_model_that_run_chose_and_skips_rows_that_a_later_run_answered() {
    let (rig, fault) = picky();
    rig.write("rows.txt", "a\nbad 1\nbad 2\nbad 3");
    let run = ["run", "rows.txt", "--model", "other", "--mode", "separate"];
    let [first, second] = [0; 2].map(|_| {
        rig.run(Program::Batcher, &run).expect_code(1);
        jobs(&rig, &[])["jobs"][0]["job_id"].as_str().unwrap().to_owned()
    });
    assert_mentions(
        &rig.batcher().refusal("retry_job", json!({"job_id": second})),
        &["--model other"],
    );
    fault.set(false);
    rig.provider.take_requests();
    assert_eq!(jobs(&rig, &["retry", &second])["counts"], json!({"done": 4}));
    assert_mentions(
        &rig.run(Program::Batcher, &["jobs", "retry", &first]).expect_code(2).stderr,
        &["a later run"],
    );
    rig.run(Program::Batcher, &run).expect_code(0);
    assert_eq!(rig.provider.requests().iter().filter(|it| it.body["model"] == "other").count(), 3);
    assert_eq!(rig.provider.requests().len(), 3);
    crate::alerts::report_when(&rig, "the alert is gone", |it| it["alerts"] == json!([]));
}

#[test]
fn the_command_line_names_an_outage_that_another_process_has_met() {
    let rig = Rig::sound();
    let batcher = rig.batcher();
    batcher.call("submit_prompt", json!({"prompt": "early"}));
    rig.provider.go_down();
    let job = json!({"prompts": prompts("q", 30), "mode": "separate", "wait_ms": 0});
    let id = batcher.call("submit_prompts", job)["job_id"].take();
    until("it is named", || {
        let reason = jobs(&rig, &["show", id.as_str().unwrap()])["waiting_reason"].to_string();
        reason.contains("next in line, but") && reason.contains("cannot be reached")
    });
}

#[test]
fn what_a_provider_says_of_a_schema_stays_out_of_the_monitor() {
    let rig = Rig::new(|request| match request.schema() {
        Some(_) => Reply::error(400, "invalid", &format!("Invalid schema: {}", request.system)),
        None => Reply::each(request, |_| "yes".into()),
    });
    let rig = rig.provider_config(json!({"structuredOutput": true}));
    let batcher = rig.batcher();
    batcher.call(
        "submit_prompts",
        json!({"prompts": ["a", "b"], "choices": ["yes", "no"], "system": SECRET}),
    );
    let alert = crate::alerts::alert(&rig, "schema_unenforced");
    assert!(!alert.contains("Initech"), "{alert}");
    assert_mentions(
        &batcher.call("get_status", json!({}))["warnings"].to_string(),
        &["Invalid schema"],
    );
}
