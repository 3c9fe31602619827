//! Runs a job through the planner without sending anything. Every task is answered at its first attempt, checks differ
//! as often as earlier ones have, and each request uses what the cost model expects.

use llm_batcher_base::config::Tier;

use super::TaskId;
use super::accounts::Accounts;
use super::admit::NewJob;
use super::audit;
use super::choose::{Planner, take_members};
use super::job::Job;
use super::request::{Purpose, Request};
use super::selection::{self, Selection};
use super::sources::{AnswerSource, Sources};
use super::task::Ending;
use super::task::{State, Task};
use crate::attachment;
use crate::cost::CostModel;
use crate::cost::bill::Bill;
use crate::policy::calibration::Work;
use crate::policy::credits::Credits;
use crate::policy::packing::Layout;
use crate::policy::selector::{Goal, Rehearsal, Row};
use crate::policy::selector::{Options, Plan};
use crate::policy::tokens::Estimate;
use crate::spec::Spec;

#[derive(Default)]
pub struct DryRun {
    /// At the standard tier.
    pub bill: Bill,
    pub output_tokens: f64,
    /// How many answers are written, those of checks included.
    pub answers: f64,
    pub sent_alone: Work,
    pub too_large: usize,
    /// How the job's test goes, if it has one.
    pub rehearsal: Option<Rehearsal>,
    /// The parts of the bill that the test takes, and that later checks take.
    test_usd: f64,
    audit_usd: f64,
}

impl DryRun {
    /// `options` are those of the job's test, if it has one. Only its own model's are rehearsed.
    pub fn of(
        new: &NewJob,
        sources: &Sources,
        options: &Options,
        model: CostModel<'_>,
        credits: &Credits,
    ) -> Self {
        let rehearsal = sources.goal.map(|goal| rehearse(sources, goal, options.clone(), model));
        let mut test =
            rehearsal.clone().unwrap_or(Rehearsal { alone_from: u32::MAX, ..Rehearsal::default() });
        let mut run = Self { rehearsal, ..Self::default() };
        let is_larger = |plan: &&Plan| plan.size > model.spec.max_tasks;
        let plans = test.sent.keys().chain([&test.plan]).filter(is_larger);
        let larger: Vec<Spec> = plans.filter_map(|plan| model.spec.under(*plan).ok()).collect();
        let asked = || (0..new.tasks.len()).filter(|index| sources.of_tasks[*index].is_asked());
        let mut job = Job {
            group: new.settings.group.clone(),
            total: new.tasks.len() as u32,
            pending: asked().count() as u32,
            selection: sources.goal.map(|goal| Selection::rehearsed(goal, &test)),
            ..Job::default()
        };
        let mut accounts = Accounts::default();
        accounts.pool.credits = credits.clone();
        let mut planner = Planner {
            spec: model.spec,
            terms: *model.terms,
            accounts,
            profiles: model.profiles.clone(),
            in_flight: &mut Vec::new(),
            daily_tokens: None,
            daily_usd: None,
            behind: false,
            now: model.now,
        };

        let (mut waiting, mut front) = (asked(), Vec::new());
        loop {
            test.sent.retain(|_, rows| *rows > 0);
            let plan = test.sent.keys().next().copied().unwrap_or(test.plan);
            planner.spec =
                larger.iter().find(|spec| spec.max_tasks == plan.size).unwrap_or(model.spec);
            job.selection.iter_mut().for_each(|selection| selection.set_plan(plan));
            for index in waiting.by_ref().take(planner.lookahead().saturating_sub(front.len())) {
                let mut task = new.task(
                    &job,
                    index,
                    &AnswerSource::Provider,
                    State::Ready,
                    |_, _| Bill::default(),
                    0,
                );
                if index as u32 >= test.alone_from {
                    task.history.batch_limit = Some(1);
                }
                front.push(task);
            }
            if front.is_empty() {
                return run;
            }
            let Some((request, mut tasks)) = next_request(&mut planner, &job, &mut front) else {
                front.remove(0);
                run.too_large += 1;
                job.pending -= 1;
                continue;
            };
            let is_test = request.purpose == Purpose::Provisional && !test.sent.is_empty();
            run.charge(&request, work(new, &request.tasks, model), model, is_test);
            let (spec, evidence) = (model.spec, &mut planner.profiles.instructions.evidence);
            let mut sampled = Vec::new();
            if is_test {
                test.sent.entry(plan).and_modify(|rows| *rows = rows.saturating_sub(tasks.len()));
            } else {
                sampled = audit::sample(tasks.len(), &request, spec, evidence);
            }
            for (at, task) in tasks.iter_mut().enumerate() {
                let is_drawn = is_test && test.checks > 0;
                test.checks -= usize::from(is_drawn);
                match task.audit.take() {
                    Some(batched) => audit::compare(task, batched, "", "", spec, evidence, 0),
                    None if is_drawn || sampled.get(at) == Some(&true) => {
                        audit::accept(task, "", &request, true, Bill::default(), 0);
                    }
                    None => task.end(Ending::Done(String::new()), 0),
                }
            }
            job.pending -= tasks.extract_if(.., |task| !task.status().is_pending()).count() as u32;
            front.splice(..0, tasks);
        }
    }

    fn charge(&mut self, request: &Request, work: Work, model: CostModel<'_>, is_test: bool) {
        let estimator = model.estimator();
        let is_batch = request.layout == Layout::Envelope;
        let used = if is_batch { estimator.consolidated(work) } else { estimator.alone(work) };
        let used = if request.warms { used.cold() } else { used };
        let bill = match request.purpose {
            Purpose::Audit => Bill::overhead(used, model.price()),
            _ if is_batch => {
                let alone = estimator.in_place_of(used, work, request.starts_cold);
                Bill::new(used, alone, work.tasks, model.price())
            }
            _ => {
                self.sent_alone = self.sent_alone + work;
                Bill::new(used, used, work.tasks, model.price())
            }
        };
        self.bill += bill;
        self.output_tokens += used.output;
        self.answers += work.tasks;
        if is_test {
            self.test_usd += bill.usd;
        } else if request.purpose == Purpose::Audit {
            self.audit_usd += bill.usd;
        }
    }

    /// The share of the cost that would go at `tier`, and not at the standard one.
    pub fn share_at(&self, tier: Tier) -> f64 {
        let standard = self.test_usd + if tier == Tier::Batch { self.audit_usd } else { 0.0 };
        if self.bill.usd > 0.0 { 1.0 - standard / self.bill.usd } else { 0.0 }
    }
}

fn rehearse(
    sources: &Sources,
    goal: Goal,
    mut options: Options,
    model: CostModel<'_>,
) -> Rehearsal {
    options.challengers.retain(|it| it.plan.answerer.is_own());
    let row = |(index, source): (u32, &AnswerSource)| Row { index, weight: 1, plan: source.plan() };
    let mut rows: Vec<Row> = (0..).zip(&sources.of_tasks).map(row).collect();
    for (index, source) in sources.of_tasks.iter().enumerate() {
        match source {
            AnswerSource::Follows(leader) => rows[*leader].weight += 1,
            _ if source.needs_proof() => continue,
            _ => {}
        }
        rows[index].weight = 0;
    }
    rows.retain(|row| row.weight > 0 && sources.of_tasks[row.index as usize].needs_proof());
    selection::selector(goal, &rows, options, model, 0).rehearse(rows)
}

/// Takes a request's tasks out of `front`. `None` if the first of them can never be sent.
fn next_request(
    planner: &mut Planner<'_>,
    job: &Job,
    front: &mut Vec<Task>,
) -> Option<(Request, Vec<Task>)> {
    let packed = planner.fit(job, front).ok()?.ok()?;
    let purpose = planner.purpose(job, &front[0], packed.layout);
    let mut tasks = take_members(front, &packed);
    let batch = planner.batch(job, packed, purpose);
    let (request, _) = planner.reserve(0, 0, &batch, &mut tasks);
    planner.in_flight.clear();
    Some((request, tasks))
}

/// The planner packs by upper bounds, but the bill is worked out from the best guess. A task's ID is its index.
fn work(new: &NewJob, tasks: &[TaskId], model: CostModel<'_>) -> Work {
    let tokens = |id: &TaskId| {
        let task = &new.tasks[*id as usize];
        let attached =
            attachment::size(&task.attachments, &model.spec.destination.model_name).tokens;
        task.estimate.unwrap_or_else(|| Estimate::of(&task.input).total()) + f64::from(attached)
    };
    model.work(tasks.len(), tasks.iter().map(tokens).sum(), new.settings.max_tokens)
}
