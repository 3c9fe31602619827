//! Hands batches to this process to send, and corrects one once its prompts are rendered.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use llm_batcher_base::config::Tier;
use serde::{Deserialize, Serialize};

use super::task_changes::save_tasks;
use super::{Reservation, Transaction};
use crate::attachment::Attachment;
use crate::digest::random_id;
use crate::failure::TaskFailure;
use crate::messages;
use crate::policy::credits::{Quota, Ticket};
use crate::policy::packing::Size;
use crate::policy::selector::Answerer;
use crate::policy::usage::PriceList;
use crate::provider::Endpoint;
use crate::queue::accounts::Accounts;
use crate::queue::choose::{Batch, Planner};
use crate::queue::job::{Job, PromptSource};
use crate::queue::media_support::MediaSupport;
use crate::queue::request::{InFlight, Phase, Purpose, Request, slots_taken};
use crate::queue::task::Task;
use crate::queue::{JobId, TaskId, cache_key, reserve};
use crate::spec::Spec;
use crate::storage::{Result, jobs, requests, tasks};

/// A request that this process is to make.
#[derive(Debug, Clone)]
pub struct Lease {
    pub request: Request,
    pub company: String,
    pub endpoint: Arc<Endpoint>,
    pub spec: Arc<Spec>,
    /// The pool is waiting to hear that the provider accepts requests.
    pub tests_limits: bool,

    /// As it was when the request left.
    pub prices: PriceList,
    pub tasks: Vec<Leased>,
}

impl Lease {
    pub fn is_audit(&self) -> bool {
        self.request.purpose == Purpose::Audit
    }

    /// A task that has any goes alone.
    pub fn attachments(&self) -> &[Attachment] {
        self.tasks.first().map_or(&[], |task| &task.attachments)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Leased {
    pub id: TaskId,
    #[serde(skip)]
    pub job_id: JobId,
    /// The key of its job, and its index in that.
    pub job: String,
    pub index: usize,
    /// `None` if it, or the input, is damaged.
    #[serde(skip)]
    pub source: Option<Arc<PromptSource>>,
    /// The prompt, once `source` has been applied.
    pub input: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Attachment>,
    /// What its job has found the model to take.
    #[serde(skip)]
    pub media: MediaSupport,
    /// Why its last answer was not taken, if the model wrote an invalid one.
    pub rejection: Option<String>,
}

/// What rendering made of a task's prompt.
#[derive(Debug, Clone, Copy)]
pub struct Rendered {
    pub size: Size,
    /// It holds one of the envelope's tags, or has attachments.
    pub alone: bool,
}

/// A request that has its credits, and is yet to be stored.
pub(super) struct Reserved {
    request: Request,
    in_flight: InFlight,
    tests_limits: bool,
    tasks: Vec<Task>,
}

impl Reserved {
    pub fn new(
        tx: &mut Transaction<'_>,
        planner: &mut Planner<'_>,
        batch: &Batch,
        mut tasks: Vec<Task>,
    ) -> Self {
        let (tests_limits, serial) = (!planner.knows_limits(), tx.me.number_wire_ids(tasks.len()));
        let (request, in_flight) = planner.reserve(random_id(), serial, batch, &mut tasks);
        let Request { account, quota, ticket, tier, .. } = request;
        if tier != Tier::Batch && planner.accounts.pool.credits.has_limits(quota) {
            tx.effects.reservations.push(Reservation { account, quota, ticket });
        }
        Self { request, in_flight, tests_limits, tasks }
    }

    pub fn task_ids(&self) -> impl Iterator<Item = TaskId> {
        self.tasks.iter().map(|task| task.id)
    }
}

pub(super) fn planner<'a>(
    tx: &mut Transaction<'_>,
    spec: &'a Spec,
    endpoint: &Endpoint,
    accounts: Accounts,
    in_flight: &'a mut Vec<InFlight>,
) -> Result<Planner<'a>> {
    let companies = tx.me.setup.companies.now();
    let configured = companies.get(&accounts.company.company);
    Ok(Planner {
        spec,
        terms: endpoint.terms_at(tx.wall),
        profiles: tx.rows.profiles(spec, &accounts.company.company)?,
        daily_tokens: configured.map_or(spec.daily_tokens, |company| company.daily_tokens),
        daily_usd: configured.map_or(spec.daily_usd, |company| company.daily_usd),
        accounts,
        in_flight,
        behind: false,
        now: tx.now,
    })
}

/// Saves the planner's accounts. Of the profiles, planning changes only the state of the prompt cache.
pub(super) fn save_planner(tx: &mut Transaction<'_>, planner: Planner<'_>) {
    if planner.terms.prices.may_discount(planner.spec.shared.tokens.into()) {
        tx.rows.save_profiles(planner.spec, &planner.accounts.company.company, planner.profiles);
    }
    tx.rows.save_accounts(planner.accounts);
}

/// Stores the `reserved` requests of the lane of `job`, and leases them with their tasks' `inputs`.
pub(super) fn grant(
    tx: &mut Transaction<'_>,
    job: &Job,
    spec: &Arc<Spec>,
    endpoint: Arc<Endpoint>,
    mut reserved: Vec<Reserved>,
    inputs: Vec<tasks::Input>,
) -> Result<Vec<Lease>> {
    let mut inputs = with_sources(tx, inputs)?;
    let own_price = match spec.answerer {
        Answerer::Own => None,
        _ => tx.spec_of(job)?.and_then(|own| tx.terms(&own)?.prices.price),
    };
    let mut leases = Vec::new();
    for Reserved { request, in_flight, tests_limits, tasks } in &mut reserved {
        let leased = |task: &Task| {
            let rejection = task
                .note
                .as_ref()
                .filter(|_| task.history.troubles.was_invalid)
                .map(messages::correction);
            Leased {
                id: task.id,
                job_id: task.job,
                media: job.health.media,
                rejection,
                ..inputs.remove(&task.id).unwrap_or_default()
            }
        };
        let tasks: Vec<Leased> = tasks.iter().map(leased).collect();
        request.rendering = tasks.iter().any(|it| {
            it.source.as_deref() != Some(&PromptSource::Prompts) || !it.attachments.is_empty()
        });
        if request.rendering {
            in_flight.phase = Phase::Rendering(tx.now);
        }
        request.discount = endpoint.discount(request.tier);
        request.own_price = own_price;
        (request.provider, request.group) = (endpoint.name.clone(), job.group.clone());
        leases.push(Lease {
            request: request.clone(),
            company: job.company.clone(),
            endpoint: Arc::clone(&endpoint),
            spec: Arc::clone(spec),
            tests_limits: *tests_limits,

            prices: endpoint.terms_at(tx.wall).prices,
            tasks,
        });
    }
    store(tx, reserved).map(|()| leases)
}

fn store(tx: &mut Transaction<'_>, reserved: Vec<Reserved>) -> Result<()> {
    requests::insert(tx.sql, tx.me.id(), reserved.iter().map(|it| (&it.request, &it.in_flight)))?;
    save_tasks(tx, reserved.into_iter().flat_map(|it| it.tasks).collect())
}

fn with_sources(
    tx: &Transaction<'_>,
    inputs: Vec<tasks::Input>,
) -> Result<HashMap<TaskId, Leased>> {
    let with_source: BTreeSet<_> = inputs.iter().filter_map(|input| input.source_of).collect();
    let sources: HashMap<_, _> = jobs::sources(tx.sql, with_source)?
        .into_iter()
        .map(|(job, it)| (job, Arc::new(it)))
        .collect();
    let plain = Arc::new(PromptSource::Prompts);
    let leased = |input: tasks::Input| {
        let source = input.source_of.map_or(Some(&plain), |job| sources.get(&job)).cloned();
        let tasks::Input { task: id, job_key: job, index, text: input, attachments, .. } = input;
        (id, Leased { id, job, index, source, input, attachments, ..Leased::default() })
    };
    Ok(inputs.into_iter().map(leased).collect())
}

/// Corrects `lease` now that its prompts are `rendered`, or have failed. What no longer fits keeps
/// its place in line. Returns the lease that goes in its stead.
pub fn refit(
    tx: &mut Transaction<'_>,
    lease: &Lease,
    rendered: &[Result<Rendered, TaskFailure>],
) -> Result<Option<Lease>> {
    let Some(before) = requests::take(tx.sql, lease.request.id)? else { return Ok(None) };
    let (mut fitting, mut others) = (Vec::new(), Vec::new());
    let found = tasks::load_in_order(tx.sql, &lease.request.tasks)?;
    for (task, rendered) in found.into_iter().zip(rendered) {
        let Some(mut task) = task.filter(|task| task.is_leased_to(before.id)) else { continue };
        match rendered {
            Err(error) => {
                task.fail(error.clone(), tx.now);
                others.push(task);
            }
            Ok(Rendered { size, alone }) => {
                task.size = *size;
                task.history.batch_limit = alone.then_some(1).or(task.history.batch_limit);
                fitting.push(task);
            }
        }
    }
    let mut accounts = tx.rows.accounts(lease.request.account)?.unwrap_or_default();
    reserve::withdraw(&lease.request, &mut accounts, tx.now);
    let mut in_flight = requests::in_flight(tx.sql)?;
    let has_slot = slots_taken(&in_flight, &lease.endpoint.pool, tx.now)
        < lease.endpoint.terms.max_concurrent as usize;
    let mut planner = planner(tx, &lease.spec, &lease.endpoint, accounts, &mut in_flight)?;
    lease.request.give_up_warming(&mut planner.profiles.instructions.cache);
    let job = jobs::by_id(tx.sql, fitting.first().map_or(0, |task| task.job))?.unwrap_or_default();
    let going = planner.refit(&job, &mut fitting, lease.request.purpose);
    let reserved = going.map(|(batch, tasks)| Reserved::new(tx, &mut planner, &batch, tasks));
    save_planner(tx, planner);
    others.append(&mut fitting);
    save_tasks(tx, others)?;

    let Some(mut reserved) = reserved else { return Ok(None) };
    let Request { provider, group, own_price, .. } = lease.request.clone();
    let discount = lease.endpoint.discount(reserved.request.tier);
    reserved.request = Request {
        provider,
        group,
        own_price,
        discount,
        awaits_slot: !has_slot,
        ..reserved.request
    };
    if !has_slot {
        reserved.in_flight.phase = Phase::AwaitingSlot;
    }
    let going = lease.tasks.iter().filter(|task| reserved.request.tasks.contains(&task.id));
    let tasks: Vec<Leased> = going.cloned().collect();
    save_cache_keys(tx, &reserved.tasks, &tasks)?;
    if lease.spec.goal.is_some() && !reserved.request.plan().is_alone() {
        tasks::save_rendered(
            tx.sql,
            tasks.iter().map(|task| (task.id, &*task.input, &*task.attachments)),
        )?;
    }
    let refitted = Lease {
        request: reserved.request.clone(),
        company: lease.company.clone(),
        endpoint: Arc::clone(&lease.endpoint),
        spec: Arc::clone(&lease.spec),
        tests_limits: reserved.tests_limits,

        prices: lease.prices,
        tasks,
    };
    store(tx, vec![reserved]).map(|()| Some(refitted))
}

/// Names the `rendered` prompts of `tasks`, so that `dedupe` can find their answers.
fn save_cache_keys(tx: &mut Transaction<'_>, tasks: &[Task], rendered: &[Leased]) -> Result<()> {
    let jobs = jobs::by_ids(tx.sql, tasks.iter().map(|task| task.job))?;
    let mut cache_keys = Vec::new();
    for (task, rendered) in tasks.iter().zip(rendered) {
        let question = jobs.get(&task.job).and_then(|job| job.question.as_deref());
        let key = |question| {
            cache_key::attached(cache_key::of(question, &rendered.input), &rendered.attachments)
        };
        cache_keys.extend(question.map(|question| (task.id, key(question))));
    }
    tasks::save_cache_keys(tx.sql, &cache_keys)
}

#[derive(Debug, PartialEq)]
pub enum Slot {
    Taken,
    NoneFree,
    /// A peer has taken the request back.
    NotNeeded,
}

/// Gives a slot to a request that awaits one, if one is free.
pub fn take_slot(tx: &mut Transaction<'_>, lease: &Lease) -> Result<Slot> {
    let mut in_flight = requests::in_flight(tx.sql)?;
    in_flight.retain(|other| other.phase != Phase::AwaitingSlot);
    if slots_taken(&in_flight, &lease.endpoint.pool, tx.now)
        >= lease.endpoint.terms.max_concurrent as usize
    {
        return Ok(Slot::NoneFree);
    }
    Ok(if requests::mark_sent(tx.sql, lease.request.id)? { Slot::Taken } else { Slot::NotNeeded })
}

/// Tells their pools that the requests of these reservations have only just left, after a slow commit.
pub fn leave_late(tx: &mut Transaction<'_>, late: &[Reservation]) -> Result<()> {
    // Two providers of the configuration can share a pool, each with a quota of its own.
    let mut bursts: Vec<(Accounts, Quota, Vec<Ticket>)> = Vec::new();
    for &Reservation { account, quota, ticket } in late {
        let Some(accounts) = tx.rows.accounts(account)? else { continue };
        match bursts.iter_mut().find(|it| it.0.pool.key == accounts.pool.key && it.1 == quota) {
            Some((.., tickets)) => tickets.push(ticket),
            None => bursts.push((accounts, quota, vec![ticket])),
        }
    }
    for (earlier, quota, tickets) in bursts {
        let Some(mut accounts) = tx.rows.accounts(earlier.company.id)? else { continue };
        accounts.pool.credits.leave_late(quota, &tickets, tx.now);
        tx.rows.save_accounts(accounts);
    }
    Ok(())
}
