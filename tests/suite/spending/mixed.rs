//! Hang-ups, cancellations, kills, tiers and price steps at random, against the provider's own bill.

use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::*;

const ROUNDS: usize = 6;
const STEP: u64 = 3_000;

/// It bills a request when that arrives, whatever becomes of the reply.
#[derive(Clone, Default)]
struct Till {
    /// What each request was for, and its cost.
    sales: Arc<Mutex<Vec<(String, f64)>>>,
    gate: Arc<Mutex<Gate>>,
}

impl Till {
    fn reply(&self, request: &Request, default_tier: &str, tokenizer: f64) -> Reply {
        let Usage { input, output } = Reply::sound(request).usage_for(request).unwrap();
        let usage = Usage {
            input: (input as f64 * tokenizer) as u64,
            output: output * request.body["n"].as_u64().unwrap_or(1),
        };
        let tier = if request.is_batched() {
            "batch"
        } else {
            request.body["service_tier"].as_str().unwrap_or(default_tier)
        };
        let factor = match tier {
            "batch" | "flex" => 0.5,
            "priority" => 2.0,
            _ => 1.0,
        };
        let step = if usage.input > STEP { 3.0 } else { 1.0 };
        assert!(request.is_lone() || step == 1.0, "a batch was carried over the step");
        let name = request.tasks[0].text.split(' ').next().unwrap().into();
        self.sales
            .lock()
            .unwrap()
            .push((name, factor * step * (usage.input + 5 * usage.output) as f64 / 1e6));
        Reply::sound(request)
            .usage(usage)
            .reporting(json!({"service_tier": tier}))
            .behind(&self.gate.lock().unwrap())
    }

    /// The sum for the job of this `name`, or for all; and the dearest request in it.
    fn bill(&self, name: Option<&str>) -> (f64, f64) {
        let sales = self.sales.lock().unwrap();
        let costs = sales.iter().filter(|it| name.is_none_or(|name| it.0 == name)).map(|it| it.1);
        costs.fold((0.0, 0.0), |(sum, most), usd| (sum + usd, usd.max(most)))
    }

    fn close_gate(&self) -> Gate {
        let mut gate = self.gate.lock().unwrap();
        *gate = Gate::default();
        gate.clone()
    }
}

fn job(rng: &mut Rng, name: &str) -> Value {
    let mut document =
        |n| text(format_args!("{name} {n}"), if rng.u8(..12) == 0 { 4_000 } else { 500 });
    let prompts: Vec<_> = (0..24).map(&mut document).collect();
    json!({"prompts": prompts, "system": text("Rules:", 300), "wait_ms": 0,
        "tier": rng.choice(["standard", "standard", "flex", "batch"]),
        "mode": rng.choice(["auto", "consolidate", "separate"]),
        "max_cost_usd": rng.bool().then(|| 0.01 + 0.03 * rng.f64())})
}

fn call(rng: &mut Rng, server: &Served) -> TcpStream {
    let more = json!({"n": rng.choice([None, Some(3)]).unwrap(), "max_tokens": rng.choice([None, Some(200)]).unwrap(),
        "service_tier": rng.choice([None, Some("priority")]).unwrap(), "stream": rng.bool()});
    chat(server, text("call", rng.choice([300, 1_500, 5_000]).unwrap()), more)
}

fn keeps_its_books(seed: u64) {
    let (rng, till) = (&mut Rng::with_seed(seed), Till::default());
    let (default_tier, tokenizer, budget) = (
        rng.choice(["default", "priority"]).unwrap(),
        0.95 + 0.2 * rng.f64(),
        0.06 + 0.15 * rng.f64(),
    );
    let selling = till.clone();
    let rig =
        with_budget(priced(Rig::new(move |it| selling.reply(it, default_tier, tokenizer))), budget);
    let step = json!({"aboveTokens": STEP, "input": 3, "output": 15});
    let rig = rig.provider_config(json!({"price": {"step": step}, "listingLagMs": 1_000}));
    let mut server = Served::start(&rig);
    till.close_gate().open();
    Exchange::read(chat(&server, "call one", json!({}))).with_status(200);

    for round in 0..ROUNDS {
        let (gate, name) = (till.close_gate(), format!("job{round}"));
        let job = job(rng, &name);
        let id =
            json!({"job_id": server.session(None).call("submit_prompts", job.clone())["job_id"]});
        let mut calls: Vec<_> = (0..3).map(|_| call(rng, &server)).collect();
        std::thread::sleep(ms(300));
        until("all that was leased has arrived", || in_flight(&server) == rig.provider.open());
        match rng.u8(..4) {
            0 => calls.clear(),
            1 => drop(server.session(None).call("cancel_tasks", id.clone())),
            2 => {
                server.kill();
                calls.clear();
                server = Served::start(&rig);
            }
            _ => {}
        }
        std::thread::sleep(ms(200));
        gate.open();
        calls.into_iter().for_each(|call| drop(Exchange::read(call).text()));
        let list = server.session(None).call("get_results", id.clone());
        assert!(
            list["pending"] == 0 || list["warnings"].to_string().contains("paused"),
            "seed {seed}: {}",
            list["counts"]
        );
        server.session(None).call("cancel_tasks", id.clone());
        server.session(None).call("get_results", id);
        until("all is settled", || in_flight(&server) == 0);

        let (bill, dearest) = till.bill(Some(&name));
        assert!(
            job["max_cost_usd"].as_f64().is_none_or(|cap| bill <= cap + dearest),
            "seed {seed}: {name} cost {bill}"
        );
    }
    let (bill, dearest) = till.bill(None);
    let counted = spent(&server).as_f64().unwrap();
    println!("seed {seed}: billed ${bill:.4}, counted ${counted:.4}, of ${budget:.4}");
    assert!(bill <= budget + dearest, "seed {seed}: {bill} of {budget}");
    assert!((counted / bill - 1.0).abs() <= 0.1, "seed {seed}: {counted} against {bill}");
    until("the monitor has the same", || {
        rig.metrics(0)["total"]["estimated_cost_usd"]
            .as_f64()
            .is_some_and(|usd| (usd - counted).abs() < 1e-5)
    });
}

/// SPENDING_SEEDS runs more of them.
#[test]
fn the_count_is_near_the_bill_and_no_limit_is_passed_by_more_than_a_request() {
    let seeds = std::env::var("SPENDING_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    for some in (0..seeds).collect::<Vec<u64>>().chunks(4) {
        std::thread::scope(|scope| {
            for &seed in some {
                scope.spawn(move || keeps_its_books(seed));
            }
        });
    }
}
