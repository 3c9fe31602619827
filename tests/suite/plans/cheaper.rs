//! A cheaper model, tested against the job's own.

use super::*;

fn with_mini() -> Value {
    json!({"cheaper": ["mini"]})
}

fn sent_to_mini(replay: &Replay) -> usize {
    let requests = replay.rig.provider.requests();
    requests.iter().filter(|it| it.body["model"] == "small").map(|it| it.tasks.len()).sum()
}

#[test]
fn one_that_agrees_answers_most_rows_and_its_saving_is_against_the_jobs_own_price() {
    let replay = tickets(3_000).replay();
    let (list, tasks) = replay.run(with_mini());
    let by_mini = answered_by(&tasks, "small");
    assert!(by_mini > 2_200 && by_mini + answered_by(&tasks, "scripted") == 3_000, "{by_mini}");
    assert_eq!(replay.share_right(&tasks, |_| true), 1.0);
    assert!(
        replay
            .rig
            .provider
            .requests()
            .iter()
            .all(|it| !it.is_lone() || it.body["model"] == "scripted")
    );
    assert_eq!(assert_figures(&replay, &list, &tasks)["cheaper_tasks"], by_mini);
}

#[test]
fn one_that_was_not_named_gets_no_row() {
    let replay = tickets(1_500).replay();
    replay.run(json!({"learn": true}));
    assert_eq!(sent_to_mini(&replay), 0);
}

#[test]
fn one_that_differs_or_gives_no_valid_answer_is_given_up_early() {
    for wrong in ["login", "no idea"] {
        let mut set = tickets(3_000);
        set.cheaper.fill(wrong.into());
        let replay = set.replay();
        let (list, tasks) = replay.run(json!({"cheaper": ["mini"], "choices": TEAMS}));
        assert!(replay.share_right(&tasks, |_| true) >= 0.95);
        assert!(sent_to_mini(&replay) < 400 && replay.rig.provider.count() < 400, "{wrong}");
        assert_mentions(
            list["trust"].as_str().unwrap(),
            &["`small` was given up", "differed too often"],
        );
    }
}

#[test]
fn one_that_cannot_be_reached_fails_no_task() {
    let down = Provider::start(Reply::sound);
    down.go_down();
    let mut replay = tickets(3_000).replay();
    replay.rig = replay.rig.config(json!({"providers": {"mini": {"baseUrl": down.url()}}}));
    let (list, tasks) = replay.run(with_mini());
    assert_eq!(
        (answered_by(&tasks, "scripted"), replay.share_right(&tasks, |_| true)),
        (3_000, 1.0)
    );
    assert!(replay.rig.provider.count() < 400, "{}", replay.rig.provider.count());
    assert_mentions(list["trust"].as_str().unwrap(), &["`small` was given up"]);
}

#[test]
fn one_that_is_revoked_at_any_time_leaves_the_rest_to_the_jobs_own_batches() {
    for (rows, sent) in [(3_000, 0), (3_000, 1_000), (14_000, 12_000)] {
        let replay = tickets(rows).replay();
        let host = replay.rig.batcher();
        replay.revoked.set(sent == 0);
        let list =
            host.call("submit_prompts", replay.job(json!({"cheaper": ["mini"], "wait_ms": 0})));
        until("the cheaper model is in use", || sent_to_mini(&replay) >= sent);
        replay.revoked.set(true);
        let (list, tasks) = replay.finish(&host, &list);
        assert_eq!(replay.share_right(&tasks, |_| true), 1.0);
        assert!(replay.rig.provider.count() < 700, "{sent}: {}", replay.rig.provider.count());
        assert_mentions(list["trust"].as_str().unwrap(), &["`small` was given up", "401"]);
    }
}

#[test]
fn one_that_starts_to_throttle_or_to_reject_everything_is_given_up_for_that() {
    for (status, code) in [(429, "rate_limit_exceeded"), (400, "invalid_request_error")] {
        let cause = &status.to_string();
        let mut replay = tickets(2_000).replay();
        let labels = replay.set.labels.clone();
        let mini = Provider::start(move |request| match request.number {
            0..9 => Reply::each(request, |text| labels[row_of(text)].clone()),
            _ => Reply::error(status, code, "No.").header("retry-after", 300),
        });
        replay.rig = replay.rig.config(json!({"providers": {"mini": {"baseUrl": mini.url()}}}));
        let (list, tasks) = replay.run(with_mini());
        assert_eq!(replay.share_right(&tasks, |_| true), 1.0);
        assert!(replay.rig.provider.count() < 500, "{cause}: {}", replay.rig.provider.count());
        assert_mentions(list["trust"].as_str().unwrap(), &["`small` was given up", cause]);
    }
}

#[test]
fn a_rare_label_survives_one_that_never_gives_it() {
    let mut set = rare(4_000);
    set.cheaper.fill("no".into());
    let replay = set.replay();
    let (list, tasks) = replay.run(with_mini());
    assert!(replay.share_right(&tasks, |label| label == "yes") >= 0.9, "{}", list["labels"]);
    assert_eq!(answered_by(&tasks, "classifier"), 0);
}

#[test]
fn it_takes_the_rest_at_the_batch_tier() {
    let replay = tickets(9_000).replay();
    let (list, tasks) = replay.run(json!({"cheaper": ["mini"], "tier": "batch"}));
    assert_eq!(replay.share_right(&tasks, |_| true), 1.0);
    assert!(
        replay
            .rig
            .provider
            .requests()
            .iter()
            .any(|it| it.is_batched() && it.body["model"] == "small")
    );
    assert_near(&list["savings"]["estimated_cost_usd"], replay.usd(), 0.001);
}

#[test]
fn one_that_was_down_for_an_earlier_job_is_tried_again() {
    let mut replay = tickets(2_500).replay();
    let (labels, down) = (replay.set.labels.clone(), Switch::default());
    let is_down = down.clone();
    let mini = Provider::start(move |request| match is_down.is_on() {
        true => Reply::error(503, "server_error", "down"),
        false if request.is_probe() => Reply::text("ok"),
        false => Reply::each(request, |text| labels[row_of(text)].clone()),
    });
    replay.rig = replay
        .rig
        .config(json!({"providers": {"mini": {"baseUrl": mini.url(), "outageMs": 1_000}}}));
    let by_mini = [true, false].map(|is_down| {
        down.set(is_down);
        answered_by(&replay.run(with_mini()).1, "small")
    });
    assert!(by_mini[0] == 0 && by_mini[1] > 1_500, "{by_mini:?}");
}

#[test]
fn another_model_under_its_name_does_not_take_over_its_test() {
    let mut replay = tickets(4_000).replay();
    let mut host = replay.rig.batcher();
    let list = host.call("submit_prompts", replay.job(json!({"cheaper": ["mini"], "wait_ms": 0})));
    until("the cheaper model is in use", || sent_to_mini(&replay) >= 500);
    host.kill();
    replay.rig = replay.rig.config(json!({"providers": {"mini": {"model": "other"}}}));
    replay
        .rig
        .run(Program::Batcher, &["jobs", "resume", list["job_id"].as_str().unwrap()])
        .expect_code(0);
    let (list, tasks) = replay.finish(&replay.rig.batcher(), &list);
    assert_eq!((answered_by(&tasks, "other"), replay.share_right(&tasks, |_| true)), (0, 1.0));
    assert!(replay.rig.provider.requests().iter().all(|it| it.body["model"] != "other"));
    assert_mentions(list["trust"].as_str().unwrap(), &["no longer configured"]);
}
