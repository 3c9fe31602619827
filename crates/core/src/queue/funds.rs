//! Holds requests to their job's cap and their company's budgets.

use llm_batcher_base::config::Tier;

use super::choose::Planner;
use super::job::Job;
use super::request::InFlight;
use super::wait::Wait;
use crate::cost::TOKENIZER_MARGIN;
use crate::policy::packing::{BatchLimits, Packed};
use crate::policy::spending::{Amount, Funds, Service, Unit, Unknown};
use crate::policy::tiers::DISCOUNT;

/// What a document or a tool is taken to have added to a request that was hung up on.
const UNKNOWN_INPUT: f64 = 128_000.0;

impl Planner<'_> {
    /// `limits` with what is left for `job`, if nothing in flight took any of it.
    pub(super) fn with_funds(&self, job: &Job, limits: BatchLimits) -> BatchLimits {
        let (worst, today) = (self.cost_model().worst_case(), self.accounts.today);
        let funds = |unit, left| Funds { unit, left, reserved: 0.0, worst };
        BatchLimits {
            daily_tokens_left: self.daily_tokens.map(|all| {
                funds(Unit::Tokens, all as f64 - today.tokens - today.unconfirmed_tokens)
            }),
            daily_usd_left: self
                .daily_usd
                .map(|all| funds(Unit::Usd, all - today.usd - today.unconfirmed_usd)),
            job_usd_left: job
                .cost_cap
                .map(|cap| funds(Unit::Usd, cap.usd - cap.spent - cap.unconfirmed)),
            ..limits
        }
    }

    /// What `pack` makes of `limits`, unless that depends on how requests in flight end.
    pub(super) fn pack_or_wait_for_funds<T: PartialEq>(
        &self,
        job: &Job,
        mut limits: BatchLimits,
        pack: impl Fn(&BatchLimits) -> T,
    ) -> Result<T, Wait> {
        let at_best = pack(&limits);
        let reserve = |funds: &mut Funds, draws_on_them: &dyn Fn(&InFlight) -> bool| {
            let held = self.in_flight.iter().filter(|it| draws_on_them(it)).map(|it| it.reserved);
            funds.reserved =
                held.map(|it| if funds.unit == Unit::Usd { it.usd } else { it.tokens }).sum();
        };
        if limits.daily_tokens_left.or(limits.daily_usd_left).is_some() {
            for funds in limits.daily_tokens_left.iter_mut().chain(&mut limits.daily_usd_left) {
                reserve(funds, &|it| it.company == self.accounts.company.company);
            }
            if pack(&limits) != at_best {
                return Err(Wait::DailyBudget);
            }
        }
        if let Some(funds) = &mut limits.job_usd_left {
            reserve(funds, &|it| it.job == job.id);
            if pack(&limits) != at_best {
                return Err(Wait::JobCap);
            }
        }
        Ok(at_best)
    }

    /// What a request holds while it is in flight. It allows for all that we may have misjudged, so that
    /// only the last request to leave can pass a limit. Holding too much merely makes others wait.
    pub(super) fn reservation(&self, job: &Job, packed: &Packed, tier: Tier) -> Amount {
        let (cost_model, worst) = (self.cost_model(), self.cost_model().worst_case());
        // A provider's batch holds it for a day, so there we trust a count that has been seen.
        let is_trusted = tier == Tier::Batch && cost_model.seen_frame().is_some();
        let input = packed.cost.input * if is_trusted { 1.0 } else { TOKENIZER_MARGIN };
        let most = worst.with_unknown(input, packed.cap.total, self.terms.context_tokens);
        let factor = match (tier, self.terms.prices.price) {
            (Tier::Batch, _) => (1.0 - DISCOUNT) / cost_model.premium(Tier::Standard),
            // Only a reply shows the project's default tier.
            (Tier::Standard, Some(price)) if self.profiles.model.premium.is_none() => {
                (Service::Priority.premium(price) / cost_model.premium(Tier::Standard)).max(1.0)
            }
            // A flex request may be served, and billed, as a standard one.
            _ => 1.0,
        };
        self.if_limited(job, Amount { usd: most.usd * factor, ..most })
    }

    /// What a request takes of the funds if it is hung up on, or a caller who always does that could spend
    /// without end. Nothing if others like it have shown what it will use: then its estimate is enough.
    pub(super) fn at_most(&self, job: &Job, packed: &Packed) -> Amount {
        let (cost_model, worst) = (self.cost_model(), self.cost_model().worst_case());
        let unknown = match worst.demands.unknown {
            Unknown::Nothing
                if self.spec.instructions.call.is_none() && cost_model.seen_frame().is_some() =>
            {
                return Amount::default();
            }
            Unknown::Nothing => 0.0,
            Unknown::Input | Unknown::Tools => UNKNOWN_INPUT.min(self.terms.context_tokens.into()),
        };
        let cap = if packed.cap.is_bound {
            packed.cap.total
        } else {
            packed.cap.total.min(self.terms.max_output_tokens)
        };
        self.if_limited(job, worst.of(packed.cost.input.max(unknown), cap))
    }

    /// The parts of `amount` that any limit counts.
    fn if_limited(&self, job: &Job, amount: Amount) -> Amount {
        let counts_usd =
            (job.cost_cap.is_some() || self.daily_usd.is_some()) && amount.usd.is_finite();
        Amount {
            tokens: if self.daily_tokens.is_some() { amount.tokens } else { 0.0 },
            usd: if counts_usd { amount.usd } else { 0.0 },
        }
    }
}
