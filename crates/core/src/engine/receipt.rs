//! Gathers what a provider says that it bills for a request, and estimates what it leaves unsaid.

use llm_batcher_base::config::{Price, Tier};
use llm_batcher_base::time::now;

use crate::operations::lease::Lease;
use crate::policy::credits::Report;
use crate::policy::spending::Service;
use crate::policy::usage::{PriceList, Usage};
use crate::provider::{Class, Extras, Failure, ModelRun, Piece};
use crate::queue::settle::Settlement;

/// Gives an unlisted model's stated cost a split between input and output, for the savings.
const USUAL_OUTPUT_FACTOR: f64 = 4.0;

#[derive(Debug, Default)]
pub(super) struct Receipt {
    pub accepted: bool,
    pub usage: Option<Usage>,
    pub report: Report,
    service: Option<Service>,
    extras: Extras,
}

/// Our own estimates of an exchange, in tokens.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Seen {
    pub sent: f64,
    pub received: f64,
    /// The reply reached its end, so any usage is final.
    pub has_ended: bool,
    /// We closed the connection, and the provider may have gone on.
    pub hung_up: bool,
}

/// Whether we ended a call that came to this `result`, which is `None` if nobody wanted the reply.
pub(super) fn hung_up(result: Option<&Result<(), Failure>>) -> bool {
    match result {
        Some(Ok(())) => false,
        Some(Err(failure)) => matches!(failure.class, Class::Timeout | Class::Idle),
        None => true,
    }
}

impl Receipt {
    pub fn take(&mut self, piece: &Piece) {
        match piece {
            Piece::Accepted => self.accepted = true,
            Piece::Limits(report) => self.report.extend(report.clone()),
            Piece::Usage(usage) => self.usage = Some(*usage),
            Piece::Extras(extras) => self.extras = extras.clone(),
            Piece::Service(service) => self.service = Some(*service),
            _ => {}
        }
    }

    /// A settlement of the request of `lease` that has its usage and prices, and nothing of its tasks.
    pub fn settlement(&self, lease: &Lease, seen: Seen) -> Settlement {
        // A stream that has begun stops when it is hung up on. Any other reply is written to its end.
        let is_presumed = seen.hung_up && seen.received == 0.0 && !seen.has_ended;
        let used = self.used(lease.request.expected, seen, is_presumed);
        let tier = match self.service {
            _ if lease.request.tier == Tier::Batch => Tier::Batch,
            Some(Service::Flex) => Tier::Flex,
            // The end of the reply, which may name the tier, was never read.
            None if is_presumed || seen.hung_up && self.usage.is_none() => lease.request.tier,
            _ => Tier::Standard,
        };
        let mut settlement = Settlement {
            used,
            reported: self.usage.is_some() && !is_presumed,
            is_presumed,
            prices: lease.prices,
            discount: lease.endpoint.discount(tier),
            report: self.report.clone(),
            jitter: fastrand::f64(),
            ..Settlement::default()
        };
        if let Some(used) = used {
            self.price(lease, used, &mut settlement);
        }
        settlement
    }

    fn used(&self, expected: Usage, seen: Seen, is_presumed: bool) -> Option<Usage> {
        let used = match self.usage {
            Some(usage) if seen.has_ended => return Some(usage),
            Some(usage) => usage,
            None if seen.hung_up => Usage { output: 0.0, reasoning: 0.0, ..expected },
            None if self.accepted => Usage { input: seen.sent, ..Usage::default() },
            None => return None,
        };
        let output = if is_presumed { expected.output } else { seen.received.floor() };
        Some(Usage { output: used.output.max(output), ..used })
    }

    /// Gives `settlement` the price at which `used` was billed, and what came on top.
    fn price(&self, lease: &Lease, used: Usage, settlement: &mut Settlement) {
        let (endpoint, runs, share_paid) =
            (&lease.endpoint, &self.extras.runs, 1.0 - settlement.discount);
        if !runs.is_empty() && settlement.reported {
            let tokens: f64 = runs.iter().map(|run| run.usage.tokens()).sum();
            settlement.extra.tokens = (tokens - used.tokens()).max(0.0);
        }
        let mut listed = lease.prices.price.filter(|price| used.usd(*price) > 0.0);
        if lease.request.tier == Tier::Batch && !endpoint.discounts_cache_in_batches() {
            listed = listed.map(|price| Price { cached_input: None, ..price });
        }
        let (price, factor) = match (self.extras.stated_usd, listed) {
            (Some(usd), _) => {
                let usual = Price { input: 1.0, output: USUAL_OUTPUT_FACTOR, ..Price::default() };
                let price = listed.unwrap_or(usual);
                (price, usd / share_paid / used.usd(price))
            }
            (None, Some(price)) => {
                let factor = match self.service {
                    _ if lease.request.tier == Tier::Batch => 1.0,
                    Some(service) => service.premium(price),
                    None => lease.request.premium.max(1.0),
                };
                let run_usd = |run: &ModelRun| {
                    let other =
                        run.model.as_ref().and_then(|model| endpoint.price_of_other(model, now()));
                    other.map_or(factor * run.usd(price), |other| run.usd(other))
                };
                if !runs.is_empty() && settlement.reported {
                    let usd: f64 = runs.iter().map(run_usd).sum();
                    settlement.extra.usd = share_paid * (usd - factor * used.usd(price));
                }
                settlement.extra.usd += self.fees_usd(lease, price);
                (price, factor)
            }
            (None, None) => return,
        };
        settlement.prices = PriceList { price: Some(price.times(factor)), ..lease.prices };
        // What a caller asked for itself says nothing of other requests.
        let is_typical =
            lease.spec.raw().is_none_or(|raw| raw.demands.is_plain()) && settlement.discount == 0.0;
        if settlement.reported && listed.is_some() && is_typical {
            let served = self.service.unwrap_or_default().premium(price);
            settlement.premium =
                Some(if self.extras.stated_usd.is_some() { factor } else { served });
        }
    }

    fn fees_usd(&self, lease: &Lease, price: Price) -> f64 {
        // OpenAI's search models bill one search a request, and do not report it.
        let unreported = if lease.endpoint.model.contains("-search-") { 1.0 } else { 0.0 };
        let web_searches = self.extras.web_searches.max(unreported);
        Extras { web_searches, ..self.extras.clone() }.fees_usd(price)
    }
}
