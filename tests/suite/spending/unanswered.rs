//! Requests that left, and whose replies nobody read.

use super::*;

#[test]
fn a_caller_who_always_hangs_up_is_counted_and_cannot_pass_its_budget() {
    // The model goes on, and writes all that it may.
    let rig = with_budget(priced(Rig::gated().0), 0.05);
    let server = Served::start(&rig);
    for n in 0..20 {
        let call = chat(&server, text(n, 3_000), json!({"max_tokens": 1_000}));
        let is_sent = eventually("it is sent or refused", || {
            call.set_read_timeout(Some(ms(5))).unwrap();
            if rig.provider.open() == 1 {
                Some(true)
            } else {
                call.peek(&mut [0]).ok().map(|_| false)
            }
        });
        drop(call);
        until("it is given up", || !is_sent || in_flight(&server) + rig.provider.open() == 0);
    }
    assert_eq!(rig.provider.count(), 6, "at $0.008 each");
    let budget = &status(&server)["budgets"][0];
    let held =
        budget["used_today_usd"].as_f64().unwrap() + budget["unconfirmed_usd"].as_f64().unwrap();
    assert_near(&json!(held), 0.048, 0.02);
    let tokens = eventually("the monitor knows", || {
        let total = rig.metrics(0)["total"].take();
        (total["requests_total"] == 6).then(|| total["unreported_tokens"].clone())
    });
    assert_near(&tokens, 6.0 * 3_000.0, 0.1);
}

#[test]
fn cancelled_and_timed_out_requests_are_counted_as_unreported() {
    for timeout in [None, Some(500)] {
        let (rig, _gate) = Rig::gated();
        let rig = priced(rig).provider_config(json!({"timeoutMs": timeout, "outageMs": 0}));
        let host = rig.batcher();
        let documents: Vec<_> = (0..3).map(|n| text(n, 8_000)).collect();
        let id = json!({"job_id": host.call("submit_prompts", json!({"prompts": documents, "wait_ms": 0}))["job_id"]});
        rig.provider.request(if timeout.is_some() { 3 } else { 2 });
        host.call("cancel_tasks", id.clone());
        until("all are settled", || {
            host.call("get_status", json!({}))["providers"][0]["in_flight"] == 0
        });

        let cost = host.call("get_results", id)["savings"]["estimated_cost_usd"].take();
        assert_near(&cost, bill(&rig), 0.1);
        until("the monitor has the job's whole cost", || {
            rig.monitor().call("aggregate_company_metrics", json!({}))["total"]["unreported_tokens"]
                .as_u64()
                >= Some(24_000)
        });
    }
}

#[test]
fn a_cap_remembers_the_requests_of_a_process_that_was_killed() {
    let (rig, hanging) = Rig::faulty(|request| match request.number {
        0 => Reply::sound(request),
        _ => Reply::sound(request).behind(&Gate::default()),
    });
    let (rig, documents) = (priced(rig), (0..40).map(|n| text(n, 3_000)).collect::<Vec<_>>());
    let mut host = rig.batcher();
    let job = json!({"prompts": documents, "mode": "separate", "max_cost_usd": 0.06, "wait_ms": 0});
    let id = json!({"job_id": host.call("submit_prompts", job)["job_id"]});
    until("all that may go is in flight", || {
        let in_flight = host.call("get_status", json!({}))["providers"][0]["in_flight"].take();
        rig.provider.open() > 4 && in_flight == rig.provider.open()
    });
    host.kill();
    hanging.set(false);
    let list = rig.batcher().call("get_results", id);
    assert_mentions(list["warnings"][0].as_str().unwrap(), &["paused"]);
    assert!((0.05..=0.06).contains(&bill(&rig)), "{}", bill(&rig));
    assert_near(&list["savings"]["estimated_cost_usd"], bill(&rig), 0.1);
}
