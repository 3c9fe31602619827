//! The real queue and storage in simulated time: in memory, or on PostgreSQL if a server is named.

mod cost;
mod faults;
mod lifetimes;
mod outages;
mod planner;
mod schedules;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use llm_batcher_base::config::Config;
use llm_batcher_base::time::{DAY, HOUR, Millis};
use llm_batcher_store::scratch::{self, Scratch};
use llm_batcher_store::{Database, Location, schemas};
use serde_json::{Value, json};

use super::lease::Lease;
use super::listing::{Listing, TaskView};
use super::query::Query;
use super::settle::EndedRequest;
use super::tally::Tally;
use super::{Process, Transaction, dispatch, finish, settle, submit, upkeep};
use crate::engine::{Entry, Submission};
use crate::failure::Code;
use crate::policy::health::Signal;
use crate::policy::retry::Setback;
use crate::policy::usage::Usage;
use crate::queue::TaskId;
use crate::queue::job::PromptSource;
use crate::queue::settle::{Settlement, Verdict};
use crate::setup::Setup;
use crate::storage::{Access, Moment, Result, Sql};
use llm_batcher_base::config::JobSettings;

const START: Millis = 20_000 * DAY + 9 * HOUR;

struct World {
    db: RefCell<Box<dyn Database>>,
    postgres: Option<Scratch>,
    processes: Vec<Process>,
    now: Millis,
    alarm: Millis,
    dispatching: bool,
    /// When each request ends, and who sent it.
    in_flight: Vec<(Millis, usize, Lease)>,
    /// Every lease so far.
    sent: Vec<Lease>,
    endings: HashMap<TaskId, u32>,
    submitted: usize,
}

fn process(mut config: Value) -> Process {
    let provider = &mut config["providers"]["default"];
    if provider["model"].is_null() {
        provider["model"] = "simulated".into();
    }
    let config = Config::parse(&config.to_string(), Path::new("simulated.json")).unwrap();
    let nowhere = Path::new("no-such-folder");
    let setup = Setup::at(config, nowhere, Location::Directory(nowhere.into())).unwrap();
    Process::new(Arc::new(Setup { render_worker: Some("never-started".into()), ..setup }))
}

impl World {
    fn new(provider: Value, companies: Value, processes: usize) -> Self {
        let batching = json!({"windowMs": 700});
        let config = json!({"providers": {"default": provider}, "companies": companies, "batching": batching});
        Self::configured(&config, processes)
    }

    fn plain(processes: usize) -> Self {
        Self::new(json!({}), json!({}), processes)
    }

    fn configured(config: &Value, processes: usize) -> Self {
        let (db, postgres) = scratch::store(&schemas::BATCHER);
        Self {
            db: db.into(),
            postgres,
            processes: (0..processes).map(|_| process(config.clone())).collect(),
            now: START,
            alarm: Millis::MAX,
            dispatching: true,
            in_flight: Vec::new(),
            sent: Vec::new(),
            endings: HashMap::new(),
            submitted: 0,
        }
    }

    /// One transaction of a process, as its writer would run it.
    fn act<T>(&mut self, process: usize, op: impl FnOnce(&mut Transaction<'_>) -> Result<T>) -> T {
        self.act_after(process, |_| Ok(()), op)
    }

    fn act_after<T>(
        &mut self,
        process: usize,
        prefetch_reads: impl Fn(Sql<'_>) -> Result<()>,
        op: impl FnOnce(&mut Transaction<'_>) -> Result<T>,
    ) -> T {
        let db = self.db.get_mut();
        db.begin(Access::Write, &|db| prefetch_reads(Sql::new(db)).unwrap()).unwrap();
        let (me, moment) = (&self.processes[process], Moment { now: self.now, wall: self.now });
        let mut tx = Transaction::new(Sql::new(&**db), me, moment);
        let value = op(&mut tx).unwrap();
        let plan = dispatch::advance(&mut tx, self.dispatching).unwrap();
        for task in finish::finish(tx).unwrap().ended_tasks {
            *self.endings.entry(task).or_default() += 1;
        }
        db.commit().unwrap();
        (self.alarm, me.findings().waits) = (plan.alarm, plan.waits);
        for lease in plan.leases {
            let ends_at = self.now + 20 + lease.tasks.first().map_or(0, |task| task.id) * 37 % 400;
            self.in_flight.push((ends_at, process, lease.clone()));
            self.sent.push(lease);
        }
        value
    }

    fn upkeep(&mut self, process: usize) {
        self.act(process, |tx| upkeep::tend_peers(tx).and_then(|()| upkeep::purge(tx)));
    }

    fn submit(
        &mut self,
        process: usize,
        settings: JobSettings,
        tasks: usize,
        length: usize,
    ) -> String {
        self.submit_as(process, words(settings, tasks, length))
    }

    fn submit_as(&mut self, process: usize, submission: Submission) -> String {
        self.submitted += submission.entries.len();
        let job = submission.into_job(&self.processes[process].setup).unwrap();
        self.act_after(
            process,
            |sql| submit::prefetch_reads(sql, &job),
            |tx| submit::submit(tx, &job)?,
        )
    }

    /// Ends the request at this position of `in_flight`.
    fn land(&mut self, at: usize, verdict: Verdict) {
        let (_, process, lease) = self.in_flight.remove(at);
        self.settle(process, &[outcome(lease, verdict)]);
    }

    fn settle(&mut self, process: usize, outcomes: &[Arc<EndedRequest>]) {
        let prefetch_reads = |sql: Sql<'_>| settle::prefetch_reads(sql, outcomes);
        self.act_after(process, prefetch_reads, |tx| settle::settle(tx, outcomes));
    }

    /// Moves to the next event, unless that is after `limit`.
    fn step(&mut self, limit: Millis, mut verdict: impl FnMut(&Lease) -> Verdict) -> bool {
        let ends_at = |at: &usize| self.in_flight[*at].0;
        let landing =
            (0..self.in_flight.len()).min_by_key(ends_at).filter(|at| ends_at(at) <= self.alarm);
        let next = landing.as_ref().map_or(self.alarm, ends_at);
        if next > limit {
            return false;
        }
        self.now = self.now.max(next);
        match landing {
            None => self.act(0, |_| Ok(())),
            Some(at) => self.land(at, verdict(&self.in_flight[at].2)),
        }
        true
    }

    fn run_until(&mut self, limit: Millis, mut verdict: impl FnMut(&Lease) -> Verdict) {
        while self.step(limit, &mut verdict) {}
        self.now = limit;
    }

    fn read<T>(&self, query: &Query, read: impl FnOnce(&mut Listing<'_, '_>) -> Result<T>) -> T {
        let moment = Moment { now: self.now, wall: self.now };
        self.within(Access::Read, |sql| {
            read(&mut Listing::new(&mut Transaction::new(sql, &self.processes[0], moment), query)?)
        })
    }

    fn within<T>(&self, access: Access, work: impl FnOnce(Sql<'_>) -> Result<T>) -> T {
        let mut db = self.db.borrow_mut();
        db.begin(access, &|_| ()).unwrap();
        let value = work(Sql::new(&**db)).unwrap();
        db.commit().unwrap();
        value
    }

    fn tally(&self, job: &str) -> Tally {
        self.read(&Query::job(job), |tasks| tasks.tally())
    }

    fn tasks(&self, job: &str) -> Vec<TaskView> {
        let mut all = Vec::new();
        let keep = |_, task| {
            all.push(task);
            true
        };
        self.read(&Query::job(job), |tasks| tasks.each(0, keep));
        all
    }

    /// The first column of every row.
    fn sql(&self, sql: &str) -> Vec<i64> {
        self.within(Access::Write, |it| it.column(sql, &[]))
    }

    fn rows(&self, table: &str) -> i64 {
        self.sql(&format!("SELECT count(*) FROM {table}"))[0]
    }
}

fn words(settings: JobSettings, tasks: usize, length: usize) -> Submission {
    let entries = vec![Entry::new("word ".repeat(length)); tasks];
    Submission::new(settings, PromptSource::Prompts, "prompts", entries)
}

fn outcome(lease: Lease, verdict: Verdict) -> Arc<EndedRequest> {
    let cost = lease.request.ticket.cost;
    let used = Usage { input: cost.input, output: cost.output, ..Usage::default() };
    let signal = match &verdict {
        Ok(_) => Signal::Answered,
        Err(Setback::Transient { cause, .. }) => Signal::Silent(cause.clone()),
        Err(_) => Signal::Responded,
    };
    let settlement = Settlement {
        signal,
        public_cause: Some(Code::ProviderError.because("it failed")),
        verdicts: vec![verdict; lease.tasks.len()],
        used: Some(used),
        jitter: 0.5,
        ..Settlement::default()
    };
    Arc::new(EndedRequest { lease: lease.into(), settlement, after_commit: Box::new(drop) })
}

fn answered(_: &Lease) -> Verdict {
    Ok("answer".into())
}

fn of(company: &str) -> JobSettings {
    JobSettings { company: Some(company.into()), max_tokens: Some(20), ..JobSettings::default() }
}

fn in_group(name: &str) -> JobSettings {
    JobSettings { group: Some(name.into()), ..of("a") }
}
