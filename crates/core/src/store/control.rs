//! What callers can do to tasks that are already queued, and to their company's state.

use std::collections::BTreeSet;

use rusqlite::params_from_iter;

use super::settle::Ending;
use super::tx::{Json, Result, Tx};
use super::{Ownership, Query, TaskId};

impl Tx<'_> {
    /// Closes the group's window. Returns how many tasks that released.
    pub fn flush(&self, company: &str, name: &str) -> Result<usize> {
        let Some(group) = self.group_id(company, name)? else { return Ok(0) };
        let query =
            Query { company: Some(company.into()), group: Some(name.into()), ..Query::default() };
        Ok(self.close_window(group)? + self.resume(&query)?)
    }

    /// Makes this process the submitter of unfinished tasks, and wakes those that are parked.
    pub fn resume(&self, query: &Query) -> Result<usize> {
        let scope = self.scope(query)?;
        let sql =
            format!("SELECT job FROM tasks WHERE {} AND finished_at IS NULL", scope.condition);
        let jobs: BTreeSet<i64> =
            self.column(&sql, params_from_iter(&scope.params))?.into_iter().collect();
        for job in jobs {
            self.run(
                "UPDATE jobs SET submitter = ?1, parked = false WHERE id = ?2 AND keeping = ?3 AND submitter != ?1",
                (self.me.id, job, Json(Ownership::Shared)),
            )?;
        }
        let condition = format!("{} AND finished_at IS NULL AND state = 'parked'", scope.condition);
        self.make_ready(&condition, params_from_iter(&scope.params))
    }

    pub fn cancel(&self, query: &Query) -> Result<usize> {
        let scope = self.scope(query)?;
        let sql = format!("SELECT id FROM tasks WHERE {} AND finished_at IS NULL", scope.condition);
        let tasks: Vec<TaskId> = self.column(&sql, params_from_iter(&scope.params))?;
        tasks.iter().try_for_each(|&task| self.end(task, Ending::Cancelled))?;
        Ok(tasks.len())
    }

    pub(super) fn group_id(&self, company: &str, name: &str) -> Result<Option<i64>> {
        self.value("SELECT id FROM groups WHERE company = ? AND name = ?", (company, name))
    }

    /// Sets `key` to some JSON, or deletes it.
    pub fn set_state(&self, company: &str, key: &str, json: Option<&str>) -> Result<()> {
        match json {
            Some(json) => {
                self.run("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", (company, key, json))
            }
            None => self.run("DELETE FROM state WHERE company = ? AND key = ?", (company, key)),
        }
        .map(drop)
    }

    pub fn state(&self, company: &str, key: &str) -> Result<Option<String>> {
        self.value("SELECT value FROM state WHERE company = ? AND key = ?", (company, key))
    }

    pub fn state_keys(&self, company: &str) -> Result<Vec<String>> {
        self.column("SELECT key FROM state WHERE company = ? ORDER BY key", [company])
    }
}
