//! The built programs against two gateways and a direct client, on the same work in one run: an
//! instant scripted provider, streamed, 16 at a time, with a 500-token system text. Linux only.
//!
//!     scripts/benchmark.sh

mod ours;
mod peers;

use std::time::Duration;

use llm_batcher_tests::*;

const AT_A_TIME: usize = 16;
/// Requests made one after another, for the median latency.
const LONE: usize = 300;

fn system() -> String {
    "Answer briefly and follow the house rules. ".repeat(47)
}

#[derive(Clone, Copy)]
struct Figures {
    cpu_per_task: Duration,
    per_second: f64,
    memory: f64,
}

/// Measures `work`, which makes process `pid` do so many `tasks`.
fn measure(pid: u32, tasks: usize, work: impl FnOnce()) -> Figures {
    let (before, started) = (usage::cpu(pid), std::time::Instant::now());
    work();
    let per_second = tasks as f64 / started.elapsed().as_secs_f64();
    // What is still to be reported to the monitor is our cost too.
    std::thread::sleep(ms(500));
    Figures {
        cpu_per_task: (usage::cpu(pid) - before) / tasks as u32,
        per_second,
        memory: usage::peak_memory(pid),
    }
}

/// The run with the median CPU time counts.
const ROUNDS: usize = 5;

fn main() {
    if std::env::args().any(|argument| argument == ours::BARE) {
        return ours::serve_bare();
    }
    let python =
        std::env::var("PEERS_PYTHON").expect("run scripts/benchmark.sh, which installs the peers");
    let rig = Rig::sound();
    let direct = peers::Client::new(rig.provider.url()).latency();
    let (litellm, litellm_latency) = peers::litellm(&rig, &python);
    // By turns, since the speed of shared cores drifts.
    let mut rounds: [Vec<_>; 5] = Default::default();
    for _ in 0..ROUNDS {
        rounds[0].push(peers::tensorzero(&rig, &python));
        rounds[1].push(ours::calls());
        rounds[2].push((ours::job("separate"), Duration::ZERO));
        rounds[3].push((ours::job("consolidate"), Duration::ZERO));
        rounds[4].push(ours::endpoint());
    }
    let [
        (tensorzero, tensorzero_latency),
        (calls, our_latency),
        (separate, _),
        (tens, _),
        (v1, v1_latency),
    ] = rounds.map(|mut runs| {
        runs.sort_by_key(|(figures, _)| figures.cpu_per_task);
        runs[ROUNDS / 2]
    });

    println!("| | CPU a task | ÷ TensorZero's | Tasks a second | Peak memory | ÷ LiteLLM's |");
    println!("|---|---|---|---|---|---|");
    for (name, Figures { cpu_per_task, per_second, memory }) in [
        ("LiteLLM proxy", litellm),
        ("TensorZero, embedded", tensorzero),
        ("Ours, `/v1/chat/completions`", v1),
        ("Ours, a `submit_prompt` call a task", calls),
        ("Ours, a job of 20,000, `separate`", separate),
        ("Ours, a job of 20,000, in tens", tens),
    ] {
        let (cpu, size) =
            (cpu_per_task.div_duration_f64(tensorzero.cpu_per_task), memory / litellm.memory);
        let millis = cpu_per_task.as_secs_f64() * 1e3;
        println!(
            "| {name} | {millis:.3} ms | {cpu:.2} | {per_second:.0} | {memory:.0} MB | {size:.2} |"
        );
    }

    println!(
        "\n| One prompt at a time (direct: {direct:.2?}) | Added median latency | ÷ LiteLLM's |\n|---|---|---|"
    );
    for (name, latency) in [
        ("LiteLLM proxy", litellm_latency),
        ("TensorZero, embedded", tensorzero_latency),
        ("Ours, `/v1/chat/completions`", v1_latency),
        ("Ours, `submit_prompt`", our_latency),
    ] {
        let added = latency.saturating_sub(direct);
        println!(
            "| {name} | {added:.2?} | {:.3} |",
            added.div_duration_f64(litellm_latency - direct)
        );
    }

    let bare = ours::first_reply(|| {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command.arg(ours::BARE);
        command
    });
    println!(
        "\n| | First reply | Against a bare rmcp server ({bare:.2?}) | Share of a core when idle |\n|---|---|---|---|"
    );
    for program in Program::BOTH {
        let start = ours::first_reply(|| rig.command(program));
        let (ratio, idle) = (start.div_duration_f64(bare), ours::idle(&rig, program) * 100.0);
        println!("| `{}` | {start:.2?} | {ratio:.1} | {idle:.2}% |", program.name());
    }
}
