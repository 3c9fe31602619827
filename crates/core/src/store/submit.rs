//! Puts a job in the queue: all of it, or none.

use std::sync::Arc;

use llm_batcher_base::time::Millis;
use rusqlite::params;

use super::lease::{QUEUED, Queued};
use super::settle::Ending;
use super::tx::{Json, Result, Tx};
use super::{Ownership, PromptSource, Query, Spec, TaskId};
use crate::policy::credits::Credits;
use crate::policy::packing::{Layout, Size, pack};
use crate::task::Error;

/// A submission that has been checked.
#[derive(Debug)]
pub struct NewJob {
    pub key: String,
    pub company: String,
    pub group: Option<String>,
    pub window: Millis,
    pub spec: Arc<Spec>,
    pub form: PromptSource,
    pub keeping: Ownership,
    pub priority: u8,
    pub max_tokens: Option<u32>,
    pub expires_in: Option<Millis>,
    pub agent: Option<String>,
    pub supersede: bool,
    /// The caller's key, and a fingerprint of what it asked for.
    pub idempotency: Option<(String, String)>,
    /// Take the answers of earlier tasks with the same memos.
    pub reuse: bool,
    pub tasks: Vec<Draft>,
}

#[derive(Debug, Default)]
pub struct Draft {
    pub input: String,
    pub label: Option<String>,
    pub memo: Option<String>,
    pub size: Size,
    /// Its text holds one of the envelope's tags.
    pub alone: bool,
}

/// An answer, and the size of its batch.
type EarlierAnswer = (String, Option<u32>);

/// Where a job's tasks stand in line.
struct Entrance {
    group: Option<i64>,
    lane: i64,
    /// How many of them need not wait for the window.
    ready: usize,
    place: Option<TaskId>,
}

impl Tx<'_> {
    /// Queues `job`, and returns its key; or the key of the job that it repeats.
    pub fn submit(&self, job: &NewJob) -> Result<String> {
        if let Some(key) = self.repeated(job)? {
            self.resume(&Query::job(&key))?;
            return Ok(key);
        }
        let answers = self.earlier_answers(job)?;
        let pending = answers.iter().filter(|answer| answer.is_none()).count();
        self.make_room(pending)?;
        self.save_spec(&job.spec)?;
        let desk = self.desk(job)?;

        let first = self.value::<TaskId>("SELECT max(id) FROM tasks", [])?.unwrap_or(0) + 1;
        let (idempotency_key, fingerprint) = job.idempotency.clone().unzip();
        let id = self.insert(
            "INSERT INTO jobs (key, company, group_name, spec, priority, form, keeping, submitter,
                first_task, total, pending, idempotency_key, fingerprint, submitted_at, finished_at)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                job.key,
                job.company,
                job.group,
                job.spec.hash,
                job.priority,
                Json(&job.form),
                Json(job.keeping),
                self.me.id,
                first,
                job.tasks.len() as i64,
                pending as i64,
                idempotency_key,
                fingerprint,
                self.now,
                (pending == 0).then_some(self.now),
            ],
        )?;
        let entrance = match &job.group {
            Some(name) => self.enter_group(job, name, desk, pending)?,
            None => Entrance { group: None, lane: -id, ready: pending, place: None },
        };

        let mut waiting = 0;
        for ((task, draft), answer) in (first..).zip(&job.tasks).zip(answers) {
            let (answer, batch_size) = answer.unzip();
            let expires_at = job
                .expires_in
                .filter(|_| answer.is_none())
                .map(|span| self.now.saturating_add(span));
            let state = match answer {
                Some(_) => "done",
                None if waiting < entrance.ready => "ready",
                None => "held",
            };
            self.run(
                "INSERT INTO tasks (id, job, lane, desk, grp, label, agent, memo, state, priority, place,
                    tokens, characters, allowance, bounded, batch_limit, due_at, expires_at, finished_at,
                    batch_size, answer)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    task, id, entrance.lane, desk, entrance.group, draft.label, job.agent, draft.memo,
                    state, job.priority, entrance.place.unwrap_or(task), draft.size.tokens,
                    draft.size.characters, job.max_tokens, job.max_tokens.is_some(),
                    draft.alone.then_some(1), self.now, expires_at, answer.is_some().then_some(self.now), batch_size.flatten(), answer,
                ],
            )?;
            if answer.is_none() {
                self.run("INSERT INTO inputs VALUES (?, ?)", (task, &draft.input))?;
                waiting += 1;
            }
        }
        if entrance.ready > 0 {
            self.mark_busy(desk)?;
        }
        if let Some(group) = entrance.group.filter(|_| job.form == PromptSource::Prompts) {
            self.release_full_by_size(job, group, entrance.lane)?;
        }
        Ok(job.key.clone())
    }

    fn repeated(&self, job: &NewJob) -> Result<Option<String>> {
        let Some((key, fingerprint)) = &job.idempotency else { return Ok(None) };
        let sql = "SELECT key, fingerprint FROM jobs WHERE company = ? AND idempotency_key = ?";
        match self.first::<(String, String)>(sql, (&job.company, key))? {
            Some((_, earlier)) if earlier != *fingerprint => Err(Error::argument(
                "idempotency_key",
                "was already used with other arguments; repeat that call exactly, or use a new key",
            )
            .into()),
            found => Ok(found.map(|(key, _)| key)),
        }
    }

    /// For each task of `job`, an answer that it may reuse.
    pub fn earlier_answers(&self, job: &NewJob) -> Result<Vec<Option<EarlierAnswer>>> {
        let sql = "SELECT answer, batch_size FROM tasks WHERE memo = ? AND state = 'done' ORDER BY id DESC LIMIT 1";
        let answer = |task: &Draft| {
            task.memo
                .as_ref()
                .filter(|_| job.reuse)
                .map_or(Ok(None), |memo| self.first(sql, [memo]))
        };
        job.tasks.iter().map(answer).collect()
    }

    fn make_room(&self, tasks: usize) -> Result<()> {
        let limit = self.me.setup.config.limits.max_waiting_tasks.get() as i64;
        let sql = "UPDATE meta SET unfinished = unfinished + ?1 WHERE unfinished + ?1 <= ?2";
        if self.run(sql, (tasks as i64, limit))? == 0 {
            return Err(Error::Store(format!(
                "the queue is full: it holds at most {limit} waiting tasks. Submit again when it has \
                 drained, cancel some, or raise `limits.maxWaitingTasks`"
            ))
            .into());
        }
        Ok(())
    }

    fn desk(&self, job: &NewJob) -> Result<i64> {
        let (pool, company) = (&job.spec.pool, &job.company);
        let share = match self
            .value("SELECT id FROM shares WHERE pool = ? AND company = ?", (pool, company))?
        {
            Some(share) => share,
            None => {
                self.run("INSERT OR IGNORE INTO pools (key) VALUES (?)", [pool])?;
                self.insert("INSERT INTO shares (pool, company) VALUES (?, ?)", (pool, company))?
            }
        };
        let owner = if job.keeping == Ownership::Shared { 0 } else { self.me.id };
        let key = (share, &job.spec.route, owner);
        match self.value("SELECT id FROM desks WHERE share = ? AND route = ? AND owner = ?", key)? {
            Some(desk) => {
                self.run(
                    "UPDATE desks SET keeper = ?1 WHERE id = ?2 AND keeper != ?1",
                    (self.me.id, desk),
                )?;
                Ok(desk)
            }
            None => self.insert(
                "INSERT INTO desks (share, route, owner, keeper) VALUES (?, ?, ?, ?)",
                (key.0, key.1, key.2, self.me.id),
            ),
        }
    }

    fn enter_group(
        &self,
        job: &NewJob,
        name: &str,
        desk: i64,
        arriving: usize,
    ) -> Result<Entrance> {
        let group = match self.group_id(&job.company, name)? {
            Some(group) => group,
            None => self
                .insert("INSERT INTO groups (company, name) VALUES (?, ?)", (&job.company, name))?,
        };
        let key = (&job.spec.hash, group, desk);
        let lane = match self
            .value("SELECT id FROM lanes WHERE spec = ? AND grp = ? AND desk = ?", key)?
        {
            Some(lane) => lane,
            None => self.insert("INSERT INTO lanes (spec, grp, desk) VALUES (?, ?, ?)", key)?,
        };
        // The window belongs to the tasks in it: the first starts it, and later ones leave it be.
        self.run(
            "UPDATE groups SET closes_at = ?2
             WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM tasks WHERE grp = ?1 AND state = 'held')",
            (group, self.now + job.window),
        )?;
        let (place, was_released) = self.supersede(job, group)?;

        let sql = "SELECT count(*) FROM tasks WHERE grp = ? AND lane = ? AND state = 'held'";
        let held = self.value::<u32>(sql, (group, lane))?.unwrap_or(0) as usize;
        let in_full_batches = held + arriving - (held + arriving) % job.spec.max_tasks as usize;
        if in_full_batches > 0 {
            self.make_ready("grp = ? AND lane = ? AND state = 'held'", (group, lane))?;
        }
        // A task does not sit in a window while less urgent ones of its lane are leaving.
        let sql =
            "SELECT true FROM tasks WHERE lane = ? AND priority < ? AND state = 'ready' LIMIT 1";
        let jumps = was_released || self.value::<bool>(sql, (lane, job.priority))?.is_some();
        let ready = if jumps { arriving } else { in_full_batches.saturating_sub(held) };
        Ok(Entrance { group: Some(group), lane, ready, place })
    }

    /// Cancels the agent's waiting tasks. Returns the best place among them, and whether one had
    /// already left its window.
    fn supersede(&self, job: &NewJob, group: i64) -> Result<(Option<TaskId>, bool)> {
        if !job.supersede {
            return Ok((None, false));
        }
        let older: Vec<(TaskId, TaskId, bool)> = self.all(
            "SELECT id, place, state = 'ready' FROM tasks INDEXED BY by_agent
             WHERE grp = ? AND agent = ? AND finished_at IS NULL AND request IS NULL",
            (group, &job.agent),
        )?;
        older.iter().try_for_each(|(task, ..)| self.end(*task, Ending::Cancelled))?;
        Ok((older.iter().map(|(_, place, _)| *place).min(), older.iter().any(|(.., ready)| *ready)))
    }

    /// A batch is also full when the next task would not fit the model.
    fn release_full_by_size(&self, job: &NewJob, group: i64, lane: i64) -> Result<()> {
        let Some(endpoint) = self.me.setup.endpoints.on_route(&job.spec.route, &job.spec.provider)
        else {
            return Ok(());
        };
        let room = job.spec.room(endpoint, &Credits::default(), self.now);
        if room.layout != Layout::Envelope {
            return Ok(());
        }
        let sql = format!(
            "{QUEUED} grp = ? AND lane = ? AND state = 'held' AND batch_limit IS NULL ORDER BY id"
        );
        let held: Vec<Queued> = self.all(&sql, (group, lane))?;
        let candidates: Vec<_> =
            held.iter().map(|task| task.candidate(job.spec.allowance())).collect();
        let mut start = 0;
        while start < held.len() {
            let packed = pack(&candidates[start..], &room);
            let end = start
                + packed.as_ref().map_or(0, |packed| packed.members[packed.members.len() - 1])
                + 1;
            if end == held.len() && packed.is_ok() {
                break;
            }
            held[start..end]
                .iter()
                .try_for_each(|task| self.make_ready("id = ?", [task.id]).map(drop))?;
            start = end;
        }
        Ok(())
    }
}
