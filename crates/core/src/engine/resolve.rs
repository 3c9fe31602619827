//! Decides how a submission's tasks are to be asked, from its settings and its provider.

use llm_batcher_base::config::{Batching, JobSettings, Mode, Tier};
use llm_batcher_base::time::{Millis, now};
use serde_json::json;

use super::Submission;
use crate::api_call::ApiCall;
use crate::consolidation::form;
use crate::digest::digest;
use crate::provider::Endpoint;
use crate::queue::job::Ownership;
use crate::setup::{DEFAULT_COMPANY, Setup};
use crate::spec::{Destination, Instructions, Spec, SpecBody};
use crate::task::Error;

pub fn spec(
    submission: &Submission,
    settings: &JobSettings,
    batching: &Batching,
    endpoint: &Endpoint,
    setup: &Setup,
) -> Result<Spec, Error> {
    let companies = setup.companies.now();
    let company = companies.get(settings.company.as_deref().unwrap_or(DEFAULT_COMPANY));
    let has_price = endpoint.terms_at(now()).prices.price.is_some();
    let mode = settings.mode.unwrap_or(usual_mode(endpoint, has_price && settings.group.is_none()));
    // A batch of one is full at once, so its caller waits for no window.
    let is_lone_call = submission.call.is_some() && mode == Mode::Separate;
    let tier = tier(submission, settings, endpoint)?;
    let spec = Spec::new(SpecBody {
        instructions: Instructions {
            system: settings.system.clone().unwrap_or_default(),
            choices: settings.choices.clone(),
            schema: settings.schema.as_ref().map(form::unwrap).transpose()?,
            call: submission.call.clone(),
        },
        destination: Destination {
            chosen_model: setup.model.clone(),
            ..setup.destination(endpoint, &submission.prompt_source)
        },
        mode,
        tier,
        fallback_after: (settings.fallback_after_ms.filter(|_| !tier.is_standard()))
            .map(|span| span.min(u32::MAX.into()) as Millis),
        max_tasks: if is_lone_call { 1 } else { batching.max_tasks() },
        max_attempts: batching.max_attempts(),
        audit_every: batching.audit_every(),
        min_agreement: batching.min_agreement(),
        guarantee: settings.guarantee,
        is_comparison: submission.is_comparison,
        streams: submission.ownership == Ownership::Attended && submission.call.is_none(),
        weight: company.and_then(|company| company.weight).unwrap_or(1.0),
        daily_tokens: company.and_then(|company| company.daily_tokens),
        daily_usd: company.and_then(|company| company.daily_usd),
        tenant: setup.tenant.clone(),
    })?;
    if spec.guarantee.is_some() && spec.goal.is_none() {
        let problem = "needs answers that can be compared exactly, which free text cannot; give \
                       `choices` or a `schema`";
        return Err(Error::argument("guarantee", problem));
    }
    let (argument, problem) = match (settings.max_cost_usd, spec.daily_usd) {
        (Some(_), _) if !has_price => ("max_cost_usd", "cannot be held to"),
        (_, Some(_)) if !has_price => ("company", "cannot be held to its `dailyUsd`"),
        _ => return Ok(spec),
    };
    let problem = format!(
        "{problem}, since the price of model `{}` is not known; give provider `{}` a `price` in the \
         configuration, and that `model`",
        endpoint.model, endpoint.name
    );
    Err(Error::argument(argument, problem))
}

/// A digest of what decides an answer besides its prompt. A new key, a price, other batch settings and the room
/// for the answer do not.
pub fn question(settings: &JobSettings, endpoint: &Endpoint, spec: &Spec) -> String {
    let mode = settings.mode.unwrap_or(usual_mode(endpoint, false));
    let company = settings.company.as_deref().unwrap_or(DEFAULT_COMPANY);
    let Endpoint { temperature, starts_in_reasoning, reasoning_effort, extra_body, .. } = endpoint;
    let model = json!([temperature, starts_in_reasoning, reasoning_effort, extra_body]);
    let Instructions { system, choices, schema, .. } = &spec.instructions;
    let rest = json!([mode, choices, schema, model, spec.guarantee]).to_string();
    digest([company, &endpoint.address(), &endpoint.model, system, &rest])
}

/// The mode where none is given. `is_weighed`: the price is known, and no group was asked for.
fn usual_mode(endpoint: &Endpoint, is_weighed: bool) -> Mode {
    match (endpoint.terms.multiplexes, is_weighed) {
        (true, _) => Mode::Separate,
        (false, true) => Mode::Auto,
        (false, false) => Mode::Consolidate,
    }
}

fn tier(
    submission: &Submission,
    settings: &JobSettings,
    endpoint: &Endpoint,
) -> Result<Tier, Error> {
    let is_raw = matches!(submission.call, Some(ApiCall::Raw(_)));
    match settings.tier.unwrap_or_default() {
        _ if submission.is_comparison || is_raw => Ok(Tier::Standard),
        Tier::Batch if submission.ownership == Ownership::Attended => Err(Error::argument(
            "tier",
            "`batch` can take a day, so it has no stream and no closure; use `flex`",
        )),
        tier if endpoint.has(tier) => Ok(tier),
        Tier::Flex if endpoint.model_lacks_flex && settings.fallback_after_ms.is_some() => {
            Ok(Tier::Standard)
        }
        tier => {
            let others: Vec<_> = endpoint.tiers.iter().map(Tier::to_string).collect();
            let problem = format!(
                "`{tier}` is not offered by provider `{}` for `{}`; use {}, or if it is, list it in that provider's `tiers`",
                endpoint.name,
                endpoint.model,
                others.join(" or ")
            );
            Err(Error::argument("tier", problem))
        }
    }
}
