//! Decides how a submission's tasks are to be asked, from its settings and its provider.

use llm_batcher_base::api::Api;
use llm_batcher_base::config::{Batching, JobSettings, Mode, Tier};
use llm_batcher_base::time::{Millis, now};
use serde_json::json;

use super::Submission;
use crate::api_call::ApiCall;
use crate::consolidation::form;
use crate::consolidation::quotes::Quotes;
use crate::digest::digest;
use crate::provider::Endpoint;
use crate::queue::job::Ownership;
use crate::setup::{DEFAULT_COMPANY, Setup};
use crate::spec::{Cheaper, Fallback, Search};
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
    let has_attachments = submission.entries.iter().any(|entry| !entry.attachments.is_empty());
    let spec = Spec::new(SpecBody {
        instructions: instructions(submission, settings)?,
        destination: Destination {
            chosen_model: setup.model.clone(),
            ..setup
                .destination(endpoint, has_attachments || submission.prompt_source.may_read_files())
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
        search: search(settings, batching, endpoint, tier, setup)?,
        fallbacks: fallbacks(submission, settings, endpoint, tier, setup)?,
        is_comparison: submission.is_comparison,
        has_attachments,
        keeps_calls: submission.keeps_calls(),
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
    if spec.search.learns && !spec.labels.is_whole {
        let problem = "needs `choices`, or fields that are each one choice or yes-no; leave it out, or ask for the \
            other fields in another job";
        return Err(Error::argument("learn", problem));
    }
    if spec.search.learns && submission.prompt_source.may_read_files() {
        let problem = "learns from the tasks before they are rendered, so it would not see the files that they read; \
            add `dedupe`, which renders them first";
        return Err(Error::argument("learn", problem));
    }
    require_price(settings, &spec, endpoint)?;
    for cheaper in &spec.search.cheaper {
        require_price(settings, &spec, setup.endpoints.get(Some(&cheaper.destination.provider))?)?;
    }
    Ok(spec)
}

fn search(
    settings: &JobSettings,
    batching: &Batching,
    own: &Endpoint,
    tier: Tier,
    setup: &Setup,
) -> Result<Search, Error> {
    if settings.guarantee.is_none() {
        return Ok(Search::default());
    }
    let mut cheaper: Vec<Cheaper> = Vec::new();
    for name in settings.cheaper.iter().flatten() {
        let one = setup.cheaper(name, tier)?;
        if one.destination.provider == own.name {
            let problem =
                format!("names `{}`, which is the job's own provider; name another", own.name);
            return Err(Error::argument("cheaper", problem));
        }
        if !cheaper.contains(&one) {
            cheaper.push(one);
        }
    }
    Ok(Search { largest_batch: batching.largest_batch(), cheaper, learns: settings.learn })
}

/// Those of the fallbacks of `own` that can take the job.
fn fallbacks(
    submission: &Submission,
    settings: &JobSettings,
    own: &Endpoint,
    tier: Tier,
    setup: &Setup,
) -> Result<Vec<Fallback>, Error> {
    // A guarantee and a comparison are about one model, and a provider's batch may take a day anyway.
    if settings.guarantee.is_some() || submission.is_comparison || tier == Tier::Batch {
        return Ok(Vec::new());
    }
    let (companies, mut fallbacks) = (setup.companies.now(), Vec::new());
    let company = companies.get(settings.company.as_deref().unwrap_or(DEFAULT_COMPANY));
    let needs_price =
        settings.max_cost_usd.is_some() || company.is_some_and(|it| it.daily_usd.is_some());
    for other in setup.fallbacks(own).take(u8::MAX.into()) {
        let rewritten = submission
            .at_fallbacks
            .iter()
            .find(|it| it.settings.provider.as_ref() == Some(&other.name));
        let can_take = match &submission.call {
            None => true,
            // Two models' vectors cannot be compared.
            Some(ApiCall::Raw(raw)) if raw.api == Api::Embeddings && other.model != own.model => {
                false
            }
            Some(_) if submission.keeps_calls() => {
                rewritten.is_some()
                    || (other.api(), other.responses_api) == (own.api(), own.responses_api)
            }
            Some(_) => rewritten.is_some(),
        };
        if can_take && (!needs_price || other.terms_at(now()).prices.price.is_some()) {
            let Cheaper { destination, tier } = setup.cheaper(&other.name, tier)?;
            let instructions = rewritten.map(|it| instructions(it, &it.settings)).transpose()?;
            fallbacks.push(Fallback { destination, tier, instructions });
        }
    }
    Ok(fallbacks)
}

fn instructions(submission: &Submission, settings: &JobSettings) -> Result<Instructions, Error> {
    let schema = settings.schema.as_ref().map(form::unwrap).transpose()?;
    let has_quotes = !Quotes::of(schema.as_ref(), &[]).is_empty();
    Ok(Instructions {
        system: settings.system.clone().unwrap_or_default(),
        choices: settings.choices.clone(),
        schema,
        call: submission.call.clone(),
        boilerplate: if has_quotes { submission.boilerplate.clone() } else { Vec::new() },
    })
}

/// A limit in dollars needs the price of every `endpoint` that the job may use.
fn require_price(settings: &JobSettings, spec: &Spec, endpoint: &Endpoint) -> Result<(), Error> {
    let (argument, problem) = match (settings.max_cost_usd, spec.daily_usd) {
        _ if endpoint.terms_at(now()).prices.price.is_some() => return Ok(()),
        (Some(_), _) => ("max_cost_usd", "cannot be held to"),
        (_, Some(_)) => ("company", "cannot be held to its `dailyUsd`"),
        _ => return Ok(()),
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
    let Instructions { system, choices, schema, call, .. } = &spec.instructions;
    let rest = json!([mode, choices, schema, model, spec.guarantee]).to_string();
    let cheaper = spec.search.cheaper.iter().map(|it| it.destination.model.as_str());
    let call = call.as_ref().filter(|_| spec.keeps_calls).map(|call| match call {
        ApiCall::Raw(raw) => raw.api.path().to_owned(),
        ApiCall::Text(context) => json!(context).to_string(),
    });
    let others = cheaper.chain(spec.search.learns.then_some("learn")).chain(call.as_deref());
    digest([company, &endpoint.address(), &endpoint.model, system, &rest].into_iter().chain(others))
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
    // A body goes as it was written, unless it can be a line of the provider's batch.
    let is_fixed = |tier| match &submission.call {
        Some(ApiCall::Raw(raw)) => {
            !(submission.keeps_calls() && tier == Tier::Batch && endpoint.api() == Some(raw.api))
        }
        _ => false,
    };
    match settings.tier.unwrap_or_default() {
        tier if submission.is_comparison || is_fixed(tier) => Ok(Tier::Standard),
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
