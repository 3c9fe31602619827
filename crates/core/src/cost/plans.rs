//! Prices the plans that a selector may choose from.

use llm_batcher_base::config::Mode;

use super::CostModel;
use super::bill::Bill;
use crate::policy::calibration::Work;
use crate::policy::credits::Credits;
use crate::policy::evidence::smaller;
use crate::policy::packing::{Candidate, Layout, Size, pack};
use crate::policy::selector::{Answerer, Learning, Options, Plan, Trial};
use crate::policy::tiers::DISCOUNT;

/// The sizes on the way up from the usual ten.
const LARGER_SIZES: [u32; 3] = [20, 50, LARGEST_SIZE];
const LARGEST_SIZE: u32 = 100;
/// A job of so many tasks is told what a classifier might save.
const LARGE_JOB: usize = 2_000;
/// Without both prices, a model that was named as cheaper is taken to cost this share.
const UNPRICED_CHEAPER: f64 = 0.5;
/// Where a classifier does well, the model still answers this share of the rows, and so many are checked.
const LEAST_TAUGHT: f64 = 0.1;
const LEAST_CHECKS: f64 = 150.0;
/// About what the test of a sound model draws.
const FEWEST_DRAWS: f64 = 70.0;
/// What a plan that fails takes, with its batches. Smaller jobs try fewer.
const CHECKS_OF_A_TRY: f64 = 50.0;
const MOST_SEARCH_SHARE: f64 = 0.1;

/// The rows of a job that are to be planned.
#[derive(Debug, Clone, Copy)]
pub struct Workload {
    pub tasks: usize,
    /// Those of one, on average.
    pub tokens: f64,
}

impl CostModel<'_> {
    /// The plans for `load`. `cheaper` prices each of the job's cheaper providers that can be used.
    pub fn options(&self, load: Workload, credits: &Credits, cheaper: &[CostModel<'_>]) -> Options {
        let (spec, terms) = (self.spec, self.terms);
        let largest = if spec.layout(terms) == Layout::Envelope {
            self.profiles.batch_limit(spec)
        } else {
            1
        };
        // Where batches are sent even at a loss, what they save is requests.
        let spares_requests = spec.mode != Mode::Auto
            || spec.trades_cost_for_time(terms, false)
                && credits.is_short_of(terms.quota, load.tasks, self.now);
        let own = |size: u32| Trial {
            spares_requests,
            record: self.profiles.instructions.evidence.record(size),
            ..Trial::new(Plan::own(size), self.ratio_of(size, load))
        };
        let sizes = std::iter::successors(Some(largest), |size| Some(smaller(*size)));
        let mut challengers: Vec<Trial> =
            self.larger_sizes(load, credits).into_iter().map(own).collect();
        for model in cheaper {
            challengers.extend(model.as_cheaper(self, load, credits));
        }
        let mut plans: Vec<Trial> = sizes.take_while(|size| *size > 1).map(own).collect();
        // A test goes at the full price, and with larger batches it takes in more of the job.
        let discount =
            if spec.tier.is_standard() || spec.guarantee.is_none() { 0.0 } else { DISCOUNT };
        for trial in plans.iter_mut().chain(&mut challengers) {
            let untested =
                (-FEWEST_DRAWS * f64::from(trial.plan.size) / load.tasks.max(1) as f64).exp();
            trial.ratio *= 1.0 - untested * discount;
        }
        Options {
            plans,
            challengers,
            learning: spec.trains().then(|| Learning::new(spec.search.learns)),
            discount,
        }
    }

    fn batch_of(&self, size: u32, load: Workload) -> Work {
        self.work(size as usize, f64::from(size) * load.tokens, None)
    }

    fn ratio_of(&self, size: u32, load: Workload) -> f64 {
        if size > 1 { self.ratio(self.batch_of(size, load), Some(load.tasks)) } else { 1.0 }
    }

    /// The sizes above the usual one, as far as the job and the model's limits allow.
    fn larger_sizes(&self, load: Workload, credits: &Credits) -> Vec<u32> {
        let (spec, most) = (self.spec, self.spec.search.largest_batch);
        if spec.layout(self.terms) != Layout::Envelope || most <= spec.usual_tasks {
            return Vec::new();
        }
        let tokens = load.tokens.ceil() as u32;
        let size = Size { tokens, characters: tokens.saturating_mul(4) };
        let task = Candidate {
            size,
            allowance: self.profiles.instructions.allowance(spec),
            ..Candidate::default()
        };
        let limits = self.limits_up_to(most, credits);
        let fitting =
            pack(&vec![task; most as usize], &limits).map_or(0, |it| it.members.len() as u32);
        let mut sizes = LARGER_SIZES.map(|size| size.min(fitting)).to_vec();
        sizes.dedup();
        sizes.retain(|size| *size > spec.usual_tasks);
        sizes
    }

    /// This model in place of the job's `own`: in its usual batches, and in its largest.
    fn as_cheaper(&self, own: &CostModel<'_>, load: Workload, credits: &Credits) -> Vec<Trial> {
        let lone_usd = |model: &CostModel<'_>| {
            Some(model.estimator().alone(model.batch_of(1, load)).usd(model.price()?))
        };
        let share =
            lone_usd(self).zip(lone_usd(own).filter(|usd| *usd > 0.0)).map(|(usd, own)| usd / own);
        // The job's own model may have a tier that this one lacks.
        let tier = if self.spec.tier == own.spec.tier { 1.0 } else { 1.0 / (1.0 - DISCOUNT) };
        let is_batched = self.spec.layout(self.terms) == Layout::Envelope;
        let usual = if is_batched { self.profiles.batch_limit(self.spec) } else { 1 };
        let trial = |size: u32| {
            let ratio = share.unwrap_or(UNPRICED_CHEAPER) * tier * self.ratio_of(size, load);
            Trial::new(Plan { answerer: self.spec.answerer, size }, ratio)
        };
        [usual].into_iter().chain(self.larger_sizes(load, credits).pop()).map(trial).collect()
    }

    /// The share of asking alone that `load` costs if a classifier does well, by batches of up to so many tasks.
    fn least_with_learning(&self, size: u32, load: Workload) -> f64 {
        LEAST_TAUGHT * self.ratio_of(size, load).min(1.0) + LEAST_CHECKS / load.tasks.max(1) as f64
    }

    /// For a large job of labels that has not asked for a classifier: that share, and the bill of asking alone.
    pub fn unused_saving(&self, load: Workload) -> Option<(f64, Bill)> {
        let spec = self.spec;
        if load.tasks < LARGE_JOB || !spec.labels.is_whole || spec.search.mixes_plans() {
            return None;
        }
        Some((self.least_with_learning(LARGEST_SIZE, load), self.alone(load)))
    }

    /// The bill of asking each task alone.
    pub fn alone(&self, load: Workload) -> Bill {
        Bill::without_saving(self.estimator().alone(self.batch_of(1, load)), self.price())
            * load.tasks as f64
    }

    /// The share of that which is spent on trying the `options` in vain.
    pub fn search_share(&self, options: &Options, load: Workload) -> f64 {
        let tries = options.challengers.len() + usize::from(options.learning.is_some());
        (tries as f64 * CHECKS_OF_A_TRY / load.tasks.max(1) as f64).min(MOST_SEARCH_SHARE)
    }

    /// The share that it costs if all goes well with the classifier and the cheaper models among its `options`.
    pub fn least(&self, options: &Options, load: Workload) -> f64 {
        let checks = LEAST_CHECKS / load.tasks.max(1) as f64;
        let cheaper = options.challengers.iter().filter(|it| it.plan.answerer != Answerer::Own);
        let learning = self
            .spec
            .search
            .learns
            .then(|| self.least_with_learning(self.spec.search.largest_batch, load));
        cheaper.map(|it| it.ratio + checks).chain(learning).fold(1.0, f64::min)
    }
}
