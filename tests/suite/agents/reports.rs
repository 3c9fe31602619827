//! Scores, reviews, recipes and files with the input's columns.

use super::*;

const ROWS: &str = "id,text,team\n7,invoice late,billing\n8,cannot sign in,login\n9,invoice page is blank,login\n10,,\n";

fn tickets() -> (Rig, Value) {
    let rig = Rig::new(|request| {
        Reply::each(request, |text| {
            if text.contains("invoice") { "billing" } else { "login" }.into()
        })
    });
    rig.write("work/tickets.csv", ROWS);
    let job = json!({"items_file": "tickets.csv", "template": "{{ item.text }}", "choices": ["billing", "login"]});
    (rig.config(json!({"roots": ["work"]})), job)
}

fn with(mut job: Value, more: Value) -> Value {
    merge(&mut job, more);
    job
}

#[test]
fn the_file_and_the_scores_are_those_of_run_whichever_call_asks_for_them() {
    let (rig, job) = tickets();
    let flags = [
        "--template",
        "{{ item.text }}",
        "--choices",
        "billing,login",
        "--expect",
        "team",
        "--review",
        "1",
    ];
    let run =
        rig.run_rows(&[&["work/tickets.csv", "--json", "-o", "run.csv"], &flags[..]].concat());
    let (summary, host) = (run.expect_code(0).json_lines().remove(0), rig.batcher());
    let wishes = json!({"expect": "team", "review": 1});
    for (name, at_first, later) in [
        ("first.csv", with(wishes.clone(), json!({"output_file": "first.csv"})), None),
        ("later.csv", json!({}), Some(wishes.clone())),
        ("kept.csv", wishes, Some(json!({}))),
    ] {
        let mut list = host.call("submit_prompts", with(job.clone(), at_first));
        if let Some(later) = later {
            list = host.call(
                "get_results",
                with(later, json!({"job_id": list["job_id"], "output_file": name})),
            );
        }
        assert_eq!(rig.read(&format!("work/{name}")), rig.read("run.csv"), "{name}");
        assert_eq!((&list["scores"], &list["written"]), (&summary["scores"], &json!(4)));
        assert_eq!(
            (&list["mistakes"][0]["label"], &list["mistakes"][0]["reason"]),
            (&json!("3"), &json!("team is login"))
        );
        assert_eq!(list["review"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn a_filter_keeps_each_answer_beside_its_row_and_changed_rows_get_none() {
    let (rig, job) = tickets();
    let host = rig.batcher();
    let id = host.call("submit_prompts", job)["job_id"].take();
    let write = |name| {
        host.call("get_results", json!({"job_id": id, "answer": "login", "output_file": name}))
    };
    write("login.csv");
    assert!(
        rig.read("work/login.csv")
            .trim_end()
            .ends_with("error\r\n8,cannot sign in,login,login,done,"),
        "{}",
        rig.read("work/login.csv")
    );

    rig.write("work/tickets.csv", ROWS.replace("7,invoice late,billing\n", ""));
    assert_mentions(&write("moved.csv")["warnings"].to_string(), &["have changed"]);
    assert!(rig.read("work/moved.csv").contains("id,label,answer"));
}

#[test]
fn what_cannot_be_done_is_refused_before_anything_is_sent() {
    let (rig, job) = tickets();
    let host = rig.batcher();
    for (more, words) in [
        (json!({"expect": "tema"}), "team"),
        (json!({"output_file": "tickets.csv"}), "exists"),
        (json!({"save_recipe": "tickets.csv"}), ".toml"),
        (json!({"items_file": null, "items": [{"text": "a"}], "expect": "team"}), "items_file"),
    ] {
        assert_mentions(&host.refusal("submit_prompts", with(job.clone(), more)), &[words]);
    }
    assert_eq!((rig.provider.count(), rig.read("work/tickets.csv")), (0, ROWS.into()));
}

#[test]
fn a_saved_recipe_asks_the_same_again() {
    let (rig, job) = tickets();
    let host = rig.batcher();
    let job = with(job, json!({"save_recipe": "triage.toml"}));
    host.call("submit_prompts", with(job.clone(), json!({"dry_run": true})));
    let first = host.call("submit_prompts", job);
    let again =
        host.call("submit_prompts", json!({"items_file": "tickets.csv", "recipe": "triage.toml"}));
    assert_eq!(column(tasks(&again), "answer"), column(tasks(&first), "answer"));
    assert_eq!(again["counts"], json!({"done": 3, "skipped": 1, "billing": 2, "login": 1}));
}

#[test]
fn a_file_waits_for_its_job_unless_a_status_is_asked_for() {
    let (rig, gate) = Rig::gated();
    rig.write("work/rows.txt", "a\nb");
    let rig = rig.config(json!({"roots": ["work"]}));
    let host = rig.batcher();
    let job =
        host.call("submit_prompts", json!({"items_file": "rows.txt", "wait_ms": 0}))["job_id"]
            .take();
    let ask = |more| {
        host.call("get_results", with(json!({"job_id": job, "output_file": "out.csv"}), more))
    };
    assert_mentions(&ask(json!({"wait_ms": 0}))["warnings"].to_string(), &["unfinished"]);
    assert_eq!(
        ask(json!({"wait_ms": 0, "status": "done", "output_file": "part.csv"}))["written"],
        0
    );
    gate.open();
    assert_eq!(ask(json!({}))["written"], 2);
}

#[test]
fn a_call_with_a_key_can_be_repeated_although_it_wrote_a_file() {
    let (rig, job) = tickets();
    let (host, job) =
        (rig.batcher(), with(job, json!({"idempotency_key": "k", "output_file": "out.csv"})));
    let [first, second] = [(); 2].map(|()| host.call("submit_prompts", job.clone()));
    assert_eq!((&first["job_id"], &first["counts"]), (&second["job_id"], &second["counts"]));
    assert_mentions(
        &host.refusal("submit_prompts", with(job, json!({"idempotency_key": "other"}))),
        &["exists"],
    );
}
