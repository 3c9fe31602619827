//! What a provider allows and charges, as far as planning cares.

use llm_batcher_base::time::Millis;

use super::credits::Quota;
use super::spending::Demands;
use super::usage::PriceList;

#[derive(Debug, Clone, Copy)]
pub struct ProviderTerms {
    pub quota: Quota,
    pub max_concurrent: u32,
    pub context_tokens: u32,
    pub max_output_tokens: u32,
    /// How long an outage is waited out.
    pub outage_ms: Millis,
    pub prices: PriceList,
    /// What its `extraBody` and its model add to every request.
    pub demands: Demands,
    /// It takes several prompts in one request, and charges `llm-batch` credits.
    pub multiplexes: bool,
    /// It enforces JSON schemas.
    pub structured_output: bool,
    /// The most union types that an enforced schema may have.
    pub most_unions: u32,
}
