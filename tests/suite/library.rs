//! The Rust API of `llm-batcher-core`, as another program would use it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use llm_batcher_core::{Batcher, Event, Options, Outcome};
use llm_batcher_tests::*;
use serde_json::{Value, json};

pub fn with_batcher(rig: &Rig, test: impl AsyncFnOnce(&Batcher)) {
    // The library reads this process's own environment.
    assert!(std::env::var_os("BATCHER_DATABASE_URL").is_none(), "unset BATCHER_DATABASE_URL");
    let mut config: Value = serde_json::from_str(&rig.read("config.json")).unwrap();
    if rig.is_on_postgres() {
        rig.write("url.txt", rig.database_url());
        config["database"] = json!({"urlFile": "url.txt"});
    }
    rig.write("library.json", config.to_string());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let batcher =
            Batcher::open(Some(&rig.path("library.json")), &rig.path("data")).await.unwrap();
        test(&batcher).await;
        batcher.shutdown(Duration::ZERO).await;
    });
}

fn grouped() -> Options {
    let mut options = Options::default();
    options.group = Some("g".into());
    options
}

#[test]
fn a_closure_runs_when_its_task_is_sent_and_again_for_a_retry() {
    let world = Arc::new(AtomicU32::new(1));
    let changed = Arc::clone(&world);
    let rig = Rig::first(move |_| {
        changed.store(3, SeqCst);
        Reply::error(500, "server_error", "down")
    });
    with_batcher(&rig, async |batcher| {
        let seen = Arc::clone(&world);
        let task = batcher.enqueue(grouped(), move || Ok(format!("day {seen:?}"))).await.unwrap();
        world.store(2, SeqCst);
        assert_eq!(batcher.flush(None, "g").await, Ok(1));
        assert_eq!(task.outcome().await, Ok(Outcome::Done(answer_to("day 3"))));
    });
    assert_eq!(rig.provider.texts(), ["day 2", "day 3"]);
}

#[test]
fn a_closure_that_fails_or_panics_fails_its_own_task_only() {
    let rig = Rig::sound();
    with_batcher(&rig, async |batcher| {
        let fails = batcher.enqueue(grouped(), || Err("no map".into())).await.unwrap();
        let panics = batcher.enqueue(grouped(), || panic!("no legs")).await.unwrap();
        let sound = batcher.enqueue(grouped(), || Ok("walk".into())).await.unwrap();
        batcher.flush(None, "g").await.unwrap();

        assert_eq!(sound.outcome().await, Ok(Outcome::Done(answer_to("walk"))));
        for (task, cause) in [(fails, "no map"), (panics, "no legs")] {
            let Ok(Outcome::Failed(error)) = task.outcome().await else {
                panic!("it did not fail")
            };
            assert!(error.code == "render_failed" && error.message.contains(cause), "{error}");
        }
    });
}

#[test]
fn a_command_arrives_while_the_model_writes_and_the_rest_can_be_cancelled() {
    let rig = Rig::new(|_| Reply::text(r#"{"go": 1}"#).then_wait(&Gate::default()));
    with_batcher(&rig, async |batcher| {
        let mut options = Options::default();
        options.stream = true;
        let task = batcher.enqueue(options, || Ok("orders?".into())).await.unwrap();
        assert_eq!(task.event().await, Some(Event::Delta { text: r#"{"go": 1}"#.into() }));
        assert_eq!(task.event().await, Some(Event::Command { value: json!({"go": 1}) }));

        assert_eq!((task.cancel().await, task.cancel().await), (Ok(true), Ok(false)));
        assert_eq!((task.event().await, task.outcome().await), (None, Ok(Outcome::Cancelled)));
        until("the request is hung up on", || rig.provider.open() == 0);
    });
}

#[test]
fn a_closure_is_never_sent_by_a_peer_and_fails_when_its_owner_leaves() {
    let rig = Rig::sound();
    let host = rig.batcher();
    with_batcher(&rig, async |batcher| {
        drop(batcher.enqueue(grouped(), || Ok("mine".into())).await.unwrap())
    });
    assert_failed(&tasks(&host.call("flush_group", json!({"group": "g"})))[0], "owner_lost");
    assert_eq!(rig.provider.count(), 0);
}
