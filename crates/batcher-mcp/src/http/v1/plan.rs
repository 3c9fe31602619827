//! Decides how a call is sent: merged with others, passed through whole, or translated.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::http::HeaderMap;
use llm_batcher_base::api::Api;
use llm_batcher_base::config::JobSettings;
use llm_batcher_core::Mode;
use llm_batcher_core::internal::{
    ApiCall, Context, Endpoint, Entry, PromptSource, Raw, Setup, Submission, digest,
    is_usable_schema,
};
use serde_json::Value;

use super::errors::ApiError;
use super::models::{self, Target};
use super::replies::Writer;
use super::requests::{Conversation, Obstacle, Request};

/// They change what a body means. No other header of the caller's reaches a provider.
const PASSED_HEADERS: [&str; 3] = ["anthropic-version", "anthropic-beta", "openai-beta"];

pub struct Plan {
    pub submission: Submission,
    pub writer: Writer,
    /// For the replies of fallbacks, by their names.
    pub other_writers: HashMap<String, Writer>,
}

impl Plan {
    pub fn new(setup: &Setup, request: Request, headers: &HeaderMap) -> Result<Self, ApiError> {
        let target = models::find(setup, &request.model)?;
        let may_merge = target.group.is_some();
        Self::with_fallbacks(setup, request, headers, target, may_merge)
    }

    pub fn with_fallbacks(
        setup: &Setup,
        request: Request,
        headers: &HeaderMap,
        target: Target<'_>,
        may_merge: bool,
    ) -> Result<Self, ApiError> {
        let at_fallback = |endpoint: &Arc<Endpoint>| {
            let mut request = request.clone();
            request.model.clone_from(&endpoint.model);
            let target = Target { endpoint, group: target.group.clone() };
            Some((
                endpoint.name.clone(),
                Self::towards(setup, request, headers, target, may_merge).ok()?,
            ))
        };
        let others: Vec<_> = setup.fallbacks(target.endpoint).filter_map(at_fallback).collect();
        let mut plan = Self::towards(setup, request, headers, target, may_merge)?;
        for (name, Self { submission, writer, .. }) in others {
            // A translated body gets its cap from the task.
            let cap = submission.settings.max_tokens.filter(|_| !writer.passes_frames);
            if cap.is_none() || cap == plan.submission.settings.max_tokens {
                plan.submission.at_fallbacks.push(submission);
                plan.other_writers.insert(name, writer);
            }
        }
        Ok(plan)
    }

    fn towards(
        setup: &Setup,
        mut request: Request,
        headers: &HeaderMap,
        Target { endpoint, group }: Target<'_>,
        may_merge: bool,
    ) -> Result<Self, ApiError> {
        guard_stored_objects(setup, &request)?;
        let batching = setup.config.batching_for(group.as_deref());
        if let Some(system) = batching.system.filter(|_| group.is_some()) {
            request.default_system(system);
        }
        let user = request.end_user().filter(|_| batching.mix_users != Some(true));
        let settings =
            JobSettings { provider: Some(endpoint.name.clone()), group, ..JobSettings::default() };
        let planner = Planner { request, endpoint, settings, headers, user };
        match may_merge.then(|| planner.conversation().ok()).flatten() {
            Some(conversation) if conversation.can_share() => Ok(planner.text(conversation)),
            _ => planner.alone(),
        }
    }
}

struct Planner<'a> {
    request: Request,
    endpoint: &'a Endpoint,
    settings: JobSettings,
    headers: &'a HeaderMap,
    /// Its prompt is shared only with this end user's.
    user: Option<String>,
}

impl Planner<'_> {
    fn alone(mut self) -> Result<Plan, ApiError> {
        self.settings.mode = Some(Mode::Separate);
        let (api, responses_api) = (self.request.api, self.endpoint.responses_api);
        if !self.endpoint.may_serve(api) {
            return self.into_conversation();
        }
        if api != Api::Responses || responses_api == Some(true) {
            return Ok(self.whole());
        }
        // Every such server has chat completions, so the other API is only a last resort.
        match self.request.to_chat() {
            Ok(body) => Ok(self.translated(Api::Chat, body.into())),
            Err(obstacle) if responses_api.is_some() => Err(self.refusal(obstacle)),
            Err(obstacle) => {
                let refusal = self.refusal(obstacle);
                let mut plan = self.whole();
                plan.writer.unless_served = Some(refusal);
                Ok(plan)
            }
        }
    }

    /// For a provider that does not have the caller's API.
    fn into_conversation(self) -> Result<Plan, ApiError> {
        let mut conversation = self.conversation().map_err(|obstacle| self.refusal(obstacle))?;
        match self.endpoint.api() {
            Some(api) if conversation.format.is_none() => {
                // Other models cache unasked, and their servers may refuse a mark.
                if api != Api::Messages && !self.endpoint.model.contains("claude") {
                    conversation.marks.clear();
                } else if let (true, Some(control)) =
                    (conversation.marks.is_empty(), self.request.cache_mark())
                {
                    conversation.mark_all_but_the_prompt(control);
                }
                Ok(self.translated(api, conversation.into_body(api)))
            }
            // Its answer is checked against the schema, whether or not the provider can enforce one.
            _ => Ok(self.text(conversation)),
        }
    }

    /// The call as plain text that the provider can be sent.
    fn conversation(&self) -> Result<Conversation, Obstacle> {
        let conversation = self.request.conversation()?.adapted_to(self.endpoint.api())?;
        match &conversation.format {
            Some(format) if !is_usable_schema(&format.schema) => {
                Err(Obstacle("a schema that is not valid by itself, or is too large".into()))
            }
            _ => Ok(conversation),
        }
    }

    fn refusal(&self, Obstacle(what): Obstacle) -> ApiError {
        let (name, path) = (&self.endpoint.name, self.request.api.path());
        let remedy = match self.endpoint.api() {
            _ if self.request.api == Api::Embeddings => "name a provider that has them".into(),
            None => "leave that out, or name another provider".into(),
            Some(api) => format!(
                "leave that out, or call /v1{}, which passes everything through",
                api.path()
            ),
        };
        ApiError::invalid(format!(
            "provider `{name}` does not serve /v1{path}, and {what} cannot be translated for it; {remedy}"
        ))
    }

    fn text(mut self, conversation: Conversation) -> Plan {
        let Conversation { system, history, prompt, settings: mut sampling, format, .. } =
            conversation;
        if self.request.forbids_storing() && self.endpoint.may_serve(Api::Chat) {
            sampling.insert("store".into(), false.into());
        }
        let (schema, tool) = format.map(|format| (format.schema, format.tool)).unzip();
        (self.settings.system, self.settings.schema) = (Some(system), schema);
        let context = Context {
            history,
            max_tokens: self.request.max_tokens,
            settings: sampling,
            user: self.user.as_deref().map(|user| digest([user])),
            asks_for_cache: self.settings.group.is_none() && self.request.cache_mark().is_some(),
            ..Context::default()
        };
        let mut plan = self.plan(ApiCall::Text(context), prompt);
        plan.writer.tool = tool.flatten();
        plan
    }

    fn translated(mut self, api: Api, mut body: Value) -> Plan {
        // The engine writes it, under the name that the provider takes.
        self.settings.max_tokens = self.request.max_tokens;
        body["stream"] = self.request.streams.into();
        self.plan(ApiCall::Raw(Raw::new(api, Default::default())), body.to_string())
    }

    fn whole(mut self) -> Plan {
        let (api, headers) = (self.request.api, passed_headers(self.headers));
        self.settings.max_tokens = self.request.output_cap();
        let body = self.request.take_body();
        let mut plan = self.plan(ApiCall::Raw(Raw::new(api, headers)), body);
        plan.writer.passes_frames = true;
        plan
    }

    fn plan(self, call: ApiCall, input: String) -> Plan {
        let (field, entries) = (self.request.input_field(), vec![Entry::new(input)]);
        let mut submission = Submission::new(self.settings, PromptSource::Prompts, field, entries);
        submission.call = Some(call);
        Plan { submission, writer: Writer::new(&self.request), other_writers: HashMap::new() }
    }
}

pub fn passed_headers(headers: &HeaderMap) -> BTreeMap<String, String> {
    let header = |name: &str| {
        let values = headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
        let value = values.collect::<Vec<_>>().join(",");
        (!value.is_empty()).then(|| (name.into(), value))
    };
    PASSED_HEADERS.into_iter().filter_map(header).collect()
}

/// Keeps a company from what others have stored at the provider.
pub fn guard_stored_objects(setup: &Setup, request: &Request) -> Result<(), ApiError> {
    let is_allowed =
        |company| setup.companies.now().get(company).is_some_and(|it| it.allow_stored_objects);
    if setup.tenant.as_ref().is_some_and(|company| !is_allowed(company)) {
        request.refuse_stored_objects()?;
    }
    Ok(())
}
