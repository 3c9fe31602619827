//! Several batchers on one store, killed at random like their monitors, and a provider that keeps
//! failing. At the end each task must have its own answer, and have been counted once. Beside them,
//! two jobs live through an outage each, and one with a fallback through several.
//!
//!     cargo bench --workspace --bench soak -- [TASKS [KILLS [PROCESSES [SEED [OUTAGE_SECONDS]]]]]
//!
//! With `postgres` among the arguments, each batcher is a machine of its own, and they share only a
//! database. That crashes now and then, and their connections to it are cut or frozen.
//!
//! The seed fixes the choices made here, but not the timing.

#![cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "monitors are found in /proc"))]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use llm_batcher_tests::*;
use serde_json::{Value, json};

const LARGEST_JOB: usize = 200;
const COMPANIES: [&str; 3] = ["acme", "globex", "initech"];
const CHOICES: [&str; 16] =
    ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "a", "b", "c", "d", "e", "f"];

/// A task that asks for a choice gets the last digit of its usual answer.
fn truth(prompt: &str) -> String {
    let answer = answer_to(prompt);
    if prompt.starts_with("choose") { answer[answer.len() - 1..].into() } else { answer }
}

/// One reply in ten is faulty, and each fault is one that would give a wrong answer if believed.
fn fault(request: &Request, rng: &mut Rng) -> Option<Reply> {
    let element = |task: &Task, text: &str| match request.is_lone() {
        true => text.into(),
        false => format!("<response id=\"{}\">{text}</response>", task.id),
    };
    let tasks = &request.tasks;
    let sound: String = tasks.iter().map(|task| element(task, &truth(&task.text))).collect();
    let start = Reply::text(&sound[..rng.usize(..sound.len())]);
    Some(match rng.u8(..80) {
        0 => Reply::error(500, "server_error", "Oops."),
        1 => Reply::error(429, "rate_limit_exceeded", "Slow down.").header("retry-after-ms", 20),
        2 => start.ending(Ending::Reset),
        3 => start.ending(Ending::Eof),
        4 => start.ending(Ending::Length),
        5 => start.then_bytes("data: {broken\n\n"),
        // Each task gets the answer of the next.
        6 => Reply::text(
            tasks.windows(2).map(|two| element(&two[0], &truth(&two[1].text))).collect::<String>(),
        ),
        7 if !request.is_lone() => Reply::text(element(&tasks[0], "wrong") + &sound),
        _ => return None,
    })
}

/// Calls a tool, again and again while the database is away.
fn call(host: &Host, tool: &str, arguments: Value) -> Value {
    eventually(&format!("`{tool}` is not refused"), || {
        let outcome = host.outcome(host.start(tool, arguments.clone()));
        outcome.inspect_err(|refusal| assert_mentions(refusal, &["database"])).ok()
    })
}

/// A database with a link for each machine, and the troubles that they have had.
struct Network {
    cluster: Cluster,
    links: Vec<Link>,
    crashes: usize,
    cuts: usize,
}

impl Network {
    fn disturb(&mut self, rng: &mut Rng) {
        let link = &self.links[rng.usize(..self.links.len())];
        match rng.u8(..10) {
            0 | 1 => {
                self.cluster.crash();
                self.cluster.restart(&[]);
                return self.crashes += 1;
            }
            2 => {
                link.freeze();
                std::thread::sleep(ms(rng.u64(..15_000)));
                link.come_back();
            }
            3..6 => link.cut(),
            _ => link.trap(
                "llm_batcher;",
                if rng.bool() { AtCommit::CutAfter } else { AtCommit::CutBefore },
            ),
        }
        self.cuts += 1;
    }
}

struct Job {
    prompts: Vec<String>,
    arguments: Value,
    /// From the reply that acknowledged it.
    id: Value,
}

impl Job {
    fn new(number: usize, tasks: usize, rng: &mut Rng) -> Self {
        let kind = rng.u8(..10);
        let prompts =
            prompts(&format!("{} {number}", if kind == 0 { "choose" } else { "tell" }), tasks);
        let mut arguments = json!({
            "prompts": prompts, "idempotency_key": format!("job {number}"), "wait_ms": 0,
            "company": rng.choice(COMPANIES), "priority": rng.u8(4..=6),
        });
        let patch = match kind {
            0 => json!({"choices": CHOICES}),
            1 => json!({"mode": "separate"}),
            2 | 3 => json!({"group": format!("group {}", rng.u8(..3))}),
            4 => {
                let items: Vec<Value> = prompts.iter().map(|text| json!({"text": text})).collect();
                json!({"prompts": null, "template": "{{ item.text }}", "items": items})
            }
            _ => json!({}),
        };
        merge(&mut arguments, patch);
        Self { prompts, arguments, id: Value::Null }
    }

    /// Submits it, or repeats that, which must find the same job.
    fn submit(&mut self, host: &Host) {
        let id = call(host, "submit_prompts", self.arguments.clone())["job_id"].take();
        assert!(self.id.is_null() || self.id == id, "{} was stored again as {id}", self.id);
        self.id = id;
    }

    fn verify(&self, host: &Host) {
        let list = host.call("get_results", json!({"job_id": self.id, "wait_ms": 0}));
        let tasks = host.all_tasks(&list);
        assert_eq!(tasks.len(), self.prompts.len(), "{}", self.id);
        for (task, prompt) in tasks.iter().zip(&self.prompts) {
            assert_eq!(task["answer"], truth(prompt), "{task}");
        }
    }
}

/// Waits until at most `most` tasks are unfinished, for as long as their number falls.
fn drain(host: &Host, most: u64) {
    let pending = || call(host, "get_status", json!({}))["pending"].as_u64().unwrap();
    let mut left = pending();
    while left > most {
        let moves = within(PATIENCE, || pending() < left);
        assert!(moves, "stuck: {}", host.call("get_status", json!({})));
        std::thread::sleep(ms(20));
        left = pending();
    }
}

/// Takes the provider from a job of 5,000 tasks for `span`: it `refuses` connections, or answers 503.
fn outage(refuses: bool, span: Duration) -> String {
    let is_down = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&is_down);
    let rig = Rig::new(move |request| match flag.load(Relaxed) {
        true => Reply::error(503, "server_error", "Overloaded."),
        false => Reply::sound(request).after(ms(100)),
    });
    let (host, prompts) = (rig.batcher(), prompts("question", 5_000));
    let job =
        host.call("submit_prompts", json!({"prompts": prompts, "wait_ms": 0}))["job_id"].take();
    rig.provider.request(50);
    if refuses {
        rig.provider.go_down()
    } else {
        is_down.store(true, Relaxed)
    }
    std::thread::sleep(span);
    if refuses {
        rig.provider.come_back()
    } else {
        is_down.store(false, Relaxed)
    }

    drain(&host, 0);
    let list = host.call("get_results", json!({"job_id": job}));
    assert_answered(&host.all_tasks(&list), &prompts);
    // A refused connection is counted only on our side.
    let status = host.call("get_status", json!({}));
    let wasted = status["savings"]["requests_total"].as_u64().unwrap() - 500;
    assert!(wasted < 100, "{wasted} requests wasted");
    let fault = if refuses { "refused connections" } else { "503s" };
    format!("5000 tasks lived through {span:?} of {fault}, and wasted {wasted} requests")
}

/// Takes the provider from a job of 20,000 labels again and again, while a fallback stands by and calls come in.
fn fallback() -> String {
    let model = |request: &Request| Reply::each(request, truth).after(ms(100));
    let (rig, spare) = (Rig::new(model), Provider::start(model));
    let providers = json!({"default": {"fallback": ["spare"]}, "spare": {"baseUrl": spare.url(), "model": "spare"}});
    let rig = rig.config(json!({"providers": providers}));
    let (host, prompts) = (rig.batcher(), prompts("choose", 20_000));
    let job =
        host.call("submit_prompts", json!({"prompts": prompts, "choices": CHOICES, "wait_ms": 0}))
            ["job_id"]
            .take();
    let (mut outages, mut calls, mut slowest) = (0, 0, Duration::ZERO);
    let mut ask = || {
        let started = Instant::now();
        let task = host.call("submit_prompt", json!({"prompt": "tell", "priority": 9}));
        assert_eq!(task["answer"], truth("tell"), "{task}");
        (calls, slowest) = (calls + 1, slowest.max(started.elapsed()));
        task["answered_by"] == "spare"
    };
    rig.provider.request(100);
    assert_eq!(spare.count(), 0);
    while host.call("get_status", json!({}))["pending"] != 0 {
        rig.provider.go_down();
        assert!((0..10).all(|_| ask()));
        rig.provider.come_back();
        until("work returns", || !ask());
        std::thread::sleep(ms(2_000));
        outages += 1;
    }
    Job { prompts, arguments: Value::Null, id: job }.verify(&host);
    let total = rig.metrics(20_000 + calls)["total"].take();
    let (counted, billed) =
        (total["total_tokens"].as_u64().unwrap(), rig.provider.tokens() + spare.tokens());
    // The requests that an outage cuts off are billed here, but their count never arrives. Each takes under 400 tokens.
    let cut_off = outages * 16 * 400;
    assert!(
        total["task_count"] == 20_000 + calls && (counted..=counted + cut_off).contains(&billed),
        "{total} {billed}"
    );
    format!(
        "20000 tasks and {calls} calls lived through {outages} outages with a fallback, which had {} requests; the slowest \
         call took {slowest:.1?}, and {counted} of {billed} billed tokens were reported",
        spare.count()
    )
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("the soak finds monitors in /proc, so it runs only on Linux");
}

#[cfg(target_os = "linux")]
fn main() {
    let mut numbers = (std::env::args().skip(1).filter(|it| it != "--bench" && it != "postgres"))
        .map(|argument| {
            argument.parse::<usize>().expect("give TASKS KILLS PROCESSES SEED OUTAGE_SECONDS")
        });
    let cluster = std::env::args().any(|it| it == "postgres").then(|| Cluster::start(&[]));
    let [tasks, kills, processes, seed, seconds] =
        [100_000, 100, if cluster.is_some() { 3 } else { 4 }, fastrand::usize(..1_000_000), 120]
            .map(|usual| numbers.next().unwrap_or(usual).max(1));
    println!("{tasks} tasks, {kills} kills, {processes} processes, seed {seed}");

    let span = Duration::from_secs(seconds as u64);
    let outages = [true, false].map(|refuses| std::thread::spawn(move || outage(refuses, span)));

    let outages = outages.into_iter().chain([std::thread::spawn(fallback)]);

    let mut rng = Rng::with_seed(seed as u64);
    let faults = Arc::new(AtomicUsize::new(0));
    let (dice, count) = (Mutex::new(rng.fork()), Arc::clone(&faults));
    let rig = Rig::new(move |request| {
        let rng = &mut *dice.lock().unwrap();
        let faulty = fault(request, rng).inspect(|_| _ = count.fetch_add(1, Relaxed));
        faulty.unwrap_or_else(|| Reply::each(request, truth)).after(ms(rng.u64(..20)))
    });
    // Enough attempts that no task fails by bad luck, and enough slots that the dead leave some.
    let rig = (rig.batching(json!({"maxAttempts": 20, "windowMs": 200})))
        .provider_config(json!({"maxConcurrent": 64}));

    let rig = if let Some(cluster) = &cluster { rig.on(cluster) } else { rig };
    let mut network = cluster.map(|cluster| {
        let links = (0..processes).map(|_| Link::to(rig.database_url(), Duration::ZERO)).collect();
        Network { cluster, links, crashes: 0, cuts: 0 }
    });
    let urls: Vec<String> =
        network.iter().flat_map(|it| &it.links).map(|it| it.url.clone()).collect();
    // A machine is mostly lost with its disk, so that only its heartbeat tells of its death.
    let start = |number: usize, kill: usize| match urls.get(number) {
        None => rig.batcher(),
        Some(url) => {
            let mut command = rig.machine(&format!("{number}-{}", kill / 5), Program::Batcher);
            Host::connect(command.env("BATCHER_DATABASE_URL", url))
        }
    };

    let started = Instant::now();
    let mut hosts: Vec<Host> = (0..processes).map(|number| start(number, 0)).collect();
    let (mut jobs, mut submitted, mut monitor_kills) = (Vec::<Job>::new(), 0, 0);
    // The work is dealt out kill by kill, so that each finds requests in flight at any speed.
    for kill in 1..=kills {
        let (first, due) = (jobs.len(), tasks * kill / kills);
        while submitted < due {
            let size = rng.usize(1..=LARGEST_JOB).min(due - submitted);
            jobs.push(Job::new(jobs.len(), size, &mut rng));
            submitted += size;
        }
        let victim = rng.usize(..processes);
        if let Some((unheard, heard)) = jobs[first..].split_last_mut() {
            heard.iter_mut().for_each(|job| job.submit(&hosts[rng.usize(..processes)]));
            hosts[victim].start("submit_prompts", unheard.arguments.clone());
        }
        std::thread::sleep(ms(rng.u64(..30)));
        hosts[victim].kill();
        hosts[victim] = start(victim, kill);
        network.iter_mut().for_each(|network| network.disturb(&mut rng));
        // A caller that got no reply asks again. So does one that only thinks it got none.
        jobs[first..].iter_mut().rev().take(2).for_each(|job| job.submit(&hosts[victim]));

        // Long enough that events may be on their way.
        std::thread::sleep(ms(rng.u64(..150)));
        for monitor in process::children(hosts[rng.usize(..processes)].pid()) {
            process::signal(monitor, "KILL");
            monitor_kills += 1;
        }
        drain(&hosts[victim], (3 * tasks).div_ceil(kills) as u64);
        rig.provider.take_requests();
    }
    drain(&hosts[0], 0);
    for link in network.iter().flat_map(|it| &it.links) {
        until("no trap is left", || link.has_sprung());
    }
    jobs.iter().for_each(|job| job.verify(&hosts[0]));

    // Events arrive in order, so once this one shows, a duplicate would have shown too.
    hosts[0].call("submit_prompt", json!({"prompt": "last", "company": "marker"}));
    let monitor = rig.monitor();
    let total = |company: &str| {
        monitor.call("aggregate_company_metrics", json!({"company": company}))["total"].take()
    };
    until("the last task is counted", || total("marker")["task_count"] == 1);
    for company in COMPANIES {
        let own = jobs.iter().filter(|job| job.arguments["company"] == company);
        assert_eq!(total(company)["task_count"], own.map(|job| job.prompts.len()).sum::<usize>());
    }
    let counted = &rig.metrics(0)["total"];
    let booked = &hosts[0].call("get_status", json!({}))["savings"];
    for figure in ["requests_total", "requests_saved"] {
        assert_eq!(counted[figure], booked[figure], "{figure}");
    }
    // A process can die between booking a request and sending it, but not the other way round.
    assert!(counted["requests_total"].as_u64() >= Some(rig.provider.count() as u64));
    assert!(counted["total_tokens"].as_u64() <= Some(rig.provider.tokens()));
    println!(
        "{tasks} tasks answered rightly and counted once, in {:.0?}: {kills} batchers and \
         {monitor_kills} monitors and template workers killed, {} of {} replies faulty",
        started.elapsed(),
        faults.load(Relaxed),
        rig.provider.count(),
    );
    if let Some(Network { crashes, cuts, .. }) = network {
        println!(
            "PostgreSQL crashed {crashes} times, and connections were cut or frozen {cuts} times"
        );
    }
    outages.for_each(|outage| println!("{}", outage.join().unwrap()));
}
