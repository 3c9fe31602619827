//! Makes a job of what a caller asks for, and fills it in from the configuration.

use std::sync::Arc;

use llm_batcher_base::config::{Batching, Mode, ProviderKind, Tier};
use llm_batcher_base::time::{Millis, now};
use serde_json::json;

use super::PromptFn;
use super::checks::check_length;
use crate::api_call::ApiCall;
use crate::consolidation::envelope::mentions_envelope;
use crate::consolidation::form;
use crate::digest::{digest, random_name};
use crate::policy::packing::Size;
use crate::policy::terms::Terms;
use crate::provider::{Endpoint, measure};
use crate::queue::admit::{
    CALIBRATING_TASKS, Freshness, Idempotency, NewJob, NewTask, is_calibrated,
};
use crate::queue::job::{Ownership, PromptSource};
use crate::queue::memo::{self, Memos};
use crate::setup::{DEFAULT_COMPANY, Setup};
use crate::spec::{Spec, SpecBody};
use crate::task::{DEFAULT_PRIORITY, Error, Options};

/// A prompt that is yet to be rendered is guessed small. The batch is corrected once it is known,
/// whereas too large a guess could fail a task that fits.
pub(super) const UNRENDERED: Size = Size { tokens: 16, characters: 64 };

/// The tasks of one call.
pub struct Submission {
    pub options: Options,
    pub prompt_source: PromptSource,
    pub entries: Vec<Entry>,
    /// The argument that the entries came from, for refusals.
    pub argument: &'static str,
    pub idempotency_key: Option<String>,
    /// A closure or a listener makes it [`Ownership::Attended`], whatever this says.
    pub ownership: Ownership,
    pub reuse: Reuse,
    /// Equal prompts are asked once. They must not be templates.
    pub dedupe: bool,
    /// The share of the answers that must equal asking alone.
    pub guarantee: Option<f64>,
    /// The job is paused before it would spend more.
    pub max_cost_usd: Option<f64>,
    /// The tasks repeat others, to be compared with them. They count as tokens spent, not as tasks.
    pub is_comparison: bool,
    /// Lists of jobs show it even if all goes well. Single prompts and calls would crowd them.
    pub is_listed: bool,
    pub closure: Option<PromptFn>,
    /// Its one task stands for this, and needs a listener.
    pub call: Option<ApiCall>,
}

/// Whether answers are remembered one for each task, for a later run of the same file.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reuse {
    Never,
    /// Everything is asked, and remembered.
    Remember,
    /// Only what has not been remembered is asked.
    Recall,
}

/// One task's input, which its job's [`PromptSource`] gives meaning.
#[derive(Debug, Clone, Default)]
pub struct Entry {
    pub input: String,
    pub label: Option<String>,
    /// Its row has nothing to ask about. It keeps its place, and its input is ignored.
    pub is_skipped: bool,
}

impl Entry {
    pub fn new(input: String) -> Self {
        Self { input, ..Self::default() }
    }
}

impl Submission {
    pub fn new(
        options: Options,
        prompt_source: PromptSource,
        argument: &'static str,
        entries: Vec<Entry>,
    ) -> Self {
        Self {
            options,
            prompt_source,
            entries,
            argument,
            idempotency_key: None,
            ownership: Ownership::Shared,
            reuse: Reuse::Never,
            dedupe: false,
            guarantee: None,
            max_cost_usd: None,
            is_comparison: false,
            is_listed: true,
            closure: None,
            call: None,
        }
    }

    /// Of one prompt, which is no job to its caller.
    pub fn single(options: Options, prompt_source: PromptSource, entry: Entry) -> Self {
        Self { is_listed: false, ..Self::new(options, prompt_source, "prompt", vec![entry]) }
    }

    pub(crate) fn check(mut self, setup: &Setup) -> Result<NewJob, Error> {
        self.check_options(setup)?;
        self.check_count(setup)?;
        self.check_entries(setup)?;
        let (usual_label, raw_size) = (self.options.label.clone(), self.measure_raw(setup)?);
        let (job, entries, mut memos) = self.into_parts(setup)?;
        if let Some(size) = raw_size {
            let task = |Entry { input, .. }| NewTask { size, input, ..NewTask::default() };
            return Ok(NewJob { tasks: Arc::new(entries.into_iter().map(task).collect()), ..job });
        }
        let (is_plain, consolidates) =
            (job.source == PromptSource::Prompts, job.spec.mode != Mode::Separate);
        let task = |(index, Entry { input, label, is_skipped })| {
            // A call's answer also depends on its earlier turns, its settings and its cap, so nobody reuses it.
            let named = (is_plain && !is_skipped && job.spec.call.is_none())
                .then(|| memos.name(index, memo::of(&job.question, &input)));
            NewTask {
                size: if is_plain { Size::of(&input) } else { UNRENDERED },
                alone: consolidates && is_plain && mentions_envelope(&input),
                label: label.or_else(|| usual_label.clone()),
                is_skipped,
                input,
                ..named.unwrap_or_default()
            }
        };
        Ok(NewJob { tasks: Arc::new(entries.into_iter().enumerate().map(task).collect()), ..job })
    }

    /// The size of its body, if it is a raw call. What else that demands goes into the call.
    fn measure_raw(&mut self, setup: &Setup) -> Result<Option<Size>, Error> {
        let Some(ApiCall::Raw(raw)) = &mut self.call else { return Ok(None) };
        let model = &setup.endpoints.get(self.options.provider.as_deref())?.model;
        let (size, demands) = measure::call(&self.entries[0].input, model);
        check_length(self.argument, size.characters as usize, setup)?;
        raw.demands = demands;
        Ok(Some(size))
    }

    /// The job without its tasks, for a forecast that makes those from the entries.
    pub(super) fn outline(self, setup: &Setup) -> Result<(NewJob, Vec<Entry>, Memos), Error> {
        self.check_options(setup)?;
        self.check_count(setup)?;
        self.into_parts(setup)
    }

    fn into_parts(self, setup: &Setup) -> Result<(NewJob, Vec<Entry>, Memos), Error> {
        let batching = setup.config.batching_for(self.options.group.as_deref());
        let provider = self.options.provider.as_deref().or(batching.provider.as_deref());
        let endpoint = setup.endpoints.get(provider)?;
        let terms = endpoint.terms_at(now());
        let spec = Arc::new(spec(&self, &batching, endpoint, &terms, setup)?);
        let bound = match (self.max_cost_usd, spec.daily_usd) {
            (Some(_), _) => Some(("max_cost_usd", "cannot be held to")),
            (_, usd) => usd.map(|_| ("company", "cannot be held to its `dailyUsd`")),
        };
        if let Some((argument, problem)) = bound.filter(|_| terms.tariff.price.is_none()) {
            let problem = format!(
                "{problem}, since the price of model `{}` is not known; give provider `{}` a `price` in \
                 the configuration, and that `model`",
                endpoint.model, endpoint.name
            );
            return Err(Error::argument(argument, problem));
        }
        let idempotency = self
            .idempotency_key
            .clone()
            .map(|key| Idempotency { key, fingerprint: self.fingerprint() });
        let question = self.question(&batching, endpoint, &spec);
        let is_calibrated =
            self.options.group.is_none() && is_calibrated(self.entries.len(), &spec, &terms);
        let Self {
            options, prompt_source, entries, ownership, reuse, dedupe, max_cost_usd, ..
        } = self;
        let job = NewJob {
            tasks: Arc::default(),
            key: random_name(),
            is_listed: self.is_listed && !self.is_comparison,
            window: if spec.call.is_some() {
                batching.call_window_ms()
            } else {
                batching.window_ms()
            },
            ownership,
            priority: options.priority.unwrap_or(DEFAULT_PRIORITY),
            max_tokens: options.max_tokens,
            expires_in: options
                .expires_in
                .map(|span| Millis::try_from(span.as_millis()).unwrap_or(Millis::MAX)),
            agent: options.agent,
            supersede: options.supersede,
            group: options.group,
            reuses_answers: reuse == Reuse::Recall,
            dedupes: dedupe,
            reuses_any_answer: reuse != Reuse::Remember,
            freshness: if dedupe { Freshness::Retained } else { Freshness::Any },
            question,
            max_cost_usd,
            calibrating: if is_calibrated { CALIBRATING_TASKS } else { 0 },
            company: options.company.unwrap_or(DEFAULT_COMPANY.into()),
            spec,
            source: prompt_source,
            idempotency,
        };
        Ok((job, entries, Memos::new(reuse != Reuse::Never)))
    }

    /// What decides an answer. A new key, other batch settings and the room for it do not.
    fn question(&self, batching: &Batching, endpoint: &Endpoint, spec: &Spec) -> String {
        let options = &self.options;
        // Nor does a price, which decides whether the usual mode is `auto`.
        let mode = options.mode.or(batching.mode).unwrap_or(usual_mode(endpoint, false));
        let company = options.company.as_deref().unwrap_or(DEFAULT_COMPANY);
        let Endpoint { temperature, starts_in_reasoning, reasoning_effort, extra_body, .. } =
            endpoint;
        let model = json!([temperature, starts_in_reasoning, reasoning_effort, extra_body]);
        let settings = json!([mode, spec.choices, spec.schema, model, self.guarantee]).to_string();
        digest([company, &endpoint.address(), &endpoint.model, &spec.system, &settings])
    }

    fn fingerprint(&self) -> String {
        // Without nulls, so that an option added later leaves earlier fingerprints as they are.
        let options = Options { company: None, ..self.options.clone() };
        let mut terms = json!([options, self.prompt_source]);
        terms[0]
            .as_object_mut()
            .into_iter()
            .for_each(|options| options.retain(|_, value| !value.is_null()));
        terms.sort_all_objects();
        let mut terms = terms.to_string();
        if self.dedupe || self.guarantee.or(self.max_cost_usd).is_some() {
            terms += &json!([self.dedupe, self.guarantee, self.max_cost_usd]).to_string();
        }
        digest(self.entries.iter().map(|entry| entry.input.as_str()).chain([terms.as_str()]))
    }
}

/// The mode where none is given. `is_weighed`: the price is known, and no group was asked for.
fn usual_mode(endpoint: &Endpoint, is_weighed: bool) -> Mode {
    match endpoint.kind {
        ProviderKind::LlmBatch => Mode::Separate,
        _ if is_weighed => Mode::Auto,
        _ => Mode::Consolidate,
    }
}

fn tier(submission: &Submission, batching: &Batching, endpoint: &Endpoint) -> Result<Tier, Error> {
    let (asked, is_attended) =
        (submission.options.tier, submission.ownership == Ownership::Attended);
    let has_fallback =
        submission.options.fallback_after.is_some() || batching.fallback_after_ms.is_some();
    let is_raw = matches!(submission.call, Some(ApiCall::Raw(_)));
    match asked.or(batching.tier).unwrap_or_default() {
        _ if submission.is_comparison || is_raw => Ok(Tier::Standard),
        Tier::Batch if is_attended && asked.is_none() => Ok(Tier::Standard),
        Tier::Batch if is_attended => Err(Error::argument(
            "tier",
            "`batch` can take a day, so it has no stream and no closure; use `flex`",
        )),
        tier if endpoint.has(tier) => Ok(tier),
        Tier::Flex if endpoint.model_lacks_flex && has_fallback => Ok(Tier::Standard),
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

fn spec(
    submission: &Submission,
    batching: &Batching,
    endpoint: &Endpoint,
    terms: &Terms,
    setup: &Setup,
) -> Result<Spec, Error> {
    let options = &submission.options;
    let companies = setup.companies.now();
    let company = companies.get(options.company.as_deref().unwrap_or(DEFAULT_COMPANY));
    let usual_mode = usual_mode(endpoint, terms.tariff.price.is_some() && options.group.is_none());
    let mode = options.mode.or(batching.mode).unwrap_or(usual_mode);
    // A batch of one is full at once, so its caller waits for no window.
    let is_lone_call = submission.call.is_some() && mode == Mode::Separate;
    let tier = tier(submission, batching, endpoint)?;
    let spec = Spec::new(SpecBody {
        provider: endpoint.name.clone(),
        pool: endpoint.pool.clone(),
        route: setup.route(endpoint, &submission.prompt_source),
        mode,
        model: endpoint.model_key(),
        choices: options.choices.clone(),
        schema: options.schema.as_ref().map(form::unwrap).transpose()?,
        max_tasks: if is_lone_call { 1 } else { batching.max_tasks() },
        max_attempts: batching.max_attempts(),
        audit_every: batching.audit_every(),
        min_agreement: batching.min_agreement(),
        is_comparison: submission.is_comparison,
        weight: company.and_then(|company| company.weight).unwrap_or(1.0),
        daily_tokens: company.and_then(|company| company.daily_tokens),
        daily_usd: company.and_then(|company| company.daily_usd),
        tenant: setup.tenant.clone(),
        system: options.system.as_ref().or(batching.system.as_ref()).cloned().unwrap_or_default(),
        guarantee: submission.guarantee,
        call: submission.call.clone(),
        tier,
        chosen_model: setup.model.clone(),
        fallback_after: (options.fallback_after.map(|span| span.as_millis()))
            .or(batching.fallback_after_ms.map(u128::from))
            .filter(|_| !tier.is_standard())
            .map(|span| span.min(u32::MAX.into()) as Millis),
    })?;
    if spec.guarantee.is_some() && !spec.constraint.is_comparable() {
        let problem = "needs answers that can be compared exactly, which free text cannot; give \
                       `choices`, or a `schema` with an enum, a boolean or a number";
        return Err(Error::argument("guarantee", problem));
    }
    Ok(spec)
}
