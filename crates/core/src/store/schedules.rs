//! Firings of scheduled tasks. Every process sees the same occasion, and the first to claim it
//! queues the task in the same transaction, so that it is neither doubled nor lost.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use llm_batcher_base::config::Mode;
use llm_batcher_base::time::{DAY, HOUR, Millis};
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::settle::Ending;
use super::tx::{Fault, Json, Result, Tx};
use super::{NewJob, Ownership, PromptSource, Query, Spec, SpecBody, TaskId};
use crate::digest::random_name;
use crate::task::{Code, TaskError};

/// A clock that goes back by more than this was wrong, and the firings that it timed do not count.
pub const CLOCK_CORRECTION: Millis = 3 * HOUR;
/// File systems stamp files by a clock that lags.
const STAMP_LAG: Millis = 20;

/// A schedule's wish to run.
#[derive(Debug)]
pub struct Firing {
    /// The schedule's key, which is the same in every process.
    pub schedule: String,
    pub label: String,
    pub company: String,
    pub output_file: Option<String>,
    pub occasion: Occasion,
    /// The file that it is about. It is skipped only for an unfinished firing about the same.
    pub subject: Option<String>,
    pub work: Work,
}

#[derive(Debug, Clone)]
pub enum Occasion {
    Due(Millis),
    Saved(Save),
    Asked,
}

/// New content in a watched file, as one process saw it.
#[derive(Debug, Clone)]
pub struct Save {
    pub path: String,
    /// A hash.
    pub content: i64,
    pub modified_at: Millis,
    pub seen_at: Millis,
    /// When the process last knew the file to be otherwise.
    pub differed_at: Millis,
}

#[derive(Debug)]
pub enum Work {
    Prompt(Box<NewJob>),
    /// The claimant does it, and then calls [`Tx::end_action`].
    Action,
    /// It cannot be done, which a failed task is to say.
    Impossible(String),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Claim {
    /// The key of its job.
    Started(String),
    /// The key of the job that is still unfinished.
    Skipped(String),
    /// A peer has seen to it.
    Taken,
}

/// A firing's task. It outlives the task, so that a monthly schedule still has a last run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fired {
    pub job: String,
    pub at: Millis,
    pub status: String,
    pub error: Option<TaskError>,
}

/// A firing that has finished, and is yet to be [filed](Tx::file_firing).
#[derive(Debug, Clone)]
pub struct Finished {
    pub job: String,
    pub at: Millis,
    pub subject: Option<String>,
    pub output_file: Option<String>,
}

/// A schedule's past.
#[derive(Debug, Default)]
pub struct Record {
    pub last: Option<Fired>,
    pub skipped: u32,
}

/// A firing's job, task and spec; whether it is parked, and its submitter alive; its start and end.
type Earlier = (String, TaskId, String, bool, bool, Millis, Option<Millis>);

impl Tx<'_> {
    /// Returns the time up to which the schedule's firings have been seen to. One that is new, or
    /// whose `timing` is, has missed nothing.
    pub fn enrol(&self, schedule: &str, timing: &str) -> Result<Millis> {
        self.run(
            "INSERT INTO schedules (key, timing, covered_to) VALUES (?1, ?2, ?3)
             ON CONFLICT DO UPDATE SET timing = ?2, covered_to = ?3 WHERE timing != ?2",
            (schedule, timing, self.now),
        )?;
        // A firing that a shutdown left unsent is as good as a missed one.
        let sql = "SELECT job, spec FROM firings JOIN jobs ON jobs.key = job
                   WHERE schedule = ? AND parked AND finished_at IS NULL AND fired_at > ?";
        for (job, spec) in self.all::<(String, String)>(sql, (schedule, self.now - DAY))? {
            if self.can_send(&spec)? {
                self.resume(&Query::job(&job))?;
            }
        }
        Ok(self.one::<(Millis,)>("SELECT covered_to FROM schedules WHERE key = ?", [schedule])?.0)
    }

    pub fn fire(&self, firing: &Firing) -> Result<Claim> {
        if !self.claim(firing)? {
            return Ok(Claim::Taken);
        }
        if let Some(job) = self.obstacle(firing)? {
            let sql = "UPDATE schedules SET skipped = skipped + 1 WHERE key = ?";
            return self.run(sql, [&firing.schedule]).map(|_| Claim::Skipped(job));
        }
        let job = match &firing.work {
            Work::Prompt(job) => match self.submit(job) {
                Err(Fault::Refused(error)) => self.fail(firing, &error.to_string())?,
                submitted => submitted?,
            },
            Work::Action => self.start_unqueued(firing)?,
            Work::Impossible(cause) => self.fail(firing, cause)?,
        };
        let sql = "DELETE FROM firings WHERE schedule = ? AND outcome IS NOT NULL";
        self.run(sql, [&firing.schedule])?;
        self.run(
            "INSERT INTO firings (schedule, job, fired_at, subject, output_file) VALUES (?, ?, ?, ?, ?)",
            (&firing.schedule, &job, self.now, &firing.subject, &firing.output_file),
        )?;
        Ok(Claim::Started(job))
    }

    /// Whether this process is the first to bring the occasion.
    fn claim(&self, firing: &Firing) -> Result<bool> {
        let changed = match &firing.occasion {
            Occasion::Asked => 1,
            Occasion::Due(at) => self.run(
                "UPDATE schedules SET covered_to = ?2 WHERE key = ?1 AND covered_to NOT BETWEEN ?2 AND ?3",
                (&firing.schedule, at, self.now + CLOCK_CORRECTION),
            )?,
            Occasion::Saved(save) => {
                // It may be the output of a schedule in another configuration.
                let sql = "SELECT true FROM firings WHERE output_file = ?";
                if self.value::<bool>(sql, [&save.path])?.is_some() {
                    return Ok(false);
                }
                let recent = (self.now - DAY, self.now);
                self.run("DELETE FROM saves WHERE seen_at < ? OR seen_at > ?", recent)?;
                self.run(
                    "INSERT INTO saves VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET content = ?3, seen_at = ?4
                     WHERE seen_at <= ?4 AND (content != ?3 OR seen_at < ?5)",
                    (&firing.schedule, &save.path, save.content, save.seen_at, save.differed_at),
                )?
            }
        };
        Ok(changed > 0)
    }

    /// The earlier firing that this one is skipped for.
    fn obstacle(&self, firing: &Firing) -> Result<Option<String>> {
        let earlier: Option<Earlier> = self.first(
            "SELECT job, first_task, spec, parked, processes.state IS 'live', fired_at, finished_at
             FROM firings JOIN jobs ON jobs.key = job LEFT JOIN processes ON processes.id = submitter
             WHERE schedule = ? AND subject IS ? ORDER BY firings.id DESC LIMIT 1",
            (&firing.schedule, &firing.subject),
        )?;
        let Some((job, task, spec, parked, attended, fired_at, finished_at)) = earlier else {
            return Ok(None);
        };
        if let Some(finished_at) = finished_at {
            // What changed while an action ran may be its own doing, and would start it for ever.
            let is_echo = matches!((&firing.work, &firing.occasion), (Work::Action, Occasion::Saved(save))
                if (fired_at - STAMP_LAG..=finished_at).contains(&save.modified_at));
            return Ok(is_echo.then_some(job));
        }
        if !parked && (attended || self.can_send(&spec)?) {
            return Ok(Some(job));
        }
        // Nobody is going to finish it, and it must not block the schedule for good.
        let is_action = self.spec(&spec)?.route.is_empty();
        self.end(task, if is_action { Ending::Failed(cut_short()) } else { Ending::Expired })?;
        Ok(None)
    }

    fn can_send(&self, spec: &str) -> Result<bool> {
        Ok(self.me.setup.endpoints.on_route(&self.spec(spec)?.route, "").is_some())
    }

    fn fail(&self, firing: &Firing, cause: &str) -> Result<String> {
        let job = self.start_unqueued(firing)?;
        self.end_action(&job, Err(task_error("not_submitted", cause))).map(|()| job)
    }

    /// Adds a task that is running from the start, and at no desk, so that nothing ever sends it.
    fn start_unqueued(&self, firing: &Firing) -> Result<String> {
        let spec = Arc::new(Spec::new(no_provider())?);
        self.save_spec(&spec)?;
        let key = random_name();
        let task = self.value::<TaskId>("SELECT max(id) FROM tasks", [])?.unwrap_or(0) + 1;
        let (form, keeping) = (Json(PromptSource::Closure), Json(Ownership::Attended));
        let job = self.insert(
            "INSERT INTO jobs (key, company, spec, priority, form, keeping, submitter, first_task,
                total, pending, submitted_at) VALUES (?, ?, ?, 5, ?, ?, ?, ?, 1, 1, ?)",
            params![key, firing.company, spec.hash, form, keeping, self.me.id, task, self.now],
        )?;
        self.run(
            "INSERT INTO tasks (id, job, lane, desk, label, state, priority, place, tokens, characters,
                bounded, due_at) VALUES (?1, ?2, -?2, 0, ?3, 'running', 5, ?1, 0, 0, false, ?4)",
            (task, job, &firing.label, self.now),
        )?;
        self.run("UPDATE meta SET unfinished = unfinished + 1", [])?;
        Ok(key)
    }

    pub fn end_action(&self, job: &str, outcome: Result<String, TaskError>) -> Result<()> {
        let (task,) = self.one("SELECT first_task FROM jobs WHERE key = ?", [job])?;
        match outcome {
            Ok(answer) => self.end(task, Ending::Done(&answer)),
            Err(error) => self.end(task, Ending::Failed(error)),
        }
    }

    /// Fails the actions of a process that has gone. They may have taken effect, so none is retried.
    pub(super) fn end_actions_of(&self, process: i64) -> Result<()> {
        let tasks = self.column(
            "SELECT first_task FROM firings JOIN jobs ON jobs.key = job
             WHERE outcome IS NULL AND finished_at IS NULL AND submitter = ? AND keeping = ?",
            (process, Json(Ownership::Attended)),
        )?;
        tasks.into_iter().try_for_each(|task| self.end(task, Ending::Failed(cut_short())))
    }

    pub fn finished_firings(&self) -> Result<Vec<Finished>> {
        let rows = self.all(
            "SELECT job, fired_at, subject, output_file FROM firings JOIN jobs ON jobs.key = job
             WHERE outcome IS NULL AND finished_at IS NOT NULL ORDER BY firings.id",
            [],
        )?;
        let finished = |(job, at, subject, output_file)| Finished { job, at, subject, output_file };
        Ok(rows.into_iter().map(finished).collect())
    }

    /// Notes that a firing's outcome has been written wherever it was to go.
    pub fn file_firing(&self, firing: &Finished) -> Result<()> {
        let outcome = Json(self.fired(&firing.job, firing.at)?);
        self.run("UPDATE firings SET outcome = ? WHERE job = ?", (outcome, &firing.job)).map(drop)
    }

    pub fn record(&self, schedule: &str) -> Result<Record> {
        let sql = "SELECT job, fired_at, outcome FROM firings WHERE schedule = ? ORDER BY id DESC LIMIT 1";
        let last = match self.first::<(String, Millis, Option<Json<_>>)>(sql, [schedule])? {
            Some((.., Some(Json(filed)))) => filed,
            Some((job, at, None)) => self.fired(&job, at)?,
            None => None,
        };
        let skipped = self.value("SELECT skipped FROM schedules WHERE key = ?", [schedule])?;
        Ok(Record { last, skipped: skipped.unwrap_or(0) })
    }

    fn fired(&self, job: &str, at: Millis) -> Result<Option<Fired>> {
        let mut fired = None;
        if self.value::<bool>("SELECT true FROM jobs WHERE key = ?", [job])?.is_some() {
            self.views(&Query::job(job), 0, |_, task| {
                let (job, status) = (job.into(), task.status.into());
                fired = Some(Fired { job, at, status, error: task.error });
                false
            })?;
        }
        Ok(fired)
    }
}

pub fn task_error(code: &str, message: impl Into<String>) -> TaskError {
    TaskError { code: code.into(), message: message.into() }
}

/// The error of an action whose batcher stopped before the reply came.
pub fn cut_short() -> TaskError {
    Code::Interrupted.because(
        "the batcher stopped during the call, which may or may not have taken effect. An action is \
         never retried; check, and use run_scheduled_task to repeat it",
    )
}

fn no_provider() -> SpecBody {
    SpecBody {
        provider: String::new(),
        pool: String::new(),
        route: String::new(),
        model: String::new(),
        mode: Mode::Separate,
        system: String::new(),
        choices: None,
        schema: None,
        max_tasks: 1,
        max_attempts: 1,
        audit_every: 0,
        min_agreement: 0.0,
        is_comparison: false,
        weight: 1.0,
        daily_tokens: None,
        tenant: None,
    }
}
