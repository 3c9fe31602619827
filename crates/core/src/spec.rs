//! What the tasks of a job have in common.

use std::borrow::Cow;
use std::ops::Deref;

use llm_batcher_base::api::{Api, Message};
use llm_batcher_base::config::{Mode, Tier};
use llm_batcher_base::time::Millis;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use crate::api_call::{ApiCall, Context, Raw};
use crate::consolidation::constraint::Constraint;
use crate::consolidation::envelope::{Prompt, reminder};
use crate::consolidation::facts::Shape;
use crate::consolidation::form;
use crate::consolidation::keyed::LONE_KEY;
use crate::consolidation::labels::Labels;
use crate::consolidation::length::Length;
use crate::consolidation::quotes::Quotes;
use crate::consolidation::schema::AnswerSchema;
use crate::digest::digest;
use crate::policy::credits::{Credits, Meter};
use crate::policy::packing::{
    BatchLimits, Candidate, Layout, Misfit, OPEN_CAP, Packed, Size, pack, pack_raw,
};
use crate::policy::reasoning::Reasoning;
use crate::policy::selector::Goal;
use crate::policy::selector::{Answerer, Plan};
use crate::policy::spending::Demands;
use crate::policy::terms::ProviderTerms;
use crate::policy::tokens::Estimate;
use crate::task::Error;

/// The output to expect of free text until some has been seen: a paragraph.
const USUAL_ALLOWANCE: u32 = 256;
/// Room around a choice, for quotes and a full stop.
const CHOICE_MARGIN: u32 = 8;
const FALLBACK: &str = "fallback";

/// What is asked of each task, whichever model answers.
#[skip_serializing_none]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Instructions {
    pub system: String,
    pub choices: Option<Vec<String>>,
    pub schema: Option<Value>,
    pub call: Option<ApiCall>,
    /// What its template adds to each row, if answers must quote the row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub boilerplate: Vec<String>,
}

/// The model that is asked, and who can reach it.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Destination {
    /// The provider's name in the configuration.
    pub provider: String,
    /// Names its account: the URL, the model and the key.
    pub pool: String,
    /// Names that account together with the folders that templates may read.
    pub route: String,
    /// Names the model, whatever the key.
    pub model: String,
    /// What its provider calls the model.
    #[serde(default)]
    pub model_name: String,
    /// The model's name, if the submitter chose that in place of the provider's own.
    pub chosen_model: Option<String>,
}

/// The plans that a job with a guarantee may try, besides its own model in batches of up to `max_tasks`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Search {
    pub largest_batch: u32,
    pub cheaper: Vec<Cheaper>,
    pub learns: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cheaper {
    pub destination: Destination,
    /// The job's, unless this provider lacks that.
    pub tier: Tier,
}

/// A provider that takes a job's work while the job's own cannot. It is then the reference for its own answers.
#[skip_serializing_none]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fallback {
    pub destination: Destination,
    pub tier: Tier,
    /// Given for a call, which is put in each provider's own terms.
    pub instructions: Option<Instructions>,
}

/// Which model serves a job: its own, or the one at this place among its fallbacks.
pub type Serving = Option<u8>;

impl Instructions {
    fn is_blanked(&self) -> bool {
        matches!(&self.call, Some(ApiCall::Text(context)) if context.is_blanked)
    }

    /// Forgets the conversation, if they have one.
    fn blank(&mut self) {
        if let Some(ApiCall::Text(context)) = &mut self.call {
            (context.history, context.is_blanked, self.system) = (Vec::new(), true, String::new());
        }
    }
}

impl Search {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether others than the job's own model may answer.
    pub fn mixes_plans(&self) -> bool {
        self.learns || !self.cheaper.is_empty()
    }
}

/// All that decides how tasks are sent. It is stored with their job, so that any process sends them the same way,
/// and only tasks with equal ones share a request.
#[skip_serializing_none]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SpecBody {
    #[serde(flatten)]
    pub instructions: Instructions,
    #[serde(flatten)]
    pub destination: Destination,
    pub mode: Mode,
    pub max_tasks: u32,
    pub max_attempts: u32,
    pub audit_every: u32,
    pub min_agreement: f64,
    /// Its tasks repeat others, only to be compared with them.
    pub is_comparison: bool,
    pub weight: f64,
    pub daily_tokens: Option<u64>,
    pub daily_usd: Option<f64>,
    /// The company whose token it came with. Its templates see only that company's folder of each
    /// root, and what its answers teach is not shared with other companies.
    pub tenant: Option<String>,
    /// The share of a job's answers that must equal asking alone.
    pub guarantee: Option<f64>,
    #[serde(default, skip_serializing_if = "Search::is_empty")]
    pub search: Search,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<Fallback>,
    #[serde(default, skip_serializing_if = "Tier::is_standard")]
    pub tier: Tier,
    /// How long after its submission a job falls back to the standard tier.
    pub fallback_after: Option<Millis>,
    /// Its caller reads answers as they are written, so none can be withheld.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub streams: bool,
    /// Its tasks came with attachments, which only this machine has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_attachments: bool,
    /// Its calls are lines of a file. Nobody waits on a connection, so the store keeps all that they ask and get.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_calls: bool,
}

impl SpecBody {
    pub fn raw(&self) -> Option<&Raw> {
        if let Some(ApiCall::Raw(raw)) = &self.instructions.call { Some(raw) } else { None }
    }

    pub fn context(&self) -> Option<&Context> {
        if let Some(ApiCall::Text(context)) = &self.instructions.call {
            Some(context)
        } else {
            None
        }
    }

    pub fn history(&self) -> &[Message] {
        self.context().map_or(&[], |context| &context.history)
    }

    /// The prompt of a task that is asked alone. An API's caller has written its own, so nothing follows its text.
    pub fn lone_prompt(&self, system: &str, constraint: &Constraint, text: &str) -> Prompt {
        let prompt = Prompt::lone(system, constraint, text);
        match self.instructions.call {
            Some(_) => prompt.after(self.history()),
            None => prompt.closed(constraint),
        }
    }

    /// What the store keeps of it. Only the process that took a call can send it, so the call's conversation
    /// stays in that one's memory.
    pub fn for_store(&self) -> Cow<'_, Self> {
        if !self.is_live_call() {
            return Cow::Borrowed(self);
        }
        let mut kept = self.clone();
        kept.instructions.blank();
        kept.fallbacks.iter_mut().flat_map(|it| &mut it.instructions).for_each(Instructions::blank);
        Cow::Owned(kept)
    }

    /// Whether others than the job's own model may answer.
    pub fn has_answerers(&self) -> bool {
        self.search.mixes_plans() || !self.fallbacks.is_empty()
    }

    pub fn fallback(&self, serving: Serving) -> Option<&Fallback> {
        self.fallbacks.get(usize::from(serving?))
    }

    /// What callers are told of who gave an answer.
    pub fn name_of(&self, answerer: Answerer) -> &str {
        match self.cheaper(answerer) {
            Some(cheaper) => &cheaper.destination.model_name,
            None if answerer == Answerer::Classifier => "classifier",
            None => &self.destination.model_name,
        }
    }

    pub fn cheaper(&self, answerer: Answerer) -> Option<&Cheaper> {
        let Answerer::Cheaper(place) = answerer else { return None };
        self.search.cheaper.get(place as usize)
    }

    /// Whether its tasks stand for calls that only their own process can send, and only once.
    pub fn is_live_call(&self) -> bool {
        self.instructions.call.is_some() && !self.keeps_calls
    }

    pub fn is_blanked(&self) -> bool {
        self.fallbacks
            .iter()
            .flat_map(|it| &it.instructions)
            .chain([&self.instructions])
            .any(Instructions::is_blanked)
    }

    /// The most output that any one of its tasks may have.
    pub fn answer_limit(&self) -> Option<u32> {
        self.context()?.max_tokens
    }
}

#[derive(Debug)]
pub struct Spec {
    pub body: SpecBody,
    pub hash: String,
    pub constraint: Constraint,
    /// What every prompt carries besides its tasks.
    pub shared: Size,
    pub system_size: Estimate,
    /// Frames, which are a request's tokens besides its tasks: alone, in tags, and in an enforced object.
    pub lone_frame: Estimate,
    pub tagged_frame: Estimate,
    pub keyed_frame: Estimate,
    /// What an enforced schema adds to a batch: once, and for each task.
    pub schema_tokens: (f64, f64),
    pub answer_length: Length,
    reminder_tokens: u32,
    /// The key of what is learnt of its model under its instructions.
    pub profile: String,
    pub answer_schema: Option<AnswerSchema>,
    /// How many union types the schema of one answer has.
    pub unions: u32,
    pub quotes: Quotes,
    /// Names its `choices` or `schema`.
    pub form: String,
    /// Given if it has a `schema`.
    pub shape: Option<Shape>,
    /// `None` if its answers are never compared with lone ones.
    pub goal: Option<Goal>,
    pub labels: Labels,
    /// The fields of its answers that hold choices, or yes or no.
    pub choice_fields: Vec<String>,
    /// Who answers under it, and its job's `max_tasks`. See [`Self::under`].
    pub answerer: Answerer,
    pub usual_tasks: u32,
    /// See [`Self::served_by`].
    pub serving: Serving,
}

impl Spec {
    pub fn new(body: SpecBody) -> Result<Self, Error> {
        Self::stored_as(digest([serde_json::to_string(&body).unwrap_or_default().as_str()]), body)
    }

    /// A spec keeps its first `hash`, although the store's copy of its body may differ.
    pub fn stored_as(hash: String, body: SpecBody) -> Result<Self, Error> {
        let constraint = Constraint::new(
            body.instructions.choices.as_deref(),
            body.instructions.schema.as_ref(),
        )?;
        let turns = || body.history().iter().map(|turn| turn.content.as_str());
        let instructions =
            [body.instructions.system.as_str(), &constraint.guidance("Each")].concat();
        let shared = turns().chain([instructions.as_str()]).map(Size::of).sum();

        let form =
            serde_json::json!([body.instructions.choices, body.instructions.schema, body.tenant])
                .to_string();
        let (system_size, answer_schema) =
            (Estimate::of(&body.instructions.system), AnswerSchema::of(&constraint));
        let batch_frame = |keyed| {
            let prompt = Prompt::batch("", &constraint, keyed, []);
            prompt.batch_after(body.history(), keyed).size_with(system_size)
        };
        let raw = body.raw().map(|raw| raw.api.path());
        Ok(Self {
            lone_frame: body.lone_prompt("", &constraint, "").size_with(system_size),
            tagged_frame: batch_frame(false),
            keyed_frame: batch_frame(true),
            schema_tokens: answer_schema.as_ref().map_or((0.0, 0.0), AnswerSchema::tokens),
            answer_length: Length::of(&constraint),
            reminder_tokens: Size::of(&reminder(&constraint, "Each")).tokens,
            system_size,
            profile: digest(
                [&*body.destination.model, &body.instructions.system, &form]
                    .into_iter()
                    .chain(turns())
                    .chain(raw),
            ),
            unions: answer_schema.as_ref().map_or(0, AnswerSchema::unions),
            quotes: Quotes::of(body.instructions.schema.as_ref(), &body.instructions.boilerplate),
            answer_schema,
            form: digest([form.as_str()]),
            shape: body.instructions.schema.as_ref().map(Shape::of),
            goal: match body.guarantee {
                _ if matches!(constraint, Constraint::Free) => None,
                Some(share) => Some(Goal { share, is_guarantee: true }),
                None if body.audit_every == 0 => None,
                None => Some(Goal { share: body.min_agreement, is_guarantee: false }),
            },
            labels: Labels::of(&constraint),
            choice_fields: (body.instructions.schema.iter().flat_map(form::fields))
                .filter_map(|field| (!field.labels.is_empty()).then_some(field.name))
                .collect(),
            answerer: Answerer::Own,
            usual_tasks: body.max_tasks,
            serving: None,
            body,
            hash,
            constraint,
            shared,
        })
    }

    /// The hash of the spec that its job's tasks are sent under by `plan`. Such a spec is never stored.
    pub fn hash_under(&self, plan: Plan) -> String {
        match plan.answerer.is_own() && plan.size <= self.max_tasks {
            true => self.hash.clone(),
            false => format!("{}/{}/{}", self.hash, u32::from(plan.answerer), plan.size),
        }
    }

    /// The hash of the spec that its job's tasks are sent under while this model is `serving`.
    pub fn hash_served_by(&self, serving: Serving) -> String {
        let stored = self.hash.split('/').next().unwrap_or_default();
        serving.map_or_else(|| stored.into(), |place| format!("{stored}/{FALLBACK}/{place}"))
    }

    /// The spec whose hash is this one's, a slash and `suffix`.
    pub fn variant(&self, suffix: &str) -> Option<Self> {
        match suffix.split_once('/')? {
            (FALLBACK, place) => self.served_by(place.parse().ok()?),
            (answerer, size) => self
                .under(Plan {
                    answerer: answerer.parse::<u32>().ok()?.into(),
                    size: size.parse().ok()?,
                })
                .ok(),
        }
    }

    /// The same job at the fallback in this `place`, with that model's own profile and evidence.
    pub fn served_by(&self, place: u8) -> Option<Self> {
        let Fallback { destination, tier, instructions } = self.fallback(Some(place))?.clone();
        let instructions = instructions.unwrap_or_else(|| self.instructions.clone());
        let body = SpecBody { destination, tier, instructions, ..self.body.clone() };
        Some(Self {
            serving: Some(place),
            ..Self::stored_as(self.hash_served_by(Some(place)), body).ok()?
        })
    }

    /// The same instructions under another `plan`.
    pub fn under(&self, plan: Plan) -> Result<Self, Error> {
        let mut body = SpecBody { max_tasks: plan.size, ..self.body.clone() };
        if let Some(Cheaper { destination, tier }) = self.cheaper(plan.answerer) {
            body.destination = destination.clone();
            body.tier = *tier;
        }
        // The selector has weighed the cost, and its test is of batches.
        if body.mode == Mode::Auto {
            body.mode = Mode::Consolidate;
        }
        let spec = Self::stored_as(self.hash_under(plan), body)?;
        Ok(Self { answerer: plan.answerer, usual_tasks: self.max_tasks, ..spec })
    }

    /// Whether a classifier is trained for its job: to answer, or to keep rare labels from a cheaper model.
    pub fn trains(&self) -> bool {
        self.search.mixes_plans() && !self.labels.is_empty()
    }

    /// The keys of what is learnt of its model: under its instructions, under any, and from `company`.
    pub fn profile_keys(&self, company: &str) -> [String; 3] {
        [
            self.profile.clone(),
            self.destination.model.clone(),
            format!("{}/{company}", self.destination.model),
        ]
    }

    /// Whether a lone answer goes under a key when its schema is enforced. Vendors enforce only objects.
    pub fn keys_lone_answers(&self) -> bool {
        self.answer_schema.as_ref().is_some_and(|schema| !schema.is_object())
    }

    /// What a lone request holds besides its task, and its reply besides the answer.
    pub fn lone_extras(&self, is_enforced: bool, schema_is_free: bool) -> (Estimate, Estimate) {
        let schema = if is_enforced && !schema_is_free { self.schema_tokens.0 } else { 0.0 };
        let key =
            (is_enforced && self.keys_lone_answers()).then(|| format!(r#"{{"{LONE_KEY}":""}}"#));
        (self.lone_frame + Estimate::exactly(schema), Estimate::of(&key.unwrap_or_default()))
    }

    /// How its tasks are laid out when several go together.
    pub fn layout(&self, terms: &ProviderTerms) -> Layout {
        if self.mode == Mode::Separate { layout_apart(terms) } else { Layout::Envelope }
    }

    /// The output to expect of a task whose caller did not say.
    pub fn allowance(&self) -> u32 {
        match &self.constraint {
            Constraint::Choices(choices) => {
                CHOICE_MARGIN
                    + choices.iter().map(|choice| Size::of(choice).tokens).max().unwrap_or(0)
            }
            _ => USUAL_ALLOWANCE,
        }
    }

    /// What its requests ask for that adds to their cost.
    pub fn demands(&self, terms: &ProviderTerms) -> Demands {
        self.raw().map_or(terms.demands, |raw| raw.demands.and(terms.demands))
    }

    /// Whether its batches are sent at a loss if that spares them a wait for the request limit. Where there is a
    /// price, only a group's are.
    pub fn trades_cost_for_time(&self, terms: &ProviderTerms, is_in_group: bool) -> bool {
        is_in_group || terms.prices.price.is_none_or(|price| price.is_free())
    }

    /// Packs `candidates` as the mode wants. In `auto`, a batch is consolidated if it `pays`, or if it is
    /// `worth_a_loss` to save so many requests.
    pub fn pack(
        &self,
        candidates: &[Candidate],
        limits: &BatchLimits,
        terms: &ProviderTerms,
        pays: impl Fn(&Packed) -> bool,
        worth_a_loss: impl Fn(usize) -> bool,
    ) -> Result<Packed, Misfit> {
        if let Some(raw) = self.raw() {
            return pack_raw(
                &candidates[0],
                limits,
                self.demands(terms).choices(),
                raw.api == Api::Messages,
            );
        }
        let (packed, apart) = (pack(candidates, limits)?, layout_apart(terms));
        let is_wanted =
            || pays(&packed) || apart == Layout::Alone && worth_a_loss(packed.members.len());
        if self.mode == Mode::Auto && packed.layout == Layout::Envelope && !is_wanted() {
            return pack(candidates, &BatchLimits { layout: apart, ..*limits });
        }
        Ok(packed)
    }

    /// The bounds on a request of these tasks.
    pub fn limits(&self, terms: &ProviderTerms, credits: &Credits, now: Millis) -> BatchLimits {
        let ceiling = |meter| credits.ceiling(terms.quota, meter, now).map(|limit| limit as u32);
        BatchLimits {
            layout: self.layout(terms),
            tasks: self.max_tasks,
            shared: self.shared,
            reminder: self.reminder_tokens,
            lone_key: 0,
            context: terms.context_tokens,
            output: terms.max_output_tokens,
            tokens_per_minute: ceiling(Meter::Tokens),
            input_per_minute: ceiling(Meter::InputTokens),
            output_per_minute: ceiling(Meter::OutputTokens),
            credits: ceiling(Meter::Credits),
            charges_credits: terms.multiplexes,
            below_price_step: None,
            daily_tokens_left: None,
            job_usd_left: None,
            daily_usd_left: None,
            terse: self.instructions.choices.is_some(),
            answer: self.answer_limit(),
            // A call of an API expects the model's whole cap, and should not pay twice to reach it.
            open_cap: if self.instructions.call.is_some() {
                terms.max_output_tokens
            } else {
                OPEN_CAP
            },
            reasoning: Reasoning::NONE,
        }
    }
}

/// The layout of tasks that keep a prompt each.
fn layout_apart(terms: &ProviderTerms) -> Layout {
    if terms.multiplexes { Layout::Multiplexed } else { Layout::Alone }
}

impl Deref for Spec {
    type Target = SpecBody;

    fn deref(&self) -> &SpecBody {
        &self.body
    }
}
