//! Who goes next: fair shares, priorities, superseding and expiry.
//!
//! With one slot, held while the queue is filled, the order of arrival is the planner's own.

use std::time::Instant;

use llm_batcher_tests::*;
use serde_json::{Value, json};

struct Held {
    host: Host,
    rig: Rig,
    gate: Gate,
}

impl Held {
    fn new(config: Value) -> Self {
        let (rig, gate) = Rig::gated();
        let rig = rig.provider_config(json!({"maxConcurrent": 1})).config(config);
        let host = rig.batcher();
        host.call("submit_prompt", json!({"prompt": "holder", "company": "holder", "wait_ms": 0}));
        rig.provider.request(0);
        Self { host, rig, gate }
    }

    /// Queues `count` tasks that start with `name`, each for a request of its own.
    fn queue(&self, name: &str, count: usize, options: Value) {
        let mut job = json!({"prompts": prompts(name, count), "mode": "separate", "wait_ms": 0});
        merge(&mut job, options);
        self.host.call("submit_prompts", job);
    }

    /// Frees the slot, and returns the names in the next `count` requests.
    fn release(&self, count: usize) -> Vec<String> {
        self.gate.open();
        self.rig.provider.request(count);
        names(&self.rig)[1..=count].to_vec()
    }
}

pub fn names(rig: &Rig) -> Vec<String> {
    rig.provider.texts().iter().map(|text| text.split(' ').next().unwrap().into()).collect()
}

#[track_caller]
pub fn assert_share(order: &[String], name: &str, expected: usize) {
    let count = order.iter().filter(|sent| *sent == name).count();
    assert!(count.abs_diff(expected) <= 3, "{name} had {count}, not {expected}: {order:?}");
}

#[test]
fn five_busy_companies_get_a_fifth_each() {
    let held = Held::new(json!({"providers": {"default": {"requestsPerMinute": 6000}}}));
    let companies = ["a", "b", "c", "d", "e"];
    for company in companies {
        held.queue(company, 100, json!({"company": company}));
    }
    for hundred in held.release(200).chunks(100) {
        companies.iter().for_each(|company| assert_share(hundred, company, 20));
    }
}

#[test]
fn weights_set_the_shares_and_an_idle_companys_share_is_used() {
    let held = Held::new(json!({"companies": {"b": {"weight": 3}, "idle": {"weight": 100}}}));
    held.queue("a", 100, json!({"company": "a"}));
    held.queue("b", 100, json!({"company": "b"}));
    let order = held.release(200);
    assert_share(&order[..100], "a", 25);
    assert_share(&order[150..], "a", 50);
}

#[test]
fn a_flood_at_top_priority_takes_nothing_from_another_company() {
    let held = Held::new(json!({}));
    held.queue("a", 2000, json!({"company": "a", "priority": 10}));
    held.queue("b", 40, json!({"company": "b", "priority": 0}));
    assert_share(&held.release(60), "b", 30);
}

#[test]
fn an_idle_company_banks_nothing() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::new(move |request| match request.number {
        50 => Reply::sound(request).behind(&held),
        _ => Reply::sound(request),
    });
    let rig =
        rig.provider_config(json!({"maxConcurrent": 1})).batching(json!({"mode": "separate"}));
    let host = rig.batcher();
    for company in ["a", "b"] {
        let job = json!({"prompts": prompts(company, 100), "company": company, "wait_ms": 0});
        host.call("submit_prompts", job);
        rig.provider.request(50);
    }
    gate.open();
    rig.provider.request(90);
    assert_share(&names(&rig)[51..=90], "b", 20);
}

#[test]
fn higher_priority_goes_first_and_ties_go_in_order_of_arrival() {
    let held = Held::new(json!({}));
    for (name, priority) in [("low", 1), ("first", 5), ("top", 10), ("second", 5), ("third", 5)] {
        held.queue(name, 1, json!({"priority": priority}));
    }
    assert_eq!(held.release(5), ["top", "first", "second", "third", "low"]);
}

#[test]
fn an_urgent_task_passes_a_backlog_of_a_hundred_thousand() {
    let (held, start) = (Held::new(json!({})), Instant::now());
    held.queue("backlog", 100_000, json!({}));
    held.queue("urgent", 1, json!({"priority": 10}));
    let order = held.release(2);
    // If queuing took that long, the backlog is owed one request by the guard against starvation.
    let owed = start.elapsed() >= ms(5000);
    assert!(order[0] == "urgent" || (owed && order[1] == "urgent"), "{order:?}");
}

#[test]
fn the_lowest_priorities_still_run_under_pressure_but_never_twice_in_a_row() {
    let rig = Rig::new(|request| Reply::sound(request).after(ms(50)))
        .provider_config(json!({"maxConcurrent": 1}))
        .batching(json!({"mode": "separate"}));
    let (host, start) = (rig.batcher(), Instant::now());
    for (name, count, priority) in [("urgent", 2000, 10), ("low", 5, 1), ("lowest", 5, 0)] {
        let job = json!({"prompts": prompts(name, count), "priority": priority, "wait_ms": 0});
        host.call("submit_prompts", job);
    }
    let sent = |name: &str| names(&rig).iter().position(|sent| sent == name);
    let (low, lowest) = eventually("both levels are served", || sent("low").zip(sent("lowest")));

    assert!(rig.provider.request(low.min(lowest)).at - start >= ms(4900));
    let order = names(&rig);
    assert!(order.windows(2).all(|pair| pair.contains(&"urgent".into())), "{order:?}");
}

#[test]
fn a_superseding_task_takes_the_old_ones_place_in_line() {
    let rig = Rig::sound();
    let host = rig.batcher();
    let submit = |agent, group, prompt| {
        let call = json!({"prompt": prompt, "agent": agent, "group": group, "supersede": true});
        host.call("submit_prompt", call)["id"].take()
    };
    let stale = submit("guard", "g", "stale");
    let elsewhere = submit("guard", "other", "elsewhere");
    submit("smith", "g", "smith's");
    submit("guard", "g", "fresh");

    host.call("flush_group", json!({"group": "g"}));
    assert_eq!(rig.provider.texts(), ["fresh", "smith's"]);
    let list = host.call("get_results", json!({"ids": [stale, elsewhere], "wait_ms": 0}));
    assert_eq!(column(tasks(&list), "status"), ["cancelled", "queued"]);
}

#[test]
fn a_task_already_sent_is_not_superseded() {
    let (rig, gate) = Rig::gated();
    let rig = rig.batching(json!({"windowMs": 0}));
    let host = rig.batcher();
    for prompt in ["sent", "next"] {
        let call = json!({"prompt": prompt, "agent": "guard", "group": "g", "supersede": true});
        host.call("submit_prompt", call);
        rig.provider.request(0);
    }
    gate.open();
    assert_answered(tasks(&host.call("get_results", json!({"group": "g"}))), &["sent", "next"]);
}

#[test]
fn a_task_expires_while_it_waits_for_a_slot_or_a_window() {
    let held = Held::new(json!({}));
    for group in [Value::Null, json!("g")] {
        let call =
            json!({"prompt": "late", "expires_in_ms": 100, "group": group, "wait_ms": 45_000});
        assert_eq!(held.host.call("submit_prompt", call)["status"], "expired", "{group}");
    }
    held.queue("next", 1, json!({}));
    assert_eq!(held.release(1), ["next"]);
}

#[test]
fn a_task_sent_in_time_does_not_expire() {
    let rig = Rig::new(|request| Reply::sound(request).after(ms(5200)));
    let task = rig.batcher().call("submit_prompt", json!({"prompt": "a", "expires_in_ms": 5000}));
    assert_answered(&[task], &["a"]);
}
