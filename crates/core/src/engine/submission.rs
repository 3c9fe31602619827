//! Makes a job of what a caller asks for, and fills it in from the configuration.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::{Batching, JobSettings, Mode, Tier};
use llm_batcher_base::time::now;
use serde_json::json;

use super::checks::check_length;
use super::{PromptFn, resolve};
use crate::api_call::ApiCall;
use crate::consolidation::envelope::mentions_envelope;
use crate::digest::{digest, random_name};
use crate::policy::packing::Size;
use crate::provider::measure;
use crate::queue::admit::{
    CALIBRATING_TASKS, Freshness, Idempotency, NewJob, NewTask, needs_calibration,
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
    pub entries: Vec<Entry>,
    /// The argument that the entries came from, for refusals.
    pub argument: &'static str,
    /// For the entries that have none of their own.
    pub label: Option<String>,
    pub agent: Option<String>,
    /// It replaces the task of its `agent` that still waits in the group.
    pub supersede: bool,
    pub idempotency_key: Option<String>,
    /// A closure or a listener makes it [`Ownership::Attended`], whatever this says.
    pub ownership: Ownership,
    pub reuse: Reuse,
    /// The tasks repeat others, to be compared with them. They count as tokens spent, not as tasks.
    pub is_comparison: bool,
    /// Lists of jobs show it even if all goes well. Single prompts and calls would crowd them.
    pub is_listed: bool,
    pub closure: Option<PromptFn>,
    /// The API call that its one task stands for. It needs a listener.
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
        settings: JobSettings,
        prompt_source: PromptSource,
        argument: &'static str,
        entries: Vec<Entry>,
    ) -> Self {
        Self {
            settings,
            prompt_source,
            entries,
            argument,
            label: None,
            agent: None,
            supersede: false,
            idempotency_key: None,
            ownership: Ownership::Shared,
            reuse: Reuse::Never,
            is_comparison: false,
            is_listed: true,
            closure: None,
            call: None,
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
        let (usual_label, raw_size) = (self.label.clone(), self.measure_raw(setup)?);
        let (job, entries, mut cache_keys) = self.into_parts(setup)?;
        if let Some(size) = raw_size {
            let task = |Entry { input, .. }| NewTask { size, input, ..NewTask::default() };
            return Ok(NewJob { tasks: Arc::new(entries.into_iter().map(task).collect()), ..job });
        }
        let (is_plain, consolidates) =
            (job.prompt_source == PromptSource::Prompts, job.spec.mode != Mode::Separate);
        let task = |(index, Entry { input, label, is_skipped })| {
            // A call's answer also depends on its earlier turns, its settings and its cap, so nobody reuses it.
            let named = (is_plain && !is_skipped && job.spec.instructions.call.is_none())
                .then(|| cache_keys.name(index, cache_key::of(&job.question, &input)));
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

    /// The size of its body, if it is a raw call. Also records its extra costs in its `demands`.
    fn measure_raw(&mut self, setup: &Setup) -> Result<Option<Size>, Error> {
        let Some(ApiCall::Raw(raw)) = &mut self.call else { return Ok(None) };
        let model = &setup.endpoints.get(self.settings.provider.as_deref())?.model;
        let (size, demands) = measure::call(&self.entries[0].input, model);
        check_length(self.argument, size.characters as usize, setup)?;
        raw.demands = demands;
        Ok(Some(size))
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
            reuses_answers: self.reuse == Reuse::Recall,
            reuses_any_answer: self.reuse != Reuse::Remember,
            freshness: if settings.dedupe { Freshness::Retained } else { Freshness::Any },
            question: resolve::question(&settings, endpoint, &spec),
            calibrating: if needs_calibration { CALIBRATING_TASKS } else { 0 },
            prompt_source: self.prompt_source,
            idempotency,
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
        digest(self.entries.iter().map(|entry| entry.input.as_str()).chain([terms.as_str()]))
    }
}
