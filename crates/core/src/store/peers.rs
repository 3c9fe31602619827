//! The processes that share the store. None leads; each cleans up after any other that has gone.
//!
//! A process shows that it is there in two ways. It holds a file lock, which the system frees the
//! moment it dies. And it renews a lease, which runs out if it is stopped or stuck.

use std::fs::File;
use std::path::{Path, PathBuf};

use llm_batcher_base::database::{StoreError, private_file};
use llm_batcher_base::time::{MINUTE, Millis, SECOND};

use super::settle::{Ending, owner_lost};
use super::tx::{Json, Result, Tx};
use super::{Ownership, TaskId};

pub(super) const RENEWAL: Millis = 2 * SECOND;
const LEASE: Millis = 10 * SECOND;
/// How long tasks are still sent after their submitter has gone.
const GRACE: Millis = 10 * MINUTE;

fn lock_file(data_dir: &Path, process: i64) -> PathBuf {
    data_dir.join("processes").join(format!("{process:x}"))
}

/// Takes the lock that says `process` is alive, for as long as the file stays open.
pub(super) fn announce(data_dir: &Path, process: i64) -> Result<File, StoreError> {
    let path = lock_file(data_dir, process);
    let locked = private_file(&path).and_then(|file| file.lock().map(|()| file));
    locked.map_err(|error| StoreError::unwritable(&data_dir.join("processes"), error))
}

impl Tx<'_> {
    /// Renews this process's lease, and deals with peers that have gone and jobs that are old.
    pub(super) fn upkeep(&self) -> Result<()> {
        let before: Option<(Millis, String)> =
            self.first("SELECT seen_at, state FROM processes WHERE id = ?", [self.me.id])?;
        self.run("INSERT OR REPLACE INTO processes VALUES (?, ?, 'live')", (self.me.id, self.now))?;
        if before.as_ref().is_some_and(|(_, state)| state != "live") {
            self.unpark_own_jobs()?;
        }
        // After the machine has slept, every lease has run out, and peers deserve a moment to wake.
        let just_woke = before.is_some_and(|(seen_at, _)| self.now - seen_at > LEASE);

        let sql = "SELECT id, seen_at, state FROM processes WHERE id != ?";
        for (peer, seen_at, state) in self.all::<(i64, Millis, String)>(sql, [self.me.id])? {
            let lock = File::open(lock_file(&self.me.setup.data_dir, peer));
            let silent = self.now - seen_at > LEASE && !just_woke;
            let dead = state == "dead" || lock.map_or(silent, |file| file.try_lock().is_ok());
            match state.as_str() {
                "live" | "silent" if dead => self.bury(peer)?,
                "live" if silent => self.take_over(peer, "silent")?,
                _ => {}
            }
            if (dead || silent) && self.now - seen_at >= GRACE {
                self.park_jobs_of(peer)?;
                self.run("DELETE FROM processes WHERE id = ? AND state = 'dead'", [peer])?;
            }
        }
        self.purge()
    }

    /// Does for this process what a peer would do after its death.
    pub(super) fn leave(&self) -> Result<()> {
        self.run("UPDATE processes SET seen_at = ? WHERE id = ?", (self.now, self.me.id))?;
        self.bury(self.me.id)
    }

    fn take_over(&self, process: i64, state: &str) -> Result<()> {
        self.run("UPDATE processes SET state = ? WHERE id = ?", (state, process))?;
        let requests: Vec<(i64, String)> =
            self.all("SELECT id, company FROM requests WHERE process = ?", [process])?;
        requests.iter().try_for_each(|(request, company)| self.abandon(*request, company))
    }

    fn bury(&self, process: i64) -> Result<()> {
        self.take_over(process, "dead")?;
        self.end_actions_of(process)?;
        for (_, first, last, Json(keeping), _) in self.unfinished_jobs_of(process)? {
            for task in (first..=last).take_while(|_| keeping != Ownership::Shared) {
                self.end(
                    task,
                    if keeping == Ownership::Private {
                        Ending::Cancelled
                    } else {
                        Ending::Failed(owner_lost())
                    },
                )?;
            }
        }
        self.run(
            "DELETE FROM lanes WHERE desk IN (SELECT id FROM desks WHERE owner = ?)",
            [process],
        )?;
        self.run("DELETE FROM desks WHERE owner = ?", [process])?;
        let file = lock_file(&self.me.setup.data_dir, process);
        self.after_commit(move || drop(std::fs::remove_file(file)));
        Ok(())
    }

    fn park_jobs_of(&self, process: i64) -> Result<()> {
        for (job, first, last, ..) in
            self.unfinished_jobs_of(process)?.into_iter().filter(|job| !job.4)
        {
            self.run("UPDATE jobs SET parked = true WHERE id = ?", [job])?;
            self.run(
                "UPDATE tasks SET state = 'parked' WHERE id BETWEEN ? AND ? AND finished_at IS NULL AND request IS NULL",
                (first, last),
            )?;
        }
        Ok(())
    }

    fn unpark_own_jobs(&self) -> Result<()> {
        for (job, first, last, ..) in
            self.unfinished_jobs_of(self.me.id)?.into_iter().filter(|job| job.4)
        {
            self.run("UPDATE jobs SET parked = false WHERE id = ?", [job])?;
            self.make_ready("id BETWEEN ? AND ? AND state = 'parked'", (first, last))?;
        }
        Ok(())
    }

    fn unfinished_jobs_of(&self, process: i64) -> Result<Vec<UnfinishedJob>> {
        self.all(
            "SELECT id, first_task, first_task + total - 1, keeping, parked FROM jobs
             WHERE finished_at IS NULL AND submitter = ?",
            [process],
        )
    }
}

/// Its ID, its first and last task, its keeping, and whether it is parked.
type UnfinishedJob = (i64, TaskId, TaskId, Json<Ownership>, bool);
