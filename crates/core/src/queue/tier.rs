//! Which tier a request goes at.

use llm_batcher_base::config::Tier;
use llm_batcher_base::time::Millis;

use super::choose::Planner;
use super::job::Job;
use super::request::{Phase, Purpose};
use super::wait::Wait;
use crate::policy::optional::Optional;
use crate::policy::tiers::flex_slots;

impl Planner<'_> {
    /// A test goes at the standard tier, since the rest of its job waits for it. So does any check that would
    /// hold an answer back for another day.
    pub(super) fn tier(&self, job: &Job, purpose: Purpose) -> Tier {
        if self.has_only_batch_api() {
            return Tier::Batch;
        }
        let is_check = purpose == Purpose::Audit && self.spec.tier == Tier::Batch;
        let is_late = self.fallback_at(job).is_some_and(|at| at <= self.now);
        if is_check || is_late || job.is_under_test() { Tier::Standard } else { self.spec.tier }
    }

    pub(super) fn fallback_at(&self, job: &Job) -> Option<Millis> {
        let span = self.spec.fallback_after.filter(|_| !self.has_only_batch_api())?;
        Some(job.submitted_at.saturating_add(if job.health.is_tier_refused { 0 } else { span }))
    }

    fn has_only_batch_api(&self) -> bool {
        self.spec.tier == Tier::Batch
            && self.profiles.model.omitted.contains(&Optional::LiveRequests)
    }

    pub(super) fn lacks_flex_room(&self, job: &Job) -> Option<Wait> {
        let (pool, fallback_at) = (&self.accounts.pool, self.fallback_at(job));
        if let Some(until) = pool.health.flex.pause(self.now) {
            return Some(Wait::Capacity { until: fallback_at.map_or(until, |at| at.min(until)) });
        }
        // One that is being rendered may be flex too.
        let may_be_flex = |phase| matches!(phase, Phase::Flex | Phase::Rendering(_));
        let taken =
            self.in_flight.iter().filter(|it| it.pool == pool.key && may_be_flex(it.phase)).count();
        (taken >= flex_slots(self.terms.max_concurrent)).then_some(Wait::FlexSlot { fallback_at })
    }
}
