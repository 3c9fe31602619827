//! What happens because time has passed: windows close, delays end, tasks expire, old jobs go.

use std::collections::BTreeSet;

use llm_batcher_base::time::{DAY, Millis};
use rusqlite::Params;

use super::TaskId;
use super::dispatch::Plan;
use super::settle::Ending;
use super::tx::{Result, Tx};

/// Tasks deleted in one go, so that a purge does not hold up the queue.
const PURGE_STEP: i64 = 20_000;

const NEXT_DEADLINE: &str = "SELECT min(at) FROM (
    SELECT min(closes_at) AS at FROM groups WHERE closes_at IS NOT NULL
    UNION ALL SELECT min(due_at) FROM tasks WHERE state = 'delayed'
    UNION ALL SELECT min(expires_at) FROM tasks WHERE expires_at IS NOT NULL AND request IS NULL)";

impl Tx<'_> {
    /// Does what has come due, then leases whatever can be sent.
    pub(super) fn advance(&self, dispatching: bool) -> Result<Plan> {
        let next_deadline = || self.value(NEXT_DEADLINE, []).map(|at| at.unwrap_or(Millis::MAX));
        let mut alarm = next_deadline()?;
        if alarm <= self.now {
            self.meet_deadlines()?;
            alarm = next_deadline()?;
        }
        let mut plan = Plan { leases: Vec::new(), alarm };
        if dispatching {
            self.dispatch(&mut plan)?;
        }
        Ok(plan)
    }

    fn meet_deadlines(&self) -> Result<()> {
        let sql = "SELECT id FROM tasks WHERE expires_at <= ? AND request IS NULL";
        for task in self.column(sql, [self.now])? {
            self.end(task, Ending::Expired)?;
        }
        for group in self.column("SELECT id FROM groups WHERE closes_at <= ?", [self.now])? {
            self.close_window(group)?;
        }
        self.make_ready("state = 'delayed' AND due_at <= ?", [self.now]).map(drop)
    }

    pub(super) fn close_window(&self, group: i64) -> Result<usize> {
        self.run(
            "UPDATE groups SET closes_at = NULL WHERE id = ? AND closes_at IS NOT NULL",
            [group],
        )?;
        self.make_ready("grp = ? AND state = 'held'", [group])
    }

    /// Puts the tasks that meet `condition` in line, and counts them. One that was in flight when
    /// its job was parked is parked now.
    pub(super) fn make_ready(&self, condition: &str, params: impl Params) -> Result<usize> {
        let tasks: Vec<(TaskId, i64)> =
            self.all(&format!("SELECT id, desk FROM tasks WHERE {condition}"), params)?;
        for (task, _) in &tasks {
            self.run(
                "UPDATE tasks SET due_at = ?,
                    state = iif((SELECT parked FROM jobs WHERE jobs.id = job), 'parked', 'ready') WHERE id = ?",
                (self.now, task),
            )?;
        }
        let desks: BTreeSet<i64> = tasks.iter().map(|(_, desk)| *desk).collect();
        desks.into_iter().try_for_each(|desk| self.mark_busy(desk))?;
        Ok(tasks.len())
    }

    pub(super) fn mark_busy(&self, desk: i64) -> Result<()> {
        let sql = "UPDATE shares SET busy = true WHERE id = (SELECT share FROM desks WHERE id = ?) AND NOT busy";
        self.run(sql, [desk]).map(drop)
    }

    /// Deletes some of the jobs that ended longer ago than they are kept, and what only they used.
    pub(super) fn purge(&self) -> Result<()> {
        let kept = Millis::from(self.me.setup.config.limits.retention_days.get()) * DAY;
        let oldest = || {
            self.first::<(i64, TaskId, i64)>(
                "SELECT id, first_task, total FROM jobs WHERE finished_at < ? LIMIT 1",
                [self.now - kept],
            )
        };
        let mut purged = 0;
        while let Some((job, first, total)) = oldest()?.filter(|_| purged < PURGE_STEP) {
            self.run("DELETE FROM tasks WHERE id BETWEEN ? AND ?", (first, first + total - 1))?;
            self.run("DELETE FROM jobs WHERE id = ?", [job])?;
            purged += total;
        }
        self.forget_old_habits()?;
        // Finding what is unused takes a scan, so it waits for a moment when little is left to purge.
        let sql = "SELECT true FROM jobs WHERE finished_at < ? LIMIT 1";
        if purged > 0 && self.value::<bool>(sql, [self.now - kept + DAY / 24])?.is_none() {
            self.run("DELETE FROM specs WHERE hash NOT IN (SELECT spec FROM jobs)", [])?;
            self.run("DELETE FROM lanes WHERE spec NOT IN (SELECT hash FROM specs)", [])?;
            self.run(
                "DELETE FROM groups WHERE NOT EXISTS (SELECT 1 FROM tasks WHERE grp = groups.id)",
                [],
            )?;
            self.run("DELETE FROM lanes WHERE grp NOT IN (SELECT id FROM groups)", [])?;
        }
        Ok(())
    }
}
