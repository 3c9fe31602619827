//! Records how a request ended: answers, retries, credits and the bill, in one transaction.

use std::collections::{BTreeMap, HashMap};

use llm_batcher_base::event::{self, Fact, RequestOutcome};
use llm_batcher_base::time::{DAY, Millis};
use rusqlite::params;

use super::habits::{Habit, SchemaLesson};
use super::lease::Reservation;
use super::tx::{Json, Result, Tx};
use super::{Lease, Leased, Ownership, TaskId};
use crate::policy::credits::{Cost, Report};
use crate::policy::packing::Layout;
use crate::policy::retry::{Attempt, History, Next, Setback, THROTTLE_PATIENCE};
use crate::policy::savings::{Bill, Usage};
use crate::task::{Code, TaskError};

/// What came of a request.
#[derive(Debug, Default)]
pub struct Settlement {
    /// For each task of the lease, in order.
    pub verdicts: Vec<Result<String, Setback>>,
    pub outcome: RequestOutcome,
    /// `None` if the provider did not take the request.
    pub used: Option<Usage>,
    /// `used` is the provider's count, not our estimate.
    pub reported: bool,
    pub bill: Bill,
    pub report: Report,
    pub schema_lesson: Option<SchemaLesson>,
}

#[derive(Debug)]
pub(super) enum Ending<'a> {
    Done(&'a str),
    Failed(TaskError),
    Cancelled,
    Expired,
}

/// A task that has just ended.
pub(super) struct Ended {
    job: i64,
    /// Whether it is done or failed; `None` if it counts as neither.
    done: Option<bool>,
    batched: bool,
    sent_at: Option<Millis>,
    /// If it was audited, whether its batched answer stood.
    pub stood: Option<bool>,
}

/// What a settlement did to one task.
#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Done(String),
    Retried,
    /// It has an answer, and is to be asked again alone.
    Audited,
    /// It failed, or was no longer this request's to settle.
    Over,
}

impl Tx<'_> {
    pub fn settle(&self, lease: &Lease, settlement: &Settlement, jitter: f64) -> Result<Vec<Fate>> {
        // Without its row, a peer has taken the request over and accounted for it.
        let Some(reservation) = self.take_reservation(lease.request)? else {
            return Ok(vec![Fate::Over; lease.tasks.len()]);
        };
        self.settle_credits(lease, settlement, &reservation)?;

        let attempt = Attempt {
            tasks: lease.tasks.len() as u32,
            consolidated: lease.layout == Layout::Envelope,
            input: lease.ticket.cost.input as u32,
            output_cap: lease.output_cap,
            max_attempts: lease.batch.spec.max_attempts,
            jitter,
        };
        let share = settlement.bill.times(1.0 / lease.tasks.len() as f64);
        let spec = &lease.batch.spec;
        let mut habit = self.habit(&spec.habit)?;
        self.learn(&mut habit, lease, settlement)?;
        let fates = (lease.tasks.iter().zip(&settlement.verdicts))
            .map(|(task, verdict)| {
                self.settle_task(lease, task, verdict, share, &attempt, &mut habit)
            })
            .collect::<Result<Vec<_>>>()?;
        self.save_habit(&spec.habit, &habit, &lease.batch.company, habit.warning(spec))?;

        let request = event::Request {
            outcome: settlement.outcome,
            retried: fates.iter().filter(|fate| **fate == Fate::Retried).count() as u32,
            latency_ms: self.now - reservation.ticket.at,
            ..reservation.event
        };
        self.book(&lease.batch.company, settlement.bill, settlement.reported, request)?;
        Ok(fates)
    }

    /// Records an answer that is complete while others of its request are still being written.
    pub fn answer_early(&self, request: i64, task: TaskId, answer: &str) -> Result<()> {
        if self.holds(request, task)? {
            self.end(task, Ending::Done(answer))?;
        }
        Ok(())
    }

    /// Takes back a request whose sender has gone. Its input was probably paid for, so it counts.
    pub fn abandon(&self, request: i64, company: &str) -> Result<()> {
        let Some(reservation) = self.take_reservation(request)? else { return Ok(()) };
        if reservation.rendering {
            return self.abandon_rendering(request, &reservation.tasks);
        }
        for &task in &reservation.tasks {
            let sql = "SELECT keeping FROM tasks JOIN jobs ON jobs.id = job WHERE tasks.id = ? AND request = ?";
            match self.value(sql, (task, request))? {
                // It may have emitted commands, which must not be repeated.
                Some(Json(Ownership::Attended)) => self.end(task, Ending::Failed(owner_lost()))?,
                Some(_) => self.put_back(task)?,
                None => {}
            }
        }
        let (tokens, usd) = (reservation.ticket.cost.input, reservation.usd.unwrap_or(0.0));
        let bill = Bill {
            requests: 1.0,
            tokens,
            usd,
            unpriced: if reservation.usd.is_some() { 0.0 } else { tokens },
            ..Bill::default()
        };
        let event = event::Request { outcome: RequestOutcome::Abandoned, ..reservation.event };
        self.book(company, bill, false, event)
    }

    /// A template can hang or crash its process, and would then do so to every peer in turn. So its
    /// task goes on alone, and fails at the third stall: two could be a host's doing.
    fn abandon_rendering(&self, request: i64, tasks: &[TaskId]) -> Result<()> {
        const STALLED: &str = "building the prompt outlasted the provider's `timeoutMs`, or its \
            process, three times; simplify the template or closure, and submit again";
        let sql = "UPDATE tasks SET stalls = stalls + 1, batch_limit = 1
                   WHERE id = ? AND request = ? RETURNING stalls";
        tasks.iter().try_for_each(|&task| match self.value::<u32>(sql, (task, request))? {
            Some(3..) => self.end(task, Ending::Failed(Code::RenderFailed.because(STALLED))),
            Some(_) => self.put_back(task),
            None => Ok(()),
        })
    }

    fn settle_credits(
        &self,
        lease: &Lease,
        settlement: &Settlement,
        reservation: &Reservation,
    ) -> Result<()> {
        let (ticket, quota) = (&lease.ticket, lease.batch.endpoint.quota);
        let mut pool = self.pool(&lease.batch.spec.pool)?;
        let used = match settlement.used {
            Some(usage) => Cost { input: usage.input, output: usage.output, ..ticket.cost },
            None => Cost { requests: 1.0, ..Cost::default() },
        };
        pool.credits.settle(quota, ticket, used, &settlement.report, self.now);
        let throttled = settlement.verdicts.iter().find_map(|verdict| match verdict {
            Err(Setback::Throttled { delay }) => Some(*delay),
            _ => None,
        });
        match throttled {
            // A longer wait fails the tasks, and must not shut out an account that is topped up.
            Some(delay) => pool.credits.throttle(
                ticket,
                delay.map(|delay| delay.min(THROTTLE_PATIENCE)),
                self.now,
            ),
            None => pool.credits.on_accepted(ticket, &Report::new(), self.now),
        }
        self.correct_service(
            reservation,
            pool.credits.worth(quota, used) / lease.batch.spec.weight,
        )?;
        self.save_pool(&pool)
    }

    fn settle_task(
        &self,
        lease: &Lease,
        leased: &Leased,
        verdict: &Result<String, Setback>,
        share: Bill,
        attempt: &Attempt,
        habit: &mut Habit,
    ) -> Result<Fate> {
        let task = leased.id;
        let Some((holder, mut bill, attempts, batch_limit, allowance, bounded, throttled_since)) =
            self.first::<(Option<i64>, Bill, _, _, _, _, _)>(
                "SELECT request, bill, attempts, batch_limit, allowance, bounded, throttled_since FROM tasks WHERE id = ?",
                [task],
            )?
        else {
            return Ok(Fate::Over);
        };
        bill += share;
        self.run("UPDATE tasks SET bill = ? WHERE id = ?", (bill, task))?;
        let setback = match verdict {
            _ if holder != Some(lease.request) => return Ok(Fate::Over),
            Ok(answer) => return self.accept(lease, leased, answer, habit),
            Err(setback) => setback.clone(),
        };

        let mut history = History { attempts, batch_limit, allowance, bounded, throttled_since };
        let next = history.on_failure(setback, attempt, self.now);
        // Once it has been sent in earnest, a task no longer expires.
        self.run(
            "UPDATE tasks SET attempts = ?1, batch_limit = ?2, allowance = ?3, bounded = ?4, throttled_since = ?5,
                request = NULL, expires_at = iif(?1 = 0, expires_at, NULL) WHERE id = ?6",
            params![history.attempts, history.batch_limit, history.allowance, history.bounded, history.throttled_since, task],
        )?;
        match next {
            Next::Fail(error) => self.give_up(task, error, &lease.batch.spec, habit),
            Next::Retry { after, note } => {
                let sql = "UPDATE tasks SET state = 'delayed', due_at = ?, note = coalesce(?, note) WHERE id = ?";
                self.run(sql, (self.now + after, note, task)).map(|_| Fate::Retried)
            }
        }
    }

    /// Adds a request to the company's ledger, and tells the monitor.
    fn book(
        &self,
        company: &str,
        bill: Bill,
        reported: bool,
        request: event::Request,
    ) -> Result<()> {
        let mut today = self.bill_of_today(company)?;
        today += bill;
        self.run(
            "INSERT OR REPLACE INTO ledger VALUES (?, ?, ?)",
            (company, self.now / DAY, today),
        )?;

        let (tokens, priced) = (bill.tokens.round() as u64, bill.unpriced == 0.0);
        let request = event::Request {
            reported_tokens: if reported { tokens } else { 0 },
            unreported_tokens: if reported { 0 } else { tokens },
            tokens_saved: bill.tokens_saved,
            requests_saved: bill.requests_saved.round() as i64,
            cost_usd: priced.then_some(bill.usd).filter(|_| tokens > 0),
            savings_usd: priced.then_some(bill.usd_saved).filter(|_| tokens > 0),
            ..request
        };
        self.emit(company, Fact::Request(request))
    }

    /// The only way a task ends, which makes it end once.
    pub(super) fn end(&self, task: TaskId, ending: Ending<'_>) -> Result<()> {
        let sql = "SELECT job, batch_size, sent_at, request IS NOT NULL FROM tasks WHERE id = ? AND finished_at IS NULL";
        let Some((job, batch_size, sent_at, running)) =
            self.first::<(_, Option<u32>, _, bool)>(sql, [task])?
        else {
            return Ok(());
        };
        let (state, answer, error, done) = match &ending {
            Ending::Done(answer) => ("done", Some(*answer), None, Some(true)),
            Ending::Failed(error) => ("failed", None, Some(error), Some(false)),
            Ending::Cancelled => ("cancelled", None, None, None),
            Ending::Expired => ("expired", None, None, None),
        };
        let (code, message) = error.map(|error| (&error.code, &error.message)).unzip();
        self.run(
            "UPDATE tasks SET state = ?1, answer = ?2, error_code = ?3, note = ?4, finished_at = ?5,
                attempts = attempts + (?2 IS NOT NULL), request = NULL, expires_at = NULL,
                hearing = NULL WHERE id = ?6",
            (state, answer, code, message, self.now, task),
        )?;
        self.run("DELETE FROM inputs WHERE task = ?", [task])?;

        let batched = done == Some(true) && batch_size > Some(1);
        self.ended.borrow_mut().push(Ended { job, done, batched, sent_at, stood: None });
        let mut effects = self.effects.borrow_mut();
        effects.ended.push(task);
        effects.cancellations |= running && done.is_none();
        Ok(())
    }

    /// Brings jobs and the monitor up to date with the tasks that have ended.
    pub(super) fn tell_jobs(&self) -> Result<()> {
        let ended = self.ended.take();
        if ended.is_empty() {
            return Ok(());
        }
        self.run("UPDATE meta SET unfinished = unfinished - ?", [ended.len() as i64])?;
        let mut by_job: BTreeMap<i64, Vec<Ended>> = BTreeMap::new();
        ended.into_iter().for_each(|task| by_job.entry(task.job).or_default().push(task));

        let mut facts: HashMap<(String, Option<String>), event::Tasks> = HashMap::new();
        for (job, tasks) in by_job {
            let sql =
                "SELECT company, group_name, submitted_at, pending, spec FROM jobs WHERE id = ?";
            let (company, group, submitted_at, pending, spec): (_, _, Millis, i64, String) =
                self.one(sql, [job])?;
            match pending - tasks.len() as i64 {
                0 => self.run(
                    "UPDATE jobs SET pending = 0, finished_at = ? WHERE id = ?",
                    (self.now, job),
                )?,
                pending => self.run("UPDATE jobs SET pending = ? WHERE id = ?", (pending, job))?,
            };
            if self.spec(&spec)?.is_comparison {
                continue;
            }
            let fact = facts.entry((company, group)).or_default();
            for (task, done) in tasks.iter().filter_map(|task| Some((task, task.done?))) {
                *(if done { &mut fact.done } else { &mut fact.failed }) += 1;
                fact.batched += u32::from(task.batched);
                fact.audited += u32::from(task.stood.is_some());
                fact.stood += u32::from(task.stood == Some(true));
                fact.durations_ms.push(self.now - submitted_at);
                fact.waits_ms.extend(task.sent_at.map(|sent_at| sent_at - submitted_at));
            }
        }
        let mut facts = facts.into_iter().filter(|(_, fact)| fact.done + fact.failed > 0);
        facts.try_for_each(|((company, group), fact)| {
            self.emit(&company, Fact::Tasks(event::Tasks { group, ..fact }))
        })
    }
}

pub(super) fn owner_lost() -> TaskError {
    Code::OwnerLost.because(
        "only the process that submitted this task could send it, as it streams or has a closure, \
         and that process has gone; submit it again",
    )
}
