//! Selects tasks by any mix of conditions.

use std::ops::RangeInclusive;

use llm_batcher_base::time::Millis;
use llm_batcher_store::Value;

use super::decode;
use crate::queue::job::Job;
use crate::queue::task::Task;
use crate::queue::{GroupId, JobId, TaskId};
use crate::storage::{Result, Sql, Statement};

/// The tasks that meet every condition given.
#[derive(Debug, Clone, PartialEq)]
pub struct Filter {
    pub range: RangeInclusive<TaskId>,
    /// No more than one statement takes.
    pub ids: Option<Vec<TaskId>>,
    pub company: Option<String>,
    pub group: Option<GroupId>,
    pub label: Option<String>,
    pub agent: Option<String>,
    /// Leaves out tasks that had finished before this.
    pub since: Option<Millis>,
    pub only_unfinished: bool,
}

impl Filter {
    pub fn range(range: RangeInclusive<TaskId>) -> Self {
        let (ids, company, group, label, agent, since) = Default::default();
        Self { range, ids, company, group, label, agent, since, only_unfinished: false }
    }

    pub fn of(job: &Job) -> Self {
        Self::range(job.first_task..=job.last_task())
    }

    pub fn unfinished(self) -> Self {
        Self { only_unfinished: true, since: None, ..self }
    }

    pub fn starting_at(&self, first: TaskId) -> Self {
        self.within(first..=TaskId::MAX)
    }

    pub fn within(&self, range: RangeInclusive<TaskId>) -> Self {
        let (first, last) =
            (self.range.start().max(range.start()), self.range.end().min(range.end()));
        Self { range: *first..=*last, ..self.clone() }
    }

    /// The condition on `tasks`. Its values are added to `params`.
    pub(super) fn condition<'a>(&'a self, params: &mut Vec<Value<'a>>) -> String {
        let (first, last) = self.range.clone().into_inner();
        let conditions = [
            ("id >= ?", (first > 0).then_some(first).into()),
            ("id <= ?", (last < TaskId::MAX).then_some(last).into()),
            ("(SELECT company FROM jobs WHERE jobs.id = job) = ?", self.company.as_ref().into()),
            ("group_id = ?", self.group.into()),
            ("label = ?", self.label.as_ref().into()),
            ("agent = ?", self.agent.as_ref().into()),
            ("coalesce(finished_at, ?) >= ?", Value::from(self.since)),
        ];
        let mut parts = vec![String::from("true")];
        for (condition, value) in conditions.into_iter().filter(|(_, it)| !it.is_null()) {
            params.push(value);
            parts.push(condition.replace('?', &format!("?{}", params.len())));
        }
        parts.extend(self.only_unfinished.then(|| "finished_at IS NULL".into()));
        parts.extend(self.ids.as_ref().map(|_| "id IN ($rows)".into()));
        parts.join(" AND ")
    }

    pub(super) fn rows(&self) -> Vec<Value<'static>> {
        match self.ids.as_deref() {
            None => Vec::new(),
            // A list of values cannot be empty, and no task has this ID.
            Some([]) => vec![Value::Int(0)],
            Some(ids) => ids.iter().copied().map(Value::Int).collect(),
        }
    }

    /// Gives `run` the statement of `start`, this condition and `end`.
    fn with<T>(&self, [start, end]: [&str; 2], run: impl FnOnce(Statement<'_>) -> T) -> T {
        let (mut params, rows) = (Vec::new(), self.rows());
        let text = format!("{start} {} {end}", self.condition(&mut params));
        run(Statement { sql: &text, params: &params, rows: &rows, width: 1 })
    }

    fn column(&self, sql: Sql<'_>, around: [&str; 2]) -> Result<Vec<i64>> {
        self.with(around, |statement| sql.rows(statement, |row| row.take()))
    }

    /// Gives `visit` each task and its label, in order, until it returns false.
    pub fn each(
        &self,
        sql: Sql<'_>,
        mut visit: impl FnMut(Task, Option<String>) -> Result<bool>,
    ) -> Result<()> {
        self.with([select!(""), "ORDER BY id"], |all| {
            sql.scan(all, |row| visit(decode(row), row.take()))
        })
    }

    pub fn first(&self, sql: Sql<'_>, most: usize) -> Result<Vec<Task>> {
        let mut tasks = Vec::new();
        self.each(sql, |task, _| {
            tasks.push(task);
            Ok(tasks.len() < most)
        })?;
        Ok(tasks)
    }

    pub fn last_id(&self, sql: Sql<'_>) -> Result<Option<TaskId>> {
        Ok(self.column(sql, ["SELECT id FROM tasks WHERE", "ORDER BY id DESC LIMIT 1"])?.pop())
    }

    /// The last that is ready, or is withheld without an answer.
    pub fn last_unsent(&self, sql: Sql<'_>) -> Result<Option<TaskId>> {
        let last = "AND (state = 'ready' OR state = 'withheld' AND audit IS NULL) ORDER BY id DESC LIMIT 1";
        let around = ["SELECT id FROM tasks WHERE", last];
        Ok(self.column(sql, around)?.pop())
    }

    pub fn jobs(&self, sql: Sql<'_>) -> Result<Vec<JobId>> {
        self.column(sql, ["SELECT DISTINCT job FROM tasks WHERE", ""])
    }

    /// How many are done without having been sent.
    pub fn count_reused(&self, sql: Sql<'_>) -> Result<i64> {
        let around = ["SELECT count(*) FROM tasks WHERE", "AND state = 'done' AND sent_at IS NULL"];
        Ok(self.column(sql, around)?.pop().unwrap_or(0))
    }
}
