//! Runs a job through the planner without sending anything. Every task is answered at its first attempt, every check
//! agrees, and each request uses what the cost model expects.

use llm_batcher_base::config::Tier;

use super::TaskId;
use super::accounts::Accounts;
use super::admit::{AnswerSource, NewJob};
use super::audit;
use super::choose::{Planner, take_members};
use super::job::{GuaranteeTest, Job};
use super::request::{Purpose, Request};
use super::task::{State, Task};
use crate::cost::CostModel;
use crate::cost::bill::Bill;
use crate::policy::calibration::Work;
use crate::policy::credits::Credits;
use crate::policy::guarantee::Guarantee;
use crate::policy::packing::Layout;
use crate::policy::tokens::Estimate;

#[derive(Default)]
pub struct DryRun {
    /// At the standard tier.
    pub bill: Bill,
    pub output_tokens: f64,
    /// How many answers are written, those of checks included.
    pub answers: f64,
    pub sent_alone: Work,
    pub too_large: usize,
    pub guarantee: Option<Guarantee>,
    /// The parts of the bill that a trial or a guarantee's test takes, and that later audits take.
    test_usd: f64,
    audit_usd: f64,
}

impl DryRun {
    pub fn of(
        new: &NewJob,
        sources: &[AnswerSource],
        model: CostModel<'_>,
        credits: &Credits,
    ) -> Self {
        let mut run = Self { guarantee: new.guarantee(sources, model), ..Self::default() };
        let mut checks_left = run.guarantee.as_ref().map_or(0, Guarantee::checks_needed) as usize;
        let asked = || (0..sources.len()).filter(|index| sources[*index].is_asked());
        let mut job = Job {
            group: new.settings.group.clone(),
            total: sources.len() as u32,
            pending: asked().count() as u32,
            // Its test passes at the first size that it tries.
            guarantee_test: (run.guarantee.clone())
                .map(|guarantee| GuaranteeTest::new(guarantee.passed())),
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
            for index in waiting.by_ref().take(planner.lookahead().saturating_sub(front.len())) {
                front.push(new.task(
                    &job,
                    index,
                    &AnswerSource::Provider,
                    State::Ready,
                    |_, _| Bill::default(),
                    0,
                ));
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
            let is_test = planner.is_on_trial(&job) && request.purpose != Purpose::Answer
                || run.guarantee.is_some()
                    && (checks_left > 0 || request.purpose == Purpose::Audit);
            run.charge(&request, work(new, &request.tasks, model), model, is_test);

            let (spec, findings) = (model.spec, &mut planner.profiles.instructions.audit);
            let mut sampled = audit::sample(tasks.len(), &request, spec, findings).into_iter();
            for task in &mut tasks {
                let is_checked = checks_left > 0 && request.layout == Layout::Envelope;
                checks_left -= usize::from(is_checked);
                let is_sampled = sampled.next() == Some(true) || is_checked;
                match task.audit.take() {
                    Some(pending) => audit::compare(task, pending, "", spec, findings, 0),
                    None => audit::accept(task, "", &request, is_sampled, Bill::default(), 0),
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
        task.estimate.unwrap_or_else(|| Estimate::of(&task.input).total())
    };
    model.work(tasks.len(), tasks.iter().map(tokens).sum(), new.settings.max_tokens)
}
