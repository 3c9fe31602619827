//! Hanging up, and an SDK's own retries.

use super::*;

fn attempt(server: &Served, model: &str, retries: u32) -> TcpStream {
    let headers = [("x-stainless-retry-count", &*retries.to_string())];
    Chat.send(server, &headers, &Chat.body(model, "a", json!({})))
}

fn answer(socket: TcpStream) -> String {
    Chat.read(Exchange::read(socket)).text
}

/// Its model answers with the number of the request, once the gate is open.
fn numbering() -> (Rig, Gate) {
    let gate = Gate::default();
    let held = gate.clone();
    (Rig::new(move |request| Reply::text(request.number.to_string()).behind(&held)), gate)
}

#[test]
fn hanging_up_cancels_what_is_queued_and_what_is_in_flight() {
    let (rig, _gate) = Rig::gated();
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    let server = Served::start(&rig);
    for stream in [false, true] {
        let running =
            Chat.send(&server, &[], &Chat.body("default", "running", json!({"stream": stream})));
        until("it is in flight", || rig.provider.open() == 1);
        let queued = attempt(&server, "default", 0);
        until_queued(&server, None, 2);
        drop(queued);
        until_queued(&server, None, 1);
        drop(running);
        until("the provider is hung up on", || rig.provider.open() == 0);
    }
    assert_eq!(rig.provider.texts(), ["running"; 2]);
}

#[test]
fn an_sdk_that_times_out_gets_the_same_request_back_unless_it_stays_away() {
    for model in ["default", "g"] {
        let (rig, gate) = numbering();
        let rig = grouped(rig, 1);
        let server = Served::start(&rig);
        let first = attempt(&server, model, 0);
        rig.provider.request(0);
        drop(first);
        until("it is given up", || rig.provider.open() == 0);

        let second = attempt(&server, model, 1);
        rig.provider.request(1);
        drop(second);
        std::thread::sleep(ms(200));
        let third = attempt(&server, model, 2);
        gate.open();
        assert_eq!((&*answer(third), rig.provider.count()), ("1", 2));
    }
}

#[test]
fn equal_first_attempts_stay_separate_and_each_retry_finds_one_of_its_own() {
    let (rig, gate) = numbering();
    let server = Served::start(&rig);
    let firsts = [0; 3].map(|retries| attempt(&server, "default", retries));
    until("all are in flight", || rig.provider.open() == 3);
    drop(firsts);
    let retries = [1; 3].map(|retries| attempt(&server, "default", retries));
    gate.open();

    let mut answers = retries.map(answer);
    answers.sort();
    assert_eq!(answers, ["0", "1", "2"]);
    assert_eq!(answer(attempt(&server, "default", 0)), "3");
    assert_eq!(answer(attempt(&server, "default", 1)), "3", "its reply was lost on the way");
    assert_eq!(answer(attempt(&server, "default", 1)), "4");
}

#[test]
fn the_retry_of_a_call_that_was_turned_away_gets_a_sample_of_its_own() {
    let (rig, gate) = numbering();
    let rig = rig.config(json!({"limits": {"maxConnections": 1}}));
    let server = Served::start(&rig);
    let admitted = attempt(&server, "default", 0);
    rig.provider.request(0);
    assert_eq!(
        Exchange::read(attempt(&server, "default", 0)).with_status(503).headers["retry-after"],
        "1"
    );
    gate.open();

    assert_eq!(answer(admitted), "0");
    let retry = eventually("there is room", || {
        Some(Exchange::read(attempt(&server, "default", 1))).filter(|reply| reply.status == 200)
    });
    assert_eq!(Chat.read(retry).text, "1");
}
