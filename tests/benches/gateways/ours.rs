//! The built programs, with the store on and the monitor counted.

use std::process::Command;
use std::time::{Duration, Instant};

use llm_batcher_tests::*;
use rmcp::ServiceExt;
use serde_json::json;

use crate::peers::Client;
use crate::{AT_A_TIME, Figures, LONE, measure, system};

/// The argument that makes this benchmark a server that does nothing.
pub const BARE: &str = "--bare-server";

pub fn serve_bare() {
    struct Bare;
    impl rmcp::ServerHandler for Bare {}
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        Bare.serve((tokio::io::stdin(), tokio::io::stdout()))
            .await
            .unwrap()
            .waiting()
            .await
            .unwrap();
    });
}

/// A call for each task, as a gateway gets them; and the median time of one alone.
pub fn calls() -> (Figures, Duration) {
    const TASKS: usize = 4_000;
    let rig = Rig::sound();
    let host = rig.batcher();
    let ask = |number: usize| {
        let (prompt, started) = (format!("question {number}"), Instant::now());
        let task = host.call(
            "submit_prompt",
            json!({"prompt": prompt, "system": system(), "mode": "separate"}),
        );
        assert_eq!(task["answer"], answer_to(&prompt));
        started.elapsed()
    };
    let latency = usage::median((0..LONE).map(ask).collect());
    let figures = measure(host.pid(), TASKS, || {
        std::thread::scope(|scope| {
            for first in 0..AT_A_TIME {
                scope.spawn(move || (first..TASKS).step_by(AT_A_TIME).map(ask).count());
            }
        });
    });
    (figures, latency)
}

/// The same through `/v1`, with the client that LiteLLM gets.
pub fn endpoint() -> (Figures, Duration) {
    const TASKS: usize = 4_000;
    let rig = Rig::sound();
    let server = Served::start(&rig);
    let client = Client::new(&format!("{}/v1", server.url()));
    let latency = client.latency();
    (measure(server.pid(), TASKS, || drop(client.series(TASKS, AT_A_TIME))), latency)
}

/// One job, with every answer read back.
pub fn job(mode: &str) -> Figures {
    let rig = Rig::sound();
    let (host, prompts) = (rig.batcher(), prompts("question", 20_000));
    host.call("submit_prompt", json!({"prompt": "warm up"}));
    let mut answers = Vec::new();
    let figures = measure(host.pid(), prompts.len(), || {
        answers =
            host.all_tasks(&host.call(
                "submit_prompts",
                json!({"prompts": prompts, "system": system(), "mode": mode}),
            ));
    });
    assert_answered(&answers, &prompts);
    figures
}

/// The median time from starting a server to its answer to `initialize`.
pub fn first_reply(command: impl Fn() -> Command) -> Duration {
    let start = |_| {
        let (mut command, started) = (command(), Instant::now());
        let mut host = Host::spawn(&mut command);
        host.greet(REVISIONS[2]);
        let took = started.elapsed();
        // Its start-up goes on behind that answer, and must not slow the next one's.
        std::thread::sleep(ms(50));
        took
    };
    usage::median((0..21).map(start).collect())
}

/// The share of a core that a server uses while nobody calls it.
pub fn idle(rig: &Rig, program: Program) -> f64 {
    const SPELL: Duration = Duration::from_secs(10);
    let host = rig.host(program);
    std::thread::sleep(ms(1_000));
    let before = usage::cpu(host.pid());
    std::thread::sleep(SPELL);
    usage::cpu(host.pid()).saturating_sub(before).div_duration_f64(SPELL)
}
