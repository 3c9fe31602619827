//! What a provider allows and charges, as far as planning cares.

use llm_batcher_base::time::Millis;

use super::credits::Quota;
use super::savings::Tariff;
use super::spending::Demands;

#[derive(Debug, Clone, Copy)]
pub struct Terms {
    pub quota: Quota,
    pub max_concurrent: u32,
    pub context_tokens: u32,
    pub max_output_tokens: u32,
    /// How long an outage is waited out.
    pub outage_ms: Millis,
    pub tariff: Tariff,
    /// What its `extraBody` and its model add to every request.
    pub demands: Demands,
    /// It takes several prompts in one request, and charges `llm-batch` credits.
    pub multiplexes: bool,
    /// It enforces JSON schemas.
    pub structured_output: bool,
}
