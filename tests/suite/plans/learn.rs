//! A classifier that learns from the job's own answers.

use std::collections::HashSet;

use super::*;

fn learning() -> Value {
    json!({"learn": true})
}

/// Labels the rows of `replay` with `run`.
fn run(replay: &Replay, flags: &[&str]) -> Output {
    replay.rig.write("in.csv", format!("text\n{}\n", replay.set.texts.join("\n")));
    let job = replay.job(json!({}));
    let (system, choices) = (job["system"].as_str().unwrap(), TEAMS.join(","));
    let usual =
        ["in.csv", "--template", "{{ item.text }}", "--system", system, "--choices", &choices];
    replay.rig.run_rows(&[&usual[..], &["--guarantee", "0.95", "--learn"], flags].concat())
}

#[test]
fn it_answers_the_easy_rows_unsent_and_its_saving_is_not_batchings() {
    let replay = tickets(4_000).replay();
    let (list, tasks) = replay.run(learning());
    let by_classifier = answered_by(&tasks, "classifier");
    assert!(
        by_classifier > 2_800 && replay.share_right(&tasks, |_| true) >= 0.95,
        "{by_classifier}"
    );
    let sent: HashSet<String> = replay.rig.provider.texts().into_iter().collect();
    for (task, text) in tasks.iter().zip(&replay.set.texts) {
        assert_eq!(
            task["answered_by"],
            if sent.contains(text) { "scripted" } else { "classifier" }
        );
    }

    let monitored = assert_figures(&replay, &list, &tasks);
    let saved = |name: &str| list["savings"][name].as_f64().unwrap();
    let lone = (saved("total_tokens") + saved("tokens_saved_via_batching")) / sent.len() as f64;
    assert_near(&list["savings"]["tokens_saved_via_classifier"], lone * by_classifier as f64, 0.03);
    assert_near(
        &monitored["tokens_saved_via_classifier"],
        saved("tokens_saved_via_classifier"),
        0.001,
    );
    assert_eq!(monitored["classifier_tasks"], by_classifier);
}

#[test]
fn a_rare_label_is_left_to_the_model_and_what_is_known_of_it_is_said() {
    let replay = rare(5_000).replay();
    let (list, tasks) = replay.run(learning());
    assert!(replay.share_right(&tasks, |label| label == "yes") >= 0.9);
    assert!(answered_by(&tasks, "classifier") > 2_500);
    let yes = &list["labels"][0];
    assert_eq!((&yes["label"], &yes["by_own_model"]), (&json!("yes"), &list["counts"]["yes"]));
}

#[test]
fn it_stops_where_the_text_does_not_tell_the_label() {
    let mut set = tickets(2_500);
    fastrand::Rng::with_seed(0).shuffle(&mut set.labels);
    let [without, with] = [json!({}), learning()].map(|options| {
        let replay = set.clone().replay();
        let (list, tasks) = replay.run(options);
        assert_eq!(replay.share_right(&tasks, |_| true), 1.0);
        (replay.usd(), list)
    });
    assert!(with.0 <= 1.1 * without.0, "{} against {}", with.0, without.0);
    assert_mentions(
        with.1["trust"].as_str().unwrap(),
        &["the classifier was given up", "too few rows"],
    );
}

#[test]
fn it_learns_several_fields_from_items_and_a_check_asks_the_rendered_prompt() {
    let mut set = tickets(2_000);
    for label in &mut set.labels {
        *label = json!({"team": label, "urgent": label == "login"}).to_string();
    }
    let replay = set.replay();
    let items: Vec<Value> = replay.set.texts.iter().map(|text| json!({"text": text})).collect();
    let (list, tasks) = replay.run(json!({"learn": true, "choices": null, "prompts": null, "items": items,
        "template": "{{ item.text }}", "fields": ["team=billing,delivery,login", "urgent:yes-no"]}));
    assert!(answered_by(&tasks, "classifier") > 1_000, "{}", list["trust"]);
    assert!(replay.share_right(&tasks, |_| true) >= 0.95);
    assert_eq!(list["labels"].as_array().unwrap().len(), 5);
}

#[test]
fn it_learns_from_lone_answers_and_from_repeats() {
    let mut set = tickets(1_200);
    for column in [&mut set.texts, &mut set.labels] {
        column.extend_from_within(..600);
    }
    let replay = set.replay();
    let (_, tasks) = replay.run(json!({"learn": true, "mode": "separate", "dedupe": true}));
    assert!(replay.rig.provider.count() < 600 && replay.share_right(&tasks, |_| true) >= 0.95);
    assert!(replay.rig.provider.batch_sizes().iter().all(|size| *size == 1));
    assert_eq!(column(&tasks[..600], "answered_by"), column(&tasks[1_200..], "answered_by"));
}

#[test]
fn it_goes_on_after_kills() {
    let replay = tickets(3_000).replay();
    let mut host = replay.rig.batcher();
    let list = host.call("submit_prompts", replay.job(json!({"learn": true, "wait_ms": 0})));
    for sent in [20, 88, 140] {
        replay.rig.provider.request(sent);
        host.kill();
        host = replay.rig.batcher();
    }
    let (_, tasks) = replay.finish(&host, &list);
    assert!(
        answered_by(&tasks, "classifier") > 2_000 && replay.share_right(&tasks, |_| true) >= 0.95
    );
}

#[test]
fn run_goes_on_from_its_cap_and_says_who_answered() {
    let replay = tickets(2_500).replay();
    let capped = || run(&replay, &["--max-cost", "0.06", "-o", "out.csv"]);
    capped().expect_code(3);
    let last =
        std::iter::repeat_with(capped).take(20).find(|output| output.code != Some(3)).unwrap();
    assert_mentions(
        &last.expect_code(0).stderr,
        &["by the classifier: cost", "Rows by label", "95% confidence"],
    );
    assert!(replay.usd() < 0.16 * replay.set.usd_alone(), "{}", replay.usd());
    let (written, requests) = (replay.rig.read("out.csv"), replay.rig.provider.count());
    assert!(written.lines().next().unwrap().ends_with("answer,status,error,answered_by"));
    assert!(written.matches(",classifier").count() > 1_500);

    run(&replay, &["-o", "out.csv"]).expect_code(0);
    assert_eq!((replay.rig.read("out.csv"), replay.rig.provider.count()), (written, requests));
}

#[test]
fn a_file_that_has_grown_keeps_its_answers_and_learns_the_new_rows() {
    let mut replay = tickets(4_000).replay();
    let later = replay.set.texts.split_off(2_000);
    let first = run(&replay, &[]).expect_code(0).json_lines();
    replay.set.texts.extend(later);
    let second = run(&replay, &[]).expect_code(0).json_lines();
    for name in ["answer", "answered_by"] {
        assert_eq!(column(&first, name), column(&second[..2_000], name));
    }
    assert!(answered_by(&second[2_000..], "classifier") > 1_000);
}

#[test]
fn a_job_that_is_cancelled_keeps_no_text() {
    let replay = tickets(3_000).replay();
    let rig = &replay.rig;
    let host = rig.batcher();
    let list = host.call("submit_prompts", replay.job(json!({"learn": true, "wait_ms": 0})));
    rig.provider.request(60);
    host.call("cancel_tasks", json!({"job_id": list["job_id"]}));
    until("the texts are gone", || !rig.stored("batcher.db").contains("Ticket "));
}
