//! What tasks of one spec are expected to cost. Mode `auto`, dry runs, guarantees and the saving of
//! `dedupe` all ask here.

use llm_batcher_base::config::Mode;
use llm_batcher_base::time::Millis;

use super::profile::Profiles;
use crate::consolidation::length::Length;
use crate::policy::cache::{Prefix, UNENFORCED, Warmth};
use crate::policy::calibration::{Calibration, Sample, Work};
use crate::policy::guarantee::{self, Plan};
use crate::policy::outlook::{Outlook, Prospect, Wrapping};
use crate::policy::packing::{Funds, Layout};
use crate::policy::savings::Bill;
use crate::policy::terms::Terms;
use crate::policy::tokens::Estimate;
use crate::spec::Spec;

#[derive(Debug, Clone, Copy)]
pub struct Pricing<'a> {
    pub spec: &'a Spec,
    pub terms: &'a Terms,
    pub profiles: &'a Profiles,
    pub now: Millis,
}

/// The tasks that a choice between batching and asking alone is made for.
#[derive(Debug, Clone, Copy)]
pub struct Horizon {
    /// `None` in a group, whose tasks are taken to keep coming.
    pub tasks: Option<usize>,
    /// A batch would first be audited whole.
    pub has_trial: bool,
}

impl Pricing<'_> {
    pub fn outlook(&self) -> Outlook {
        let (spec, profiles) = (self.spec, self.profiles);
        let (once, each) =
            if profiles.model.schema_is_free { (0.0, 0.0) } else { spec.schema_tokens };
        let (batch_frame, wrapping) = match self.enforces(Layout::Envelope) {
            true => (spec.keyed_frame.total() + once, Wrapping { prefix: each, ..Wrapping::KEYS }),
            false => (spec.tagged_frame.total(), Wrapping::TAGS),
        };
        Outlook {
            lone_frame: spec.lone_frame.total(),
            batch_frame,
            wrapping,
            reasoning: profiles.reasoning().expected().into(),
            calibration: profiles.own.calibration,
            tariff: self.terms.tariff,
        }
    }

    /// The tokens to expect of an answer.
    pub fn answer(&self, max_tokens: Option<u32>) -> Length {
        let Calibration { batch, lone } = self.profiles.own.calibration;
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

    /// What batches like `work` would cost, as a share of asking alone.
    pub fn ratio(&self, work: Work, horizon: Horizon) -> f64 {
        let tasks = horizon.tasks.map_or(work.tasks, |tasks| work.tasks.max(tasks as f64));
        let trial = if horizon.has_trial && horizon.tasks.is_some() { work.tasks } else { 0.0 };
        let sampled = if self.spec.audits { tasks / f64::from(self.spec.audit_every) } else { 0.0 };
        let is_cold = |layout, tasks| {
            let prefix =
                self.prefix(self.enforces(layout), tasks).filter(|_| horizon.tasks.is_some());
            prefix.is_some_and(|it| self.profiles.own.cache.warmth(it, self.now) == Warmth::Cold)
        };
        let prospect = Prospect {
            batches: tasks / work.tasks,
            audits: tasks.min(trial + sampled),
            lone_is_cold: is_cold(Layout::Alone, 1),
            batch_is_cold: is_cold(Layout::Envelope, work.tasks as usize),
        };
        self.outlook().ratio(work, prospect)
    }

    pub fn enforces(&self, layout: Layout) -> bool {
        self.profiles.enforces(self.spec, self.terms, layout)
    }

    /// The prefix of a request of so many `tasks`, if the provider may cache it.
    pub fn prefix(&self, is_enforced: bool, tasks: usize) -> Option<Prefix> {
        let may_cache = self.terms.tariff.may_discount(self.spec.shared.tokens.into());
        (may_cache && !self.terms.multiplexes && tasks > 0).then_some(if is_enforced {
            tasks as Prefix
        } else {
            UNENFORCED
        })
    }

    /// What so many `usd` can pay for.
    pub fn funds(&self, usd: f64) -> Funds {
        let (spec, Calibration { lone, batch }) = (self.spec, self.profiles.own.calibration);
        let (once, each) = spec.schema_tokens;
        let schema = if self.enforces(Layout::Envelope) {
            once + each * f64::from(spec.max_tasks)
        } else {
            0.0
        };
        let unforeseen =
            |it: Sample| it.used.input - spec.lone_frame.total() - it.work.text.total();
        let more_input = schema.max(unforeseen(lone)).max(unforeseen(batch));
        Funds { usd, price: self.terms.tariff.price, more_input }
    }

    /// What a task has cost when it was last asked in a batch, or else alone, less any audit.
    pub fn usual_usd(&self, is_batched: bool) -> Option<f64> {
        let Calibration { lone, batch } = self.profiles.own.calibration;
        let Sample { work, used, .. } =
            Some(if is_batched { batch } else { lone }).filter(|it| !it.is_empty())?;
        Some(used.usd(self.terms.tariff.price?) / work.tasks)
    }

    /// The batch sizes for a guarantee to try on so many `tasks`, each of about so many `tokens`.
    pub fn plans(&self, tasks: usize, tokens: f64) -> Vec<Plan> {
        let (spec, profile) = (self.spec, &self.profiles.own);
        let largest = match spec.layout(self.terms) {
            Layout::Envelope => profile.batch_limit(spec).min(profile.audit.limit()),
            _ => 1,
        };
        let ratio = |size: u32| match spec.mode {
            Mode::Auto => {
                let work = self.work(size as usize, f64::from(size) * tokens, None);
                self.ratio(work, Horizon { tasks: Some(tasks), has_trial: false })
            }
            // Whoever insists on batches counts requests.
            _ => 1.0 / f64::from(size),
        };
        guarantee::sizes(largest).map(|size| Plan { size, ratio: ratio(size) }).collect()
    }

    /// What is saved on a task of so many `tokens` that takes an `answer` from a batch of this size:
    /// what asking it again in the same way would have taken.
    pub fn repeat(&self, tokens: u32, answer: &str, batch_size: Option<u32>) -> Bill {
        let text = Estimate::exactly(tokens.into());
        let one = Work { tasks: 1.0, text, answers: Estimate::of(answer) };
        let used = match batch_size.map(f64::from) {
            Some(size) if size > 1.0 && self.spec.layout(self.terms) == Layout::Envelope => {
                self.outlook().consolidated(one.times(size)).times(1.0 / size)
            }
            _ => self.outlook().alone(one),
        };
        Bill::of_repeat(used, self.terms.tariff.price)
    }
}
