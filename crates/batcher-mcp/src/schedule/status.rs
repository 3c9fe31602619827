//! How a schedule is doing, for `get_status` and `check`.

use std::fmt::{self, Display};

use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::Millis;
use llm_batcher_core::TaskError;
use llm_batcher_core::internal::schedules::Record;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::cron::{self, timestamp};
use super::definition::Schedule;

/// The whole message is in the task.
const LONGEST_ERROR: usize = 400;

#[derive(Debug, Default, Serialize)]
pub struct Overview {
    pub schedules: Vec<ScheduleStatus>,
    /// What keeps schedules from running as written, such as a broken edit.
    pub warnings: Vec<String>,
}

#[skip_serializing_none]
#[derive(Debug, Serialize)]
pub struct ScheduleStatus {
    pub id: String,
    pub name: Option<String>,
    pub company: String,
    pub enabled: bool,
    #[serde(flatten)]
    pub trigger: TriggerStatus,
    pub next_run: Option<String>,
    pub last_run: Option<String>,
    pub last_task_id: Option<String>,
    pub last_status: Option<String>,
    pub last_error: Option<TaskError>,
    /// Firings that found the one before unfinished.
    pub skipped: u32,
    /// What would go wrong if it fired now.
    pub problem: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "trigger", rename_all = "kebab-case")]
pub enum TriggerStatus {
    Cron { schedule: String, timezone: String },
    FileWatch { path: String },
}

impl ScheduleStatus {
    pub(super) fn new(of: &Schedule, record: Record, problem: Option<String>, now: Millis) -> Self {
        let definition = &of.definition;
        let zone = of.cron().map(|cron| cron.zone.clone()).or_else(|| cron::zone(None).ok());
        let zone = zone.unwrap_or(jiff::tz::TimeZone::UTC);
        let next = of.cron().filter(|_| of.is_enabled()).and_then(|cron| cron.next(now));
        let last = record.last.as_ref();
        Self {
            id: definition.id.clone(),
            name: definition.name.clone(),
            company: of.company(),
            enabled: of.is_enabled(),
            trigger: match &definition.path {
                Some(path) => TriggerStatus::FileWatch { path: path.display().to_string() },
                None => TriggerStatus::Cron {
                    schedule: definition.schedule.clone().unwrap_or_default(),
                    timezone: zone.iana_name().unwrap_or("local").into(),
                },
            },
            next_run: next.map(|at| timestamp(at, &zone)),
            last_run: last.map(|last| timestamp(last.at, &zone)),
            last_task_id: last.map(|last| format!("{}-1", last.job)),
            last_status: last.map(|last| last.status.name().into()),
            last_error: last.and_then(|last| last.error.clone()).map(|mut error| {
                error.message = excerpt(&error.message, LONGEST_ERROR).into();
                error
            }),
            skipped: record.skipped,
            problem,
        }
    }
}

impl Display for ScheduleStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.trigger, &self.next_run) {
            _ if !self.enabled => write!(f, "disabled")?,
            (TriggerStatus::FileWatch { path }, _) => write!(f, "next run on a save of {path}")?,
            (TriggerStatus::Cron { timezone, .. }, next) => {
                write!(f, "next run {} ({timezone})", next.as_deref().unwrap_or("never"))?;
            }
        }
        match self.last_run.as_ref().zip(self.last_status.as_ref()) {
            Some((at, status)) => write!(f, "; last run {at}, {status}")?,
            None => write!(f, "; no last run")?,
        }
        self.last_error.iter().try_for_each(|error| write!(f, " ({error})"))?;
        self.problem.iter().try_for_each(|problem| write!(f, "; {problem}"))
    }
}
