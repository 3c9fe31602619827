//! A job's options in seeded combinations. Every task ends once, with its own answer, and the figures are the bill's.

use std::collections::HashSet;

use fastrand::Rng;
use llm_batcher_tests::*;
use serde_json::{Value, json};

const TASKS: usize = 240;
const LABELS: usize = 12;

#[derive(Debug, Clone, Copy)]
struct Case {
    mode: &'static str,
    tier: &'static str,
    has_choices: bool,
    dedupe: bool,
    guarantee: bool,
    cap: bool,
    group: bool,
    template: bool,
    cancel: bool,
    kill: bool,
    /// The provider holds its replies from this request on, until any cancellation or kill.
    held_from: usize,
}

impl Case {
    /// The first has every option but the cancellation.
    fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut one_in = |so_many| seed == 0 || rng.u8(..so_many) == 0;
        let guarantee = one_in(3);
        Self {
            guarantee,
            has_choices: guarantee || one_in(2),
            dedupe: one_in(2),
            cap: one_in(3),
            group: one_in(2),
            template: one_in(2),
            kill: one_in(3),
            cancel: one_in(4) && seed > 0,
            mode: rng.choice(["auto", "consolidate", "consolidate", "separate"]).unwrap(),
            tier: rng.choice(["standard", "standard", "flex", "batch"]).unwrap(),
            held_from: rng.usize(2..16),
        }
    }

    fn answer(self, prompt: &str) -> String {
        let own = answer_to(prompt);
        match self.has_choices {
            true => format!("team{}", usize::from_str_radix(&own[..4], 16).unwrap() % LABELS),
            false => own,
        }
    }

    fn arguments(self, prompts: &[String], cap: f64) -> Value {
        let mut job = Workload::FreeText(300).arguments(0);
        let choices: Vec<String> = (0..LABELS).map(|it| format!("team{it}")).collect();
        let options = json!({"prompts": prompts, "mode": self.mode, "tier": self.tier, "wait_ms": 0,
            "choices": self.has_choices.then_some(choices), "dedupe": self.dedupe,
            "guarantee": self.guarantee.then_some(0.8), "max_cost_usd": self.cap.then_some(cap),
            "group": self.group.then_some("g")});
        merge(&mut job, options);
        if self.template {
            let items: Vec<Value> = prompts.iter().map(|text| json!({"text": text})).collect();
            merge(
                &mut job,
                json!({"prompts": null, "items": items, "template": "{{ item.text }}"}),
            );
        }
        job
    }

    fn is_interrupted(self) -> bool {
        self.cancel || self.kill
    }
}

fn check(case: Case) {
    const CAP: f64 = 0.008;
    let (vendor, gate) = (Vendor::new(Tokenizer::Length, 1_024), Gate::default());
    let (billing, held) = (vendor.clone(), gate.clone());
    let rig = Rig::new(move |request| {
        let reply = billing.reply(request, |prompt| case.answer(prompt));
        let is_held =
            case.is_interrupted() && request.number >= case.held_from && !request.is_batched();
        if is_held { reply.behind(&held) } else { reply }
    });
    let rig = rig
        .provider_config(Vendor::settings(Wire::OpenAi))
        .provider_config(json!({"listingLagMs": 1_000}));
    // A third of them are repeats.
    let prompts: Vec<String> =
        prompts("Ticket", TASKS * 2 / 3).into_iter().cycle().take(TASKS).collect();

    let mut host = rig.batcher();
    let job = host.call("submit_prompts", case.arguments(&prompts, CAP))["job_id"].take();
    if case.group {
        host.call("flush_group", json!({"group": "g", "wait_ms": 0}));
    }
    // A request that is stopped on its way is counted, although the provider never sees it.
    let await_arrivals = |host: &Host| {
        // Its estimate rests on the replies before it, so those are let finish.
        let held = || rig.provider.count().saturating_sub(case.held_from);
        until("only held requests are open", || rig.provider.open() <= held());
        until("all that was leased has arrived", || in_flight(host) == rig.provider.open());
    };
    if case.is_interrupted() {
        within(ms(1_500), || rig.provider.count() > case.held_from);
    }
    if case.kill {
        await_arrivals(&host);
        host.kill();
        until("its requests are closed", || rig.provider.open() == 0);
        host = rig.batcher();
    }
    if case.cancel {
        await_arrivals(&host);
        host.call("cancel_tasks", json!({"job_id": job}));
    }
    gate.open();

    let mut list = host.call("get_results", json!({"job_id": job, "resume": true}));
    assert!(!case.cap || vendor.usd() <= CAP, "{case:?} cost {}", vendor.usd());
    if case.cap {
        list = host.call("get_results", json!({"job_id": job, "max_cost_usd": 1}));
    }
    let tasks = host.all_tasks(&list);
    assert_eq!(tasks.len(), TASKS, "{case:?}");
    for (task, prompt) in tasks.iter().zip(&prompts) {
        let is_cancelled = case.cancel && task["status"] == "cancelled";
        assert!(is_cancelled || task["answer"] == case.answer(prompt), "{case:?}: {task}");
    }
    if !case.is_interrupted() && !case.has_choices {
        let asked = rig.provider.texts();
        let distinct = asked.iter().collect::<HashSet<_>>().len();
        assert_eq!(asked.len(), if case.dedupe { distinct } else { TASKS }, "{case:?}");
    }

    until("all is settled", || in_flight(&host) == 0);
    let list = host.call("get_results", json!({"job_id": job}));
    let counted = list["savings"]["estimated_cost_usd"].as_f64().unwrap_or(0.0);
    // A request that was hung up on is counted by an estimate.
    let tolerance = if case.is_interrupted() { 0.1 } else { 1e-4 };
    assert!(
        (counted - vendor.usd()).abs() <= tolerance * vendor.usd(),
        "{case:?}: {counted} against {}",
        vendor.usd()
    );
    let done = list["counts"]["done"].as_u64().unwrap_or(0);
    until(&format!("the monitor has the same for {case:?}"), || {
        let total = &rig.metrics(done)["total"];
        let usd = total["estimated_cost_usd"].as_f64().unwrap_or(0.0);
        total["task_count"] == done && (usd - counted).abs() < 1e-5
    });
}

fn in_flight(host: &Host) -> usize {
    host.call("get_status", json!({}))["providers"][0]["in_flight"].as_u64().unwrap() as usize
}

/// COMBINATION_SEEDS runs more of them.
#[test]
fn every_task_ends_once_with_its_own_answer_and_the_figures_match_the_bill() {
    let seeds = std::env::var("COMBINATION_SEEDS").map_or(16, |seeds| seeds.parse().unwrap());
    for some in (0..seeds).collect::<Vec<u64>>().chunks(4) {
        std::thread::scope(|scope| {
            for &seed in some {
                scope.spawn(move || check(Case::draw(seed)));
            }
        });
    }
}
