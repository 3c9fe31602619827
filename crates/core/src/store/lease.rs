//! Hands a batch to this process: reserves its credits, takes a slot, and marks its tasks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use llm_batcher_base::event;
use rusqlite::Row;
use serde::{Deserialize, Serialize};

use super::dispatch::Pool;
use super::habits::{Habit, Hearing};
use super::settle::Ending;
use super::tx::{Json, Result, Tx, new_id};
use super::{PromptSource, Spec, TaskId};
use crate::policy::credits::{Report, Ticket};
use crate::policy::fairness;
use crate::policy::packing::{Candidate, Layout, Packed, Size};
use crate::policy::savings::Usage;
use crate::provider::Endpoint;
use crate::task::TaskError;

/// Selects [`Queued`] tasks; a condition must follow.
pub(super) const QUEUED: &str = "SELECT id, job, priority, tokens, characters, allowance, bounded, batch_limit FROM tasks WHERE";

#[derive(Debug, Clone, Copy)]
pub(super) struct Queued {
    pub id: TaskId,
    job: i64,
    pub priority: u8,
    size: Size,
    allowance: Option<u32>,
    bounded: bool,
    batch_limit: Option<u32>,
}

impl Queued {
    pub fn candidate(&self, usual_allowance: u32) -> Candidate {
        let allowance = self.allowance.unwrap_or(usual_allowance);
        Candidate {
            size: self.size,
            allowance,
            bounded: self.bounded,
            batch_limit: self.batch_limit,
        }
    }
}

impl TryFrom<&Row<'_>> for Queued {
    type Error = rusqlite::Error;

    fn try_from(row: &Row<'_>) -> rusqlite::Result<Self> {
        let (id, job, priority, tokens, characters, allowance, bounded, batch_limit) =
            row.try_into()?;
        Ok(Self {
            id,
            job,
            priority,
            size: Size { tokens, characters },
            allowance,
            bounded,
            batch_limit,
        })
    }
}

/// What the tasks of a batch have in common.
#[derive(Debug, Clone)]
pub struct Batch {
    pub(super) share: i64,
    pub company: String,
    pub group: Option<String>,
    pub endpoint: Arc<Endpoint>,
    pub spec: Arc<Spec>,
}

/// A request that this process is to make.
#[derive(Debug, Clone)]
pub struct Lease {
    pub request: i64,
    pub batch: Batch,
    pub layout: Layout,
    pub output_cap: u32,
    pub ticket: Ticket,
    /// The pool is waiting to hear that the provider accepts requests.
    pub is_probe: bool,
    /// The provider is to enforce the answers' schema.
    pub enforced: bool,
    /// All its answers are to be audited.
    pub on_trial: bool,
    pub tasks: Vec<Leased>,
}

impl Lease {
    pub fn is_audit(&self) -> bool {
        self.tasks[0].hearing.is_some()
    }
}

#[derive(Debug, Clone)]
pub struct Leased {
    pub id: TaskId,
    pub job: Arc<str>,
    pub index: usize,
    pub form: Arc<PromptSource>,
    /// The prompt, once `form` has been applied.
    pub input: String,
    pub(super) hearing: Option<Hearing>,
}

/// What anyone needs to close the books on a request, should its sender not.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Reservation {
    pub ticket: Ticket,
    pub share: i64,
    /// The service that the company was charged.
    pub service: f64,
    pub tasks: Vec<TaskId>,
    pub event: event::Request,
    /// The price of its input.
    pub usd: Option<f64>,
    /// Its prompts are yet to be rendered, so nothing has been sent.
    #[serde(default)]
    pub rendering: bool,
}

impl Tx<'_> {
    pub(super) fn lease(
        &self,
        pool: Pool,
        batch: Batch,
        habit: &Habit,
        tasks: &[Queued],
        packed: &Packed,
    ) -> Result<Lease> {
        let mut jobs: HashMap<i64, (Arc<str>, TaskId, Arc<PromptSource>)> = HashMap::new();
        let mut leased = Vec::with_capacity(tasks.len());
        for task in tasks {
            if let Entry::Vacant(unread) = jobs.entry(task.job) {
                let (key, first, Json(form)) =
                    self.one("SELECT key, first_task, form FROM jobs WHERE id = ?", [task.job])?;
                unread.insert((key, first, Arc::new(form)));
            }
            let (job, first, form) = jobs[&task.job].clone();
            let sql = "SELECT text, hearing FROM inputs JOIN tasks ON id = task WHERE task = ?";
            let (input, hearing): (_, Option<Json<Hearing>>) = self.one(sql, [task.id])?;
            let hearing = hearing.map(|Json(hearing)| hearing);
            let form = if hearing.is_some() { Arc::new(PromptSource::Prompts) } else { form };
            leased.push(Leased {
                id: task.id,
                job,
                index: (task.id - first) as usize,
                form,
                input,
                hearing,
            });
        }
        let rendering = leased.iter().any(|task| *task.form != PromptSource::Prompts);
        self.reserve(pool, batch, habit, leased, packed, rendering)
    }

    fn reserve(
        &self,
        mut pool: Pool,
        batch: Batch,
        habit: &Habit,
        tasks: Vec<Leased>,
        packed: &Packed,
        rendering: bool,
    ) -> Result<Lease> {
        let (request, Batch { endpoint, spec, .. }) = (new_id(), &batch);
        let is_probe = !pool.credits.knows_limits(self.now);
        let ticket = pool.credits.reserve(endpoint.quota, packed.cost, self.now);

        let (mut service,) = self.one("SELECT service FROM shares WHERE id = ?", [batch.share])?;
        let worth = pool.credits.worth(endpoint.quota, packed.cost);
        fairness::charge(&mut service, &mut pool.clock, worth, spec.weight);
        self.run("UPDATE shares SET service = ? WHERE id = ?", (service, batch.share))?;
        self.save_pool(&pool)?;

        let batch_size = tasks.len() as u32;
        for task in &tasks {
            self.run(
                "UPDATE tasks SET state = 'running', request = ?, batch_size = ?, sent_at = coalesce(sent_at, ?) WHERE id = ?",
                (request, batch_size, self.now, task.id),
            )?;
        }
        let alone = tasks[0].hearing.is_some()
            || spec.room(endpoint, &pool.credits, self.now).layout == Layout::Alone;
        let reservation = Reservation {
            ticket,
            share: batch.share,
            service: worth / spec.weight,
            tasks: tasks.iter().map(|task| task.id).collect(),
            event: event::Request {
                group: batch.group.clone(),
                provider: endpoint.name.clone(),
                tasks: batch_size,
                capacity: if alone { 1 } else { spec.max_tasks },
                ..Default::default()
            },
            usd: endpoint
                .price
                .map(|price| Usage { input: packed.cost.input, ..Usage::default() }.usd(price)),
            rendering,
        };
        self.run(
            "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                request,
                &pool.key,
                self.me.id,
                &batch.company,
                packed.cost.input + packed.cost.output,
                (packed.layout == Layout::Envelope).then_some(&spec.habit),
                Json(reservation),
            ),
        )?;
        let enforced = endpoint.structured_output && self.enforces(spec, habit, packed.layout)?;
        Ok(Lease {
            request,
            batch,
            layout: packed.layout,
            output_cap: packed.output_cap,
            ticket,
            is_probe,
            enforced,
            on_trial: false,
            tasks,
        })
    }

    /// Corrects `lease` now that its prompts are rendered: each has a size and says whether it must
    /// go alone, or else has failed. What no longer fits keeps its place in line.
    pub fn refit(
        &self,
        lease: &Lease,
        rendered: &[Result<(Size, bool), TaskError>],
    ) -> Result<Option<Lease>> {
        let Some(reservation) = self.take_reservation(lease.request)? else { return Ok(None) };
        let Batch { company, endpoint, spec, .. } = &lease.batch;
        let mut pool = self.pool(&endpoint.pool)?;
        pool.credits.withdraw(endpoint.quota, &lease.ticket, self.now);
        self.correct_service(&reservation, 0.0)?;

        let (mut queued, mut leased) = (Vec::new(), Vec::new());
        for (task, rendered) in lease.tasks.iter().zip(rendered) {
            match rendered {
                _ if !self.holds(lease.request, task.id)? => {}
                Err(error) => self.end(task.id, Ending::Failed(error.clone()))?,
                Ok((size, alone)) => {
                    self.run(
                        "UPDATE tasks SET tokens = ?, characters = ?, batch_limit = iif(?, 1, batch_limit) WHERE id = ?",
                        (size.tokens, size.characters, alone, task.id),
                    )?;
                    queued.push(self.one::<Queued>(&format!("{QUEUED} id = ?"), [task.id])?);
                    leased.push(task);
                }
            }
        }
        let habit = self.habit(&spec.habit)?;
        let packed = loop {
            let fit = if queued.is_empty() {
                None
            } else {
                self.fit(&pool, company, spec, &habit, endpoint, &queued)?
            };
            let Some(Err(misfit)) = fit else { break fit.and_then(Result::ok) };
            self.end(queued.remove(0).id, Ending::Failed(misfit.into()))?;
            leased.remove(0);
        };
        let packed = packed
            .filter(|packed| self.lacks_credits(&pool, endpoint, packed.cost, false).is_none());
        let members = packed.as_ref().map_or(&[][..], |packed| &packed.members);
        for (_, task) in queued.iter().enumerate().filter(|(at, _)| !members.contains(at)) {
            self.put_back(task.id)?;
        }
        let Some(packed) = &packed else { return self.save_pool(&pool).map(|()| None) };
        let tasks = members.iter().map(|&at| leased[at].clone()).collect();
        Ok(Some(Lease {
            on_trial: lease.on_trial,
            ..self.reserve(pool, lease.batch.clone(), &habit, tasks, packed, false)?
        }))
    }

    /// Passes on what the provider said at the start of its reply, and whether it `accepted`.
    pub fn hear(&self, pool: &str, ticket: &Ticket, report: &Report, accepted: bool) -> Result<()> {
        let mut pool = self.pool(pool)?;
        if accepted {
            pool.credits.on_accepted(ticket, report, self.now);
        } else {
            pool.credits.observe(ticket, report, self.now);
        }
        self.save_pool(&pool)
    }

    /// Whether any of `tasks` still waits for the reply to `request`.
    pub fn is_wanted(&self, request: i64, tasks: &[TaskId]) -> Result<bool> {
        tasks.iter().try_fold(false, |wanted, &task| Ok(wanted || self.holds(request, task)?))
    }

    /// The fence: a task that was cancelled or taken over no longer belongs to its request.
    pub(super) fn holds(&self, request: i64, task: TaskId) -> Result<bool> {
        Ok(self.value("SELECT request FROM tasks WHERE id = ?", [task])? == Some(request))
    }

    pub(super) fn put_back(&self, task: TaskId) -> Result<()> {
        self.run("UPDATE tasks SET request = NULL WHERE id = ?", [task])?;
        self.make_ready("id = ?", [task]).map(drop)
    }

    pub(super) fn take_reservation(&self, request: i64) -> Result<Option<Reservation>> {
        let reservation: Option<Json<_>> =
            self.value("SELECT reservation FROM requests WHERE id = ?", [request])?;
        self.run("DELETE FROM requests WHERE id = ?", [request])?;
        Ok(reservation.map(|Json(reservation)| reservation))
    }

    /// Replaces the service charged for a reservation by what was `earned`.
    pub(super) fn correct_service(&self, reservation: &Reservation, earned: f64) -> Result<()> {
        let sql = "UPDATE shares SET service = service + ?1 WHERE id = ?2 AND ?1 != 0";
        self.run(sql, (earned - reservation.service, reservation.share)).map(drop)
    }
}
