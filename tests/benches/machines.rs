//! What one, two and four servers get done on one PostgreSQL, near and far, and how much of a rate
//! limit three use. The database has its usual settings, and so flushes every commit to disk.
//!
//!     cargo bench --workspace --bench machines -- [SERVERS [DELAY_MS]]
//!
//! With arguments it measures only that, on the server of TEST_DATABASE_URL, which may be profiled.

use std::ops::Range;
use std::time::{Duration, Instant};

use llm_batcher_tests::*;
use serde_json::{Value, json};

const TASKS: usize = 40_000;
const SINGLES: usize = 200;

/// It tells a single prompt its limits, as the vendors do, which gives the batcher more to store.
fn instant() -> Rig {
    Rig::new(|request| match request.prompt.starts_with("single") {
        true => Reply::sound(request).request_limit(30_000, 29_999, "2ms"),
        false => Reply::sound(request),
    })
}

/// Servers that share only the rig's database, each with its own way there.
fn servers(
    rig: &Rig,
    numbers: Range<usize>,
    delay: Option<Duration>,
) -> Vec<(Served, Option<Link>)> {
    let start = |number: usize| {
        let mut command = match rig.is_on_postgres() {
            true => rig.machine(&number.to_string(), Program::Batcher),
            false => rig.command(Program::Batcher),
        };
        let link = delay.map(|delay| Link::to(rig.database_url(), delay));
        command.envs(link.iter().map(|link| ("BATCHER_DATABASE_URL", &link.url)));
        let server = Served::spawn(&mut command);
        server.session(None).call("submit_prompt", json!({"prompt": "warm up"}));
        (server, link)
    };
    numbers.map(start).collect()
}

/// Gives each server a job of `prompts`, and returns when every answer has been read and checked.
fn answer(servers: &[(Served, Option<Link>)], prompts: &[String], options: &Value) {
    let job = |server: &Served| {
        let (session, mut job) = (server.session(None), json!({"prompts": prompts}));
        merge(&mut job, options.clone());
        let mut page = session.call("submit_prompts", job);
        let mut answers = tasks(&page).to_vec();
        while !page["next_cursor"].is_null() {
            page = session.call("get_results", json!({"cursor": page["next_cursor"]}));
            answers.extend_from_slice(tasks(&page));
        }
        assert_answered(&answers, prompts);
    };
    std::thread::scope(|scope| {
        servers.iter().for_each(|(server, _)| _ = scope.spawn(|| job(server)))
    });
}

/// Tasks a second, and the median time of a single prompt.
fn measure(rig: &Rig, count: usize, delay: Option<Duration>) -> (f64, Duration) {
    let (servers, job) = (servers(rig, 0..count, delay), prompts("question", TASKS / count));
    let started = Instant::now();
    answer(&servers, &job, &json!({}));
    let rate = TASKS as f64 / started.elapsed().as_secs_f64();
    assert_eq!(rig.metrics((TASKS + count) as u64)["total"]["task_count"], TASKS + count);

    let session = Session::open(&servers[0].0, None, STATELESS);
    let ask = |prompt: &String| {
        let started = Instant::now();
        assert_answered(&[session.call("submit_prompt", json!({"prompt": prompt}))], &[prompt]);
        started.elapsed()
    };
    (rate, usage::median(prompts("single", SINGLES).iter().map(ask).collect()))
}

/// The share of an enforced allowance that three servers use, and the 429s that they draw.
fn allowance_used(cluster: &Cluster, delay: Option<Duration>) -> (f64, usize) {
    const PER_SECOND: f64 = 20.0;
    const EACH: usize = 200;
    let limit = Limit::new(PER_SECOND, PER_SECOND);
    let rig = Rig::new(move |request| match limit.take(1.0) {
        Ok(_) => Reply::sound(request),
        Err(_) => Reply::error(429, "rate_limit_exceeded", "Slow down."),
    });
    let rig = rig.on(cluster).provider_config(json!({"requestsPerMinute": PER_SECOND * 60.0}));
    let servers = servers(&rig, 0..3, delay);
    answer(&servers, &prompts("question", EACH), &json!({"mode": "separate"}));
    let requests = &rig.provider.requests()[servers.len()..];
    let seconds = (requests[requests.len() - 1].at - requests[0].at).as_secs_f64();
    (requests.len() as f64 / (PER_SECOND * (1.0 + seconds)), rig.provider.throttled())
}

/// How long after a machine is cut off another sends its request again.
fn takeover(cluster: &Cluster) -> Duration {
    let never = Gate::default();
    let rig = Rig::new(move |request| match request.prompt.as_str() {
        "endless" => Reply::sound(request).behind(&never),
        _ => Reply::sound(request),
    });
    let rig = rig.on(cluster);
    let lost = servers(&rig, 0..1, Some(Duration::ZERO));
    lost[0].0.session(None).call("submit_prompt", json!({"prompt": "endless", "wait_ms": 0}));
    rig.provider.request(1);
    let _survivor = servers(&rig, 1..2, None);
    lost[0].1.iter().for_each(Link::freeze);
    let started = Instant::now();
    rig.provider.request(3);
    started.elapsed()
}

fn main() {
    let mut numbers = std::env::args().filter_map(|argument| argument.parse::<u64>().ok());
    if let Some(count) = numbers.next() {
        let (rate, single) = measure(&instant(), count as usize, numbers.next().map(ms));
        return println!("{rate:.0} tasks a second, and {single:.1?} for a single prompt");
    }
    let cluster = Cluster::start(&[]);
    println!(
        "| Store | Servers | Tasks a second | Of SQLite's | A single prompt |\n|---|---|---|---|---|"
    );
    let (usual, single) = measure(&instant().on_sqlite(), 1, None);
    println!("| SQLite | 1 | {usual:.0} | 1 | {single:.1?} |");
    let ways = [("PostgreSQL on loopback", None), ("PostgreSQL, 1 ms away", Some(ms(1)))];
    for (name, delay) in ways {
        for count in [1, 2, 4] {
            let (rate, single) = measure(&instant().on(&cluster), count, delay);
            println!("| {name} | {count} | {rate:.0} | {:.2} | {single:.1?} |", rate / usual);
        }
    }
    println!();
    for (name, delay) in ways {
        let (used, throttled) = allowance_used(&cluster, delay);
        println!(
            "Three servers, {name}: {:.1}% of the allowance, {throttled} refusals",
            used * 100.0
        );
    }
    println!("A machine that was cut off was taken over after {:.1?}", takeover(&cluster));
}
