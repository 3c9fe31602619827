//! Makes a job of what a caller asks for, and fills it in from the configuration.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::{Batching, JobSettings, Mode, Tier};
use llm_batcher_base::time::{Millis, now};
use serde_json::json;

use super::checks::check_length;
use super::{PromptFn, resolve};
use crate::api_call::ApiCall;
use crate::attachment::{self, Attachment};
use crate::consolidation::envelope::mentions_envelope;
use crate::digest::{digest, random_name};
use crate::failure::{Code, TaskFailure};
use crate::policy::packing::Size;
use crate::policy::spending::Demands;
use crate::provider::measure;
use crate::queue::admit::{
    CALIBRATING_TASKS, Freshness, Idempotency, NewJob, NewTask, OpenCall, needs_calibration,
};
use crate::queue::cache_key::{self, CacheKeys};
use crate::queue::job::{Ownership, PromptSource};
use crate::setup::{DEFAULT_COMPANY, Setup};
use crate::task::Error;

/// A prompt that is yet to be rendered is guessed small. The batch is corrected once it is known,
/// whereas too large a guess could fail a task that fits.
pub(super) const UNRENDERED: Size = Size { tokens: 16, characters: 64 };

/// The tasks of one call.
pub struct Submission {
    pub settings: JobSettings,
    pub prompt_source: PromptSource,
    /// The fixed text of its template, which no quote may be taken from.
    pub boilerplate: Vec<String>,
    pub entries: Vec<Entry>,
    /// The argument that the entries came from, for refusals.
    pub argument: &'static str,
    /// For the entries that have none of their own.
    pub label: Option<String>,
    pub agent: Option<String>,
    /// It replaces the task of its `agent` that still waits in the group.
    pub supersede: bool,
    pub idempotency_key: Option<String>,
    /// Kept with the job, for [`Engine::origin`](super::Engine::origin).
    pub origin: Option<serde_json::Value>,
    /// How long its caller waits, if that sends it again when the reply is lost. See [`Engine::close_call`](super::Engine::close_call).
    pub resendable_for: Option<Millis>,
    /// A closure or a listener makes it [`Ownership::Attended`], whatever this says.
    pub ownership: Ownership,
    pub reuse: Reuse,
    /// The tasks repeat others, to be compared with them. They count as tokens spent, not as tasks.
    pub is_comparison: bool,
    /// Lists of jobs show it even if all goes well. Single prompts and calls would crowd them.
    pub is_listed: bool,
    pub closure: Option<PromptFn>,
    /// The API call that each of its tasks stands for. It needs a listener, unless it is of a `run`.
    pub call: Option<ApiCall>,
    /// The same call in the terms of each fallback that can take it.
    pub at_fallbacks: Vec<Submission>,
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
    pub attachments: Vec<Attachment>,
    /// In place of its job's.
    pub max_tokens: Option<u32>,
    /// Its row has nothing to ask about, or has a `fault` to fail with. It keeps its place, and its input is ignored.
    pub is_skipped: bool,
    pub fault: Option<TaskFailure>,
}

impl Entry {
    pub fn new(input: String) -> Self {
        Self { input, ..Self::default() }
    }
}

impl Submission {
    pub fn new(
        settings: JobSettings,
        prompt_source: PromptSource,
        argument: &'static str,
        entries: Vec<Entry>,
    ) -> Self {
        Self {
            settings,
            boilerplate: prompt_source.boilerplate(),
            prompt_source,
            entries,
            argument,
            label: None,
            agent: None,
            supersede: false,
            idempotency_key: None,
            origin: None,
            resendable_for: None,
            ownership: Ownership::Shared,
            reuse: Reuse::Never,
            is_comparison: false,
            is_listed: true,
            closure: None,
            call: None,
            at_fallbacks: Vec::new(),
        }
    }

    /// A submission of one prompt, which lists of jobs leave out unless it fails.
    pub fn single(settings: JobSettings, prompt_source: PromptSource, entry: Entry) -> Self {
        Self { is_listed: false, ..Self::new(settings, prompt_source, "prompt", vec![entry]) }
    }

    /// Validates it, resolves its settings and builds its tasks.
    pub(crate) fn into_job(mut self, setup: &Setup) -> Result<NewJob, Error> {
        self.check_settings(setup)?;
        self.check_count(setup)?;
        self.check_entries(setup)?;
        let (usual_label, raw_sizes) = (self.label.clone(), self.measure_raw(setup)?);
        for other in &mut self.at_fallbacks {
            other.measure_raw(setup)?;
        }
        let (job, entries, mut cache_keys) = self.into_parts(setup)?;
        let (is_plain, consolidates) =
            (job.prompt_source == PromptSource::Prompts, job.spec.mode != Mode::Separate);
        let task = |(index, Entry { input, label, attachments, max_tokens, is_skipped, fault })| {
            let raw_size: Option<Size> = raw_sizes.get(index).copied();
            let key = || {
                // A body that was translated does not hold its cap.
                let question = max_tokens.map(|cap| format!("{}/{cap}", job.question));
                cache_key::attached(
                    cache_key::of(question.as_ref().unwrap_or(&job.question), &input),
                    &attachments,
                )
            };
            // A live call's answer also depends on its earlier turns and its settings, so nobody reuses it.
            let keyed = (is_plain && !is_skipped && !job.spec.is_live_call())
                .then(|| cache_keys.name(index, key()));
            let attached = attachment::size(&attachments, &job.spec.destination.model_name);
            NewTask {
                size: match raw_size {
                    Some(size) => size,
                    None if is_plain => [Size::of(&input), attached].into_iter().sum(),
                    None => UNRENDERED,
                },
                estimate: raw_size.map(|size| size.tokens.into()),
                max_tokens,
                alone: consolidates && is_plain && mentions_envelope(&input)
                    || !attachments.is_empty(),
                attachments,
                fault,
                label: label.or_else(|| usual_label.clone()),
                is_skipped,
                input,
                ..keyed.unwrap_or_default()
            }
        };
        Ok(NewJob { tasks: Arc::new(entries.into_iter().enumerate().map(task).collect()), ..job })
    }

    pub(super) fn keeps_calls(&self) -> bool {
        self.call.is_some() && self.ownership == Ownership::Foreground
    }

    /// The size of each body, if its calls are raw. Also records the extra costs of the dearest in their `demands`.
    fn measure_raw(&mut self, setup: &Setup) -> Result<Vec<Size>, Error> {
        let keeps_calls = self.keeps_calls();
        let Some(ApiCall::Raw(raw)) = &mut self.call else { return Ok(Vec::new()) };
        let (model, mut sizes) =
            (&setup.endpoints.get(self.settings.provider.as_deref())?.model, Vec::new());
        for entry in &mut self.entries {
            let (size, demands) = measure::call(&entry.input, model);
            match check_length(self.argument, size.characters as usize, setup) {
                Err(error) if keeps_calls => {
                    entry.is_skipped = true;
                    entry.fault = Some(Code::TooLarge.because(error));
                }
                checked => checked?,
            }
            let picture_tokens = demands.picture_tokens.max(raw.demands.picture_tokens);
            raw.demands = Demands { picture_tokens, ..raw.demands.and(demands) };
            sizes.push(size);
        }
        Ok(sizes)
    }

    /// The job without its tasks, for a forecast that makes those from the entries.
    pub(super) fn outline(self, setup: &Setup) -> Result<(NewJob, Vec<Entry>, CacheKeys), Error> {
        self.check_settings(setup)?;
        self.check_count(setup)?;
        self.into_parts(setup)
    }

    fn into_parts(mut self, setup: &Setup) -> Result<(NewJob, Vec<Entry>, CacheKeys), Error> {
        let key = self.idempotency_key.take();
        let idempotency = key.map(|key| Idempotency { key, fingerprint: self.fingerprint() });
        let open_call = self.resendable_for.map(|wait| {
            let rest = json!([self.settings.company, setup.tenant, self.origin]).to_string();
            OpenCall { digest: digest([self.fingerprint().as_str(), &rest]), wait }
        });
        let batching = setup.config.batching_for(self.settings.group.as_deref());
        let settings = self.resolved_settings(&batching);
        let endpoint = setup.endpoints.get(settings.provider.as_deref())?;
        let terms = endpoint.terms_at(now());
        let spec = Arc::new(resolve::spec(&self, &settings, &batching, endpoint, setup)?);
        let needs_calibration =
            settings.group.is_none() && needs_calibration(self.entries.len(), &spec, &terms);
        let job = NewJob {
            tasks: Arc::default(),
            key: random_name(),
            company: settings.company.clone().unwrap_or(DEFAULT_COMPANY.into()),
            is_listed: self.is_listed && !self.is_comparison,
            window: if self.call.is_some() {
                batching.call_window_ms()
            } else {
                batching.window_ms()
            },
            ownership: self.ownership,
            agent: self.agent,
            supersede: self.supersede,
            resumes_earlier_runs: self.reuse == Reuse::Recall,
            may_dedupe_with_earlier: self.reuse != Reuse::Remember,
            freshness: if settings.dedupe { Freshness::Retained } else { Freshness::Any },
            question: resolve::question(&settings, endpoint, &spec),
            calibrating: if needs_calibration { CALIBRATING_TASKS } else { 0 },
            prompt_source: self.prompt_source,
            idempotency,
            origin: self.origin.map(Arc::new),
            open_call,
            settings,
            spec,
        };
        Ok((job, self.entries, CacheKeys::new(self.reuse != Reuse::Never)))
    }

    fn resolved_settings(&self, batching: &Batching) -> JobSettings {
        let mut settings = self.settings.clone().or(batching);
        // A caller who waits on a stream does not take a group's Batch API.
        if self.ownership == Ownership::Attended && settings.tier == Some(Tier::Batch) {
            settings.tier = self.settings.tier;
        }
        settings
    }

    /// A digest of what the call asks for. Jobs are stored with it and a digest cannot be migrated, so the
    /// settings named here keep their places and their spelling.
    fn fingerprint(&self) -> String {
        let mut settings = JobSettings { company: None, ..self.settings.clone() };
        let last = json!([
            take(&mut settings.dedupe),
            settings.guarantee.take(),
            settings.max_cost_usd.take()
        ]);
        let first = json!({
            "fallback_after": settings.fallback_after_ms.take().map(Duration::from_millis),
            "expires_in": settings.expires_in_ms.take().map(Duration::from_millis),
            "label": self.label,
            "agent": self.agent,
            "supersede": self.supersede,
        });
        let mut terms = json!([settings, self.prompt_source]);
        for (name, value) in first.as_object().into_iter().flatten().filter(|(_, it)| !it.is_null())
        {
            terms[0][name] = value.clone();
        }
        terms.sort_all_objects();
        let terms = if last == json!([false, null, null]) {
            terms.to_string()
        } else {
            format!("{terms}{last}")
        };
        let attached =
            self.entries.iter().flat_map(|entry| &entry.attachments).map(|it| it.digest.as_str());
        digest(
            self.entries
                .iter()
                .map(|entry| entry.input.as_str())
                .chain(attached)
                .chain([terms.as_str()]),
        )
    }
}
