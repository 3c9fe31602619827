//! What requests will cost, and what they have cost and saved.
//!
//! [`CostModel`] looks ahead, for mode `auto`, caps, dry runs, the selector and `dedupe`. A request's [`bill`] looks
//! back: it compares the reported usage with a [`baseline`], which is what its tasks would have used alone.

pub mod baseline;
pub mod bill;
mod estimate;
pub mod plans;
pub mod shares;

use llm_batcher_base::config::{Mode, Price, Tier};
use llm_batcher_base::time::{Millis, SECOND};

use self::bill::Bill;
use self::estimate::{BatchesAhead, UsageEstimator, Wrapping};
use crate::consolidation::length::Length;
use crate::policy::cache::{Prefix, UNENFORCED, Warmth};
use crate::policy::calibration::{Calibration, Sample, Work};
use crate::policy::credits::Credits;
use crate::policy::packing::TAG_TOKENS;
use crate::policy::selector::Plan;

use crate::policy::packing::{BatchLimits, Layout, Packed, WRAPPER_TOKENS};
use crate::policy::spending::WorstCase;
use crate::policy::terms::ProviderTerms;
use crate::policy::tokens::Estimate;
use crate::policy::usage::Usage;
use crate::profile::Profiles;
use crate::spec::Spec;

/// A provider's tokenizer can count so many times what we estimate.
pub const TOKENIZER_MARGIN: f64 = 1.5;

/// Prices the tasks of one spec at one provider, with what has been learnt of it.
#[derive(Debug, Clone, Copy)]
pub struct CostModel<'a> {
    pub spec: &'a Spec,
    pub terms: &'a ProviderTerms,
    pub profiles: &'a Profiles,
    pub now: Millis,
}

/// What batches would change for tasks that wait for the request limit.
#[derive(Debug, Clone, Copy)]
pub struct TradeOff {
    pub sooner: Millis,
    pub usd_alone: f64,
    pub usd_batched: f64,
}

impl CostModel<'_> {
    /// How many times the list price its requests are expected to cost at `tier`, before any discount.
    pub fn premium(&self, tier: Tier) -> f64 {
        let Some(price) = self.terms.prices.price.filter(|_| tier.is_standard()) else {
            return 1.0;
        };
        let asked = self.spec.demands(self.terms).service.premium(price);
        asked.max(self.profiles.model.premium.unwrap_or(1.0))
    }

    pub fn price(&self) -> Option<Price> {
        self.price_at(self.spec.tier)
    }

    fn price_at(&self, tier: Tier) -> Option<Price> {
        self.terms.prices.price.map(|price| price.times(self.premium(tier)))
    }

    pub fn estimator(&self) -> UsageEstimator {
        let (spec, profiles) = (self.spec, self.profiles);
        let (once, each) =
            if profiles.model.schema_is_free { (0.0, 0.0) } else { spec.schema_tokens };
        let (batch_frame, wrapping) = match self.enforces(Layout::Envelope) {
            true => (spec.keyed_frame.total() + once, Wrapping { prefix: each, ..Wrapping::KEYS }),
            false => (spec.tagged_frame.total(), Wrapping::TAGS),
        };
        let (lone_frame, lone_key) = self.lone_extras();
        UsageEstimator {
            lone_frame: lone_frame.total(),
            lone_key: lone_key.total(),
            batch_frame,
            wrapping,
            reasoning: profiles.reasoning().expected().into(),
            calibration: profiles.instructions.calibration,
            prices: self.terms.prices,
        }
    }

    fn lone_extras(&self) -> (Estimate, Estimate) {
        self.spec.lone_extras(self.enforces(Layout::Alone), self.profiles.model.schema_is_free)
    }

    /// The tokens to expect of an answer.
    pub fn answer(&self, max_tokens: Option<u32>) -> Length {
        let Calibration { batch, lone } = self.profiles.instructions.calibration;
        let seen = [batch, lone].into_iter().find(|sample| !sample.is_empty());
        let seen = seen.map(|sample| sample.work.of_one().answers.total());
        let length = seen.map_or(self.spec.answer_length, Length::exactly);
        length.at_most(max_tokens.map_or(f64::MAX, f64::from))
    }

    /// So many `tasks` whose `text` comes to so many tokens, with answers of the usual length.
    pub fn work(&self, tasks: usize, text: f64, max_tokens: Option<u32>) -> Work {
        let answers = tasks as f64 * self.answer(max_tokens).usual;
        Work {
            tasks: tasks as f64,
            text: Estimate::exactly(text),
            answers: Estimate::exactly(answers),
        }
    }

    /// What batches like `work` would cost, as a share of asking alone. So many tasks lie `ahead`; in a group, where that
    /// is `None`, they are taken to keep coming.
    pub fn ratio(&self, work: Work, ahead: Option<usize>) -> f64 {
        let tasks = ahead.map_or(work.tasks, |tasks| work.tasks.max(tasks as f64));
        let every = self.spec.audit_every;
        let audits =
            if self.spec.goal.is_some() && every > 0 { tasks / f64::from(every) } else { 0.0 };
        let is_cold = |layout, tasks| {
            let prefix = self.prefix(self.enforces(layout), tasks).filter(|_| ahead.is_some());
            prefix.is_some_and(|it| {
                self.profiles.instructions.cache.warmth(it, self.now) == Warmth::Cold
            })
        };
        let ahead = BatchesAhead {
            batches: tasks / work.tasks,
            audits,
            lone_is_cold: is_cold(Layout::Alone, 1),
            batch_is_cold: is_cold(Layout::Envelope, work.tasks as usize),
        };
        self.estimator().ratio(work, ahead)
    }

    pub fn enforces(&self, layout: Layout) -> bool {
        self.profiles.enforces(self.spec, self.terms, layout)
    }

    /// The prefix of a request of so many `tasks`, if the provider may cache it.
    pub fn prefix(&self, is_enforced: bool, tasks: usize) -> Option<Prefix> {
        let may_cache = self.terms.prices.may_discount(self.spec.shared.tokens.into());
        (may_cache && !self.terms.multiplexes && tasks > 0).then_some(if is_enforced {
            tasks as Prefix
        } else {
            UNENFORCED
        })
    }

    /// The usage to expect of the request that is `packed` with so many tokens of `text`.
    pub fn expected(&self, packed: &Packed, text: f64) -> Usage {
        let demands = self.spec.demands(self.terms);

        let mut work = self.work(packed.members.len(), text, Some(packed.cap.total));
        let is_guessed = self.seen_frame().is_none() && self.spec.answer_schema.is_none();
        if let Some(tokens) = self.profiles.model.free_answer.filter(|_| is_guessed) {
            work.answers = Estimate::exactly(work.tasks * tokens);
        }
        let usage = match packed.layout {
            _ if packed.members.is_empty() => {
                Usage { input: packed.cost.input, ..Usage::default() }
            }
            _ if self.spec.raw().is_some() => {
                let seen =
                    Some(self.profiles.instructions.calibration.lone).filter(|it| !it.is_empty());
                let output = seen.map_or(work.answers.total(), |seen| seen.used.output);
                Usage {
                    input: text + f64::from(demands.picture_tokens),
                    output,
                    ..Usage::default()
                }
            }
            Layout::Envelope => self.estimator().consolidated(work),
            Layout::Alone | Layout::Multiplexed => self.estimator().alone(work),
        };
        Usage { output: demands.choices() * usage.output.min(packed.cap.total.into()), ..usage }
    }

    pub fn worst_case(&self) -> WorstCase {
        let (once, each) = self.spec.schema_tokens;
        let schema = if self.enforces(Layout::Envelope) {
            once + each * f64::from(self.spec.max_tasks)
        } else {
            0.0
        };
        let unforeseen = self.seen_frame().unwrap_or(0.0) - self.spec.lone_frame.total();
        // At any tier, some requests go as standard ones.
        WorstCase {
            price: self.price_at(Tier::Standard),
            more_input: schema.max(unforeseen),
            demands: self.spec.demands(self.terms),
        }
    }

    /// The most input that requests have had besides the estimate of their tasks, if any was answered.
    pub fn seen_frame(&self) -> Option<f64> {
        let Calibration { lone, batch } = self.profiles.instructions.calibration;
        let seen = [lone, batch].into_iter().filter(|sample| !sample.is_empty());
        seen.map(|sample| sample.used.input - sample.work.text.total()).reduce(f64::max)
    }

    /// The bounds on a request.
    pub fn limits(&self, credits: &Credits) -> BatchLimits {
        self.limits_up_to(self.spec.max_tasks, credits)
    }

    fn limits_up_to(&self, max_tasks: u32, credits: &Credits) -> BatchLimits {
        let mut limits = self.spec.limits(self.terms, credits, self.now);
        limits.reasoning = self.profiles.reasoning();
        if self.enforces(Layout::Alone) && self.spec.keys_lone_answers() {
            limits.lone_key = TAG_TOKENS;
        }
        if limits.layout == Layout::Envelope {
            limits.tasks = self.profiles.limit_up_to(max_tasks, self.spec);
            limits.below_price_step = self.below_price_step(max_tasks);
        }
        limits
    }

    /// The most text that a batch can hold and still pay the price of a short prompt. `None` if the price has no
    /// step, or the instructions alone are past it.
    fn below_price_step(&self, max_tasks: u32) -> Option<u32> {
        let step = f64::from(self.terms.prices.price?.step?.above_tokens);
        let (shared, seen) = (f64::from(self.spec.shared.tokens), self.seen_frame());
        if seen.is_some_and(|frame| frame > step) && TOKENIZER_MARGIN * shared > step {
            return None;
        }
        let frame = seen.unwrap_or(TOKENIZER_MARGIN * shared);
        let (once, each) = self.spec.schema_tokens;
        let wrapper = f64::from(WRAPPER_TOKENS) + once + each * f64::from(max_tasks);
        Some(((step - frame) / TOKENIZER_MARGIN - wrapper) as u32)
    }

    /// What batches would change for `work`, if `auto` sends it alone and it would then wait noticeably longer.
    pub fn trade_off(&self, work: Work, credits: &Credits) -> Option<TradeOff> {
        let (spec, terms) = (self.spec, self.terms);
        if spec.mode != Mode::Auto
            || terms.multiplexes
            || spec.tier == Tier::Batch
            || spec.trades_cost_for_time(terms, false)
        {
            return None;
        }
        let size = f64::from(self.profiles.batch_limit(spec)).min(work.tasks);
        let ratio = self.ratio(work.of_one() * size, Some(work.tasks as usize));
        let time_for = |requests| credits.time_for(terms.quota, requests);
        let sooner = time_for(work.tasks)? - time_for((work.tasks / size).ceil())?;
        let usd_alone = work.tasks * self.estimator().alone(work.of_one()).usd(self.price()?);
        (ratio >= 1.0 && sooner >= SECOND).then_some(TradeOff {
            sooner,
            usd_alone,
            usd_batched: ratio * usd_alone,
        })
    }

    /// What a task has cost when it was last asked in a batch, or else alone, less any audit.
    pub fn usual_usd(&self, is_batched: bool) -> Option<f64> {
        let Calibration { lone, batch } = self.profiles.instructions.calibration;
        let Sample { work, used, .. } =
            Some(if is_batched { batch } else { lone }).filter(|it| !it.is_empty())?;
        Some(used.usd(self.price()?) / work.tasks)
    }

    /// What is saved on a task whose `text` a classifier has given this `answer`.
    pub fn classifier_saving(&self, text: f64, answer: &str) -> Bill {
        let one = Work { tasks: 1.0, text: Estimate::exactly(text), answers: Estimate::of(answer) };
        Bill::of_classifier(self.estimator().alone(one), self.price_at(Tier::Standard))
    }

    /// What is saved on a task of so many `tokens` that takes an `answer` of this `plan`: what asking it again in the same
    /// way would have taken. Another answerer's is cheap, and is not counted.
    pub fn dedupe_saving(&self, tokens: u32, answer: &str, plan: Plan) -> Bill {
        let text = Estimate::exactly(tokens.into());
        let one = Work { tasks: 1.0, text, answers: Estimate::of(answer) };
        let used = match f64::from(plan.size) {
            _ if !plan.answerer.is_own() => Usage::default(),
            size if size > 1.0 && self.spec.layout(self.terms) == Layout::Envelope => {
                self.estimator().consolidated(one * size) * (1.0 / size)
            }
            _ => self.estimator().alone(one),
        };
        Bill::of_repeat(used, self.price())
    }
}
