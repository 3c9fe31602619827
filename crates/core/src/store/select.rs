//! Finds tasks, and shows them as callers see them.

use std::collections::{BTreeMap, HashSet};

use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::{Millis, spell};
use rusqlite::params_from_iter;
use rusqlite::types::Value as Sql;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::TaskId;
use super::tx::{Result, Tx};
use crate::policy::savings::Bill;
use crate::setup::DEFAULT_COMPANY;
use crate::task::{Error, TaskError};

const MOST_COUNT_BYTES: usize = 10_000;
const MOST_WARNINGS: usize = 5;
const STATUSES: [&str; 6] = ["queued", "running", "done", "failed", "cancelled", "expired"];

/// Which tasks are meant: those that meet every condition given. It holds only what a caller could
/// have said, so a cursor made from it grants nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Without it, IDs are found in any company, and groups and labels in the default one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub company: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ids: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// Leaves out tasks that had finished before this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Millis>,
    /// Leaves out tasks submitted after this one, so that a busy group's list has an end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<TaskId>,
}

impl Query {
    pub fn job(key: &str) -> Self {
        Self { job: Some(key.into()), ..Self::default() }
    }
}

/// A query as a condition on `tasks`.
#[derive(Default)]
pub(super) struct Scope {
    pub condition: String,
    pub params: Vec<Sql>,
}

impl Scope {
    fn and<const N: usize>(&mut self, condition: &str, params: [Sql; N]) {
        self.condition += if self.condition.is_empty() { "" } else { " AND " };
        self.condition += condition;
        self.params.extend(params);
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct TaskView {
    pub id: String,
    pub status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
    /// For an answer that comes in parts: where this part starts, in characters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_offset: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_complete: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<TaskError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
}

impl TaskView {
    pub fn is_pending(&self) -> bool {
        matches!(self.status, "queued" | "running")
    }
}

/// Figures over all the tasks of a query.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Tally {
    pub pending: u64,
    /// By status and by choice. A choice that is named like a status is prefixed `choice:`.
    pub counts: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub savings: Option<Savings>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Tally {
    /// Keeps the counts short enough to leave room on a page for tasks.
    fn drop_rare_choices(&mut self) {
        let mut choices: Vec<_> = self.counts.clone().into_iter().collect();
        choices.retain(|(name, _)| !STATUSES.contains(&name.as_str()));
        choices.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let mut bytes = 0;
        for (name, count) in choices {
            bytes += serde_json::json!([name, count]).to_string().len();
            if bytes > MOST_COUNT_BYTES {
                self.counts.remove(&name);
                *self.counts.entry("(other choices)".into()).or_default() += count;
            }
        }
    }
}

/// A bill, under the names of the monitor's metrics.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Savings {
    pub requests_total: i64,
    pub requests_saved: i64,
    pub total_tokens: i64,
    pub tokens_saved_via_batching: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_cost_usd: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_savings_usd: Option<f64>,
}

impl From<Bill> for Savings {
    fn from(bill: Bill) -> Self {
        let usd = |usd: f64| {
            (bill.unpriced == 0.0 && bill.tokens > 0.0).then(|| (usd * 1e8).round() / 1e8)
        };
        Self {
            // Part of a request still took a request.
            requests_total: (bill.requests - 1e-6).ceil() as i64,
            requests_saved: bill.requests_saved.round() as i64,
            total_tokens: bill.tokens.round() as i64,
            tokens_saved_via_batching: bill.tokens_saved.round() as i64,
            estimated_cost_usd: usd(bill.usd),
            estimated_savings_usd: usd(bill.usd_saved),
        }
    }
}

fn status_of(state: &str) -> &'static str {
    STATUSES.into_iter().find(|status| *status == state).unwrap_or("queued")
}

impl Tx<'_> {
    /// Fixes which tasks `query` means, so that later submissions do not join it.
    pub fn pin(&self, query: Query) -> Result<Query> {
        self.scope(&query)?;
        if query.last.is_some() || query.job.is_some() || query.ids.is_some() {
            return Ok(query);
        }
        Ok(Query { last: Some(self.value("SELECT max(id) FROM tasks", [])?.unwrap_or(0)), ..query })
    }

    pub(super) fn scope(&self, query: &Query) -> Result<Scope> {
        let mut scope = Scope::default();
        let mut company = query.company.clone();
        if let Some(ids) = &query.ids {
            let tasks: Vec<TaskId> =
                ids.iter().map(|id| self.find_task(id, query)).collect::<Result<_>>()?;
            scope
                .and("tasks.id IN (SELECT value FROM json_each(?))", [format!("{tasks:?}").into()]);
        }
        if let Some(key) = &query.job {
            let (first, total, owner) =
                self.find_job(key, query)?.ok_or_else(|| self.unknown("job_id", key))?;
            let last = query.last.unwrap_or(TaskId::MAX).min(first + total - 1);
            scope.and("tasks.id BETWEEN ? AND ?", [first.into(), last.into()]);
            company = Some(owner);
        } else if let Some(last) = query.last {
            scope.and("tasks.id <= ?", [last.into()]);
        }
        let company = company.unwrap_or(DEFAULT_COMPANY.into());
        if let Some(name) = &query.group {
            scope.and("grp = ?", [self.group_id(&company, name)?.unwrap_or(0).into()]);
        } else if query.ids.is_none() && query.job.is_none() {
            scope.and("(SELECT company FROM jobs WHERE jobs.id = job) = ?", [company.into()]);
        }
        if let Some(label) = &query.label {
            scope.and("label = ?", [label.clone().into()]);
        }
        if let Some(agent) = &query.agent {
            scope.and("agent = ?", [agent.clone().into()]);
        }
        if let Some(since) = query.since {
            scope.and("(tasks.finished_at IS NULL OR tasks.finished_at >= ?)", [since.into()]);
        }
        Ok(scope)
    }

    fn find_job(&self, key: &str, query: &Query) -> Result<Option<(TaskId, i64, String)>> {
        let sql = "SELECT first_task, total, company FROM jobs WHERE key = ? AND company = coalesce(?, company)";
        self.first(sql, (key, &query.company))
    }

    /// A task's ID is its job's key and its number in the job.
    fn find_task(&self, id: &str, query: &Query) -> Result<TaskId> {
        let (key, number) = id.trim().rsplit_once('-').unwrap_or_default();
        match (self.find_job(key, query)?, number.parse::<i64>()) {
            (Some((first, total, _)), Ok(number)) if (1..=total).contains(&number) => {
                Ok(first + number - 1)
            }
            _ => Err(self.unknown("ids", id).into()),
        }
    }

    fn unknown(&self, argument: &'static str, id: &str) -> Error {
        let days = self.me.setup.config.limits.retention_days;
        let problem = format!(
            "names `{}`, which is not known. Use an ID that a submission returned, with the same \
             `company`; finished tasks are kept {days} days",
            excerpt(id, 60)
        );
        Error::argument(argument, problem)
    }

    /// The last unfinished task of `query`, and a signal for its end. Tasks mostly end in order,
    /// so watching the last wakes a waiter least often.
    pub fn watch(&self, query: &Query) -> Result<Option<(TaskId, oneshot::Receiver<()>)>> {
        let scope = self.scope(&Query { since: None, ..query.clone() })?;
        let sql = format!(
            "SELECT id FROM tasks WHERE {} AND finished_at IS NULL ORDER BY id DESC LIMIT 1",
            scope.condition
        );
        Ok(self.value(&sql, params_from_iter(scope.params))?.map(|task| {
            let (watcher, ended) = oneshot::channel();
            self.effects.borrow_mut().watchers.push((task, watcher));
            (task, ended)
        }))
    }

    pub(super) fn ended_among(&self, tasks: &[TaskId]) -> Result<Vec<TaskId>> {
        let sql = "SELECT value FROM json_each(?)
                   WHERE NOT EXISTS (SELECT 1 FROM tasks WHERE tasks.id = value AND finished_at IS NULL)";
        self.column(sql, [format!("{tasks:?}")])
    }

    /// How many tasks of a job are unfinished.
    pub fn pending(&self, job: &str) -> Result<u32> {
        Ok(self.value("SELECT pending FROM jobs WHERE key = ?", [job])?.unwrap_or(0))
    }

    pub fn reused(&self, query: &Query) -> Result<u32> {
        let scope = self.scope(query)?;
        let sql = format!(
            "SELECT count(*) FROM tasks WHERE {} AND state = 'done' AND sent_at IS NULL",
            scope.condition
        );
        Ok(self.value(&sql, params_from_iter(scope.params))?.unwrap_or(0))
    }

    pub fn tally(&self, query: &Query) -> Result<Tally> {
        let scope = self.scope(query)?;
        let (mut tally, mut bill, mut last_job, mut chooses) =
            (Tally::default(), Bill::default(), 0, false);
        let mut habits = HashSet::new();
        let sql = format!("SELECT job, state, bill, answer FROM tasks WHERE {}", scope.condition);
        self.each(&sql, params_from_iter(scope.params), |row| {
            let (job, status) = (row.get(0)?, status_of(&row.get::<_, String>(1)?));
            if std::mem::replace(&mut last_job, job) != job {
                let (hash,): (String,) = self.one("SELECT spec FROM jobs WHERE id = ?", [job])?;
                let spec = self.spec(&hash)?;
                chooses = spec.choices.is_some();
                if tally.warnings.len() < MOST_WARNINGS && habits.insert(spec.habit.clone()) {
                    tally.warnings.extend(self.habit(&spec.habit)?.warning(&spec));
                }
            }
            bill += row.get(2)?;
            tally.pending += u64::from(matches!(status, "queued" | "running"));
            *tally.counts.entry(status.into()).or_default() += 1;
            if chooses && let Some(choice) = row.get::<_, Option<String>>(3)? {
                let key = if STATUSES.contains(&choice.as_str()) {
                    format!("choice:{choice}")
                } else {
                    choice
                };
                *tally.counts.entry(key).or_default() += 1;
            }
            Ok(true)
        })?;
        tally.drop_rare_choices();
        Ok(Tally { savings: (bill.requests > 0.0).then(|| bill.into()), ..tally })
    }

    /// Gives `visit` the tasks of `query` from `start` on, in order, until it returns false.
    pub fn views(
        &self,
        query: &Query,
        start: TaskId,
        mut visit: impl FnMut(TaskId, TaskView) -> bool,
    ) -> Result<()> {
        let mut scope = self.scope(query)?;
        match scope.params.first_mut() {
            // A second lower bound would leave SQLite to choose which one to seek by.
            Some(Sql::Integer(first)) if query.job.is_some() => *first = start.max(*first),
            _ => scope.and("tasks.id >= ?", [start.into()]),
        }
        let sql = format!(
            "SELECT tasks.id, key || '-' || (tasks.id - first_task + 1), state, label, answer, error_code, note,
                batch_size, attempts, due_at, grp, spec
             FROM tasks CROSS JOIN jobs ON jobs.id = job WHERE {} ORDER BY tasks.id",
            scope.condition
        );
        self.each(&sql, params_from_iter(scope.params), |row| {
            let (
                task,
                id,
                state,
                label,
                answer,
                code,
                note,
                batch_size,
                attempts,
                due_at,
                group,
                spec,
            ): (
                _,
                _,
                String,
                _,
                _,
                Option<String>,
                Option<String>,
                Option<u32>,
                u32,
                _,
                _,
                String,
            ) = row.try_into()?;
            let status = status_of(&state);
            let view = TaskView {
                waiting_reason: match status {
                    "queued" => {
                        Some(self.waiting_reason(&state, &spec, group, due_at, note.as_deref())?)
                    }
                    _ => None,
                },
                error: code.zip(note).map(|(code, message)| TaskError { code, message }),
                batch_size: batch_size.filter(|_| status != "queued"),
                attempts: Some(attempts).filter(|attempts| *attempts > 0),
                id,
                status,
                label,
                answer,
                ..TaskView::default()
            };
            Ok(visit(task, view))
        })
    }

    fn waiting_reason(
        &self,
        state: &str,
        spec: &str,
        group: Option<i64>,
        due_at: Millis,
        note: Option<&str>,
    ) -> Result<String> {
        let spec = self.spec(spec)?;
        Ok(match state {
            "held" => {
                let closes_at = self.value("SELECT closes_at FROM groups WHERE id = ?", [group])?;
                let left = spell(closes_at.unwrap_or(self.now) - self.now);
                format!("the group's window closes in {left}; flush_group sends it now")
            }
            "delayed" => format!("retrying in {}: {}", spell(due_at - self.now), note.unwrap_or_default()),
            "parked" => "paused since its submitter left; get_results with `resume`, or flush_group, sends it".into(),
            _ if self.me.setup.endpoints.on_route(&spec.route, "").is_none() => format!(
                "only a batcher with the URL, model, key and roots that provider `{}` had at submission \
                 may send it; start one, or cancel and submit again",
                spec.provider
            ),
            _ => self.me.waits.borrow().get(&spec.pool).cloned().unwrap_or("next in line".into()),
        })
    }
}
