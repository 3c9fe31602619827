//! What a request cost and saved, and what its usage teaches of the next.

use llm_batcher_base::config::Mode;

use super::request::Request;
use super::settle::Settlement;
use super::task::Task;
use crate::cost::baseline::Lone;
use crate::cost::bill::Bill;
use crate::policy::calibration::Work;
use crate::policy::packing::Layout;
use crate::policy::tokens::Estimate;
use crate::policy::usage::Usage;
use crate::profile::Profiles;
use crate::spec::Spec;

/// The inputs to a request's bill. `tasks` are as stored before the settlement, or `None` if their rows have gone.
pub struct Billing<'a> {
    pub request: &'a Request,
    pub spec: &'a Spec,
    pub tasks: &'a [Option<Task>],
    pub settlement: &'a Settlement,
}

impl Billing<'_> {
    /// The request's bill, and what each of its withheld answers will save if it is kept.
    /// Also adds its usage to the calibration in `profiles`.
    pub fn bill(&self, profiles: &mut Profiles) -> (Bill, Bill) {
        let Settlement { estimates, prices, discount, .. } = self.settlement;
        let price = prices.price;
        let mut used = self.settlement.used.unwrap_or_default();
        if self.settlement.is_presumed {
            used = self.request.revised(used, &profiles.instructions.calibration);
        }
        let newly_answered = self.answered(|task| !is_under_audit(task));
        let against = |alone: Usage, requests: f64| {
            let bill = Bill::new(used, alone, requests, price);
            // A cheaper model saves against the job's own.
            let own = self
                .request
                .own_price
                .map_or(bill, |own| Bill::new(used, alone, requests, Some(own)));
            Bill { usd_saved: bill.usd_saved + own.usd_alone() - bill.usd_alone(), ..bill }
        };
        let mut bill = match self.request.layout {
            // Without batching there would have been no audit, and no probe.
            _ if self.spec.is_comparison || self.tasks.iter().all(is_under_audit) => {
                Bill::overhead(used, price)
            }
            Layout::Alone if self.request.answerer.is_own() => Bill::without_saving(used, price),
            Layout::Alone if newly_answered.tasks == 0.0 => Bill::overhead(used, price),
            Layout::Alone | Layout::Multiplexed => against(used, newly_answered.tasks),
            Layout::Envelope => {
                let fit = estimates.fit(used);
                if self.request.enforced && self.settlement.reported && newly_answered.tasks > 0.0 {
                    profiles.model.schema_is_free = fit.schema_is_free;
                }
                let enforces_alone = self.request.enforced && !self.spec.streams;
                let (frame, key) = self.spec.lone_extras(enforces_alone, fit.schema_is_free);
                let lone = Lone {
                    frame,
                    key,
                    sample: &profiles.instructions.calibration.lone,
                    starts_cold: self.request.starts_cold,
                    prices: *prices,
                };
                against(estimates.alone(newly_answered, used, fit, lone), newly_answered.tasks)
            }
        };
        self.calibrate(used, profiles);
        let mut withheld_saving = Bill::default();
        if self.request.withholds() {
            let cost = Bill::overhead(used, price);
            withheld_saving = (bill - cost) * (1.0 / newly_answered.tasks.max(1.0));
            bill = cost;
        }
        bill = bill.discounted(*discount).with_extra(self.settlement.extra);
        if self.settlement.is_presumed {
            bill = bill.with_unconfirmed(self.request.at_most);
        }
        (bill, withheld_saving)
    }

    /// The tasks that have an answer now, of those that are `wanted`.
    fn answered(&self, wanted: impl Fn(&Option<Task>) -> bool) -> Work {
        let Settlement { verdicts, estimates, .. } = self.settlement;
        let mut work = Work::default();
        for ((task, verdict), text) in self.tasks.iter().zip(verdicts).zip(&estimates.texts) {
            let (Ok(answer), true) = (verdict, wanted(task)) else { continue };
            // In an audit the batched answer is measured, since the baseline is later applied to such answers.
            let audit = task.as_ref().and_then(|task| task.audit.as_ref());
            let answers = Estimate::of(audit.map_or(answer, |audit| &audit.batched));
            work = work + Work { tasks: 1.0, text: *text, answers };
        }
        work
    }

    /// Adds the usage to the calibration, if every task was answered at its first attempt.
    fn calibrate(&self, used: Usage, profiles: &mut Profiles) {
        let calibration = &mut profiles.instructions.calibration;
        let (sample, is_routine) = match self.request.layout {
            Layout::Alone => (&mut calibration.lone, self.spec.mode == Mode::Separate),
            Layout::Envelope => (&mut calibration.batch, self.spec.mode == Mode::Consolidate),
            Layout::Multiplexed => return,
        };
        // In a fixed mode a full sample is enough, and each update would be a write to the store.
        if is_routine && sample.is_ample() {
            return;
        }
        // A picture's tokens say nothing of what text costs.
        if !self.settlement.attached.is_empty() {
            return;
        }
        let work = self.answered(|task| task.as_ref().is_some_and(|it| it.history.attempts == 0));
        if work.tasks > 0.0 && work.tasks as usize == self.tasks.len() {
            let reasoning = self.settlement.reasoning.map_or(used.reasoning, |spent| spent.tokens);
            if sample.is_empty() && self.spec.answer_schema.is_none() {
                profiles.model.free_answer = Some(work.of_one().answers.total());
            }
            sample.observe(work, self.spec.lone_frame.total(), Usage { reasoning, ..used });
        }
    }
}

fn is_under_audit(task: &Option<Task>) -> bool {
    task.as_ref().is_some_and(|task| task.audit.is_some())
}
