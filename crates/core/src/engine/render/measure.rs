//! All that a forecast needs of a prompt, so that the prompt itself need not be kept.

use llm_batcher_base::config::Mode;
use llm_batcher_base::text::excerpt;
use serde::{Deserialize, Serialize};

use crate::attachment::{self, Attachment};
use crate::consolidation::envelope::mentions_envelope;
use crate::engine::forecast::SHOWN_CHARACTERS;
use crate::policy::packing::Size;
use crate::policy::tokens::Estimate;
use crate::queue::admit::NewTask;
use crate::queue::cache_key::{self, CacheKeys};
use crate::spec::Spec;

#[derive(Debug, Serialize, Deserialize)]
pub struct Measure {
    tokens: u32,
    characters: u32,
    estimate: f64,
    mentions_envelope: bool,
    cache_key: String,
    excerpt: String,
}

impl Measure {
    pub fn of(prompt: &str, question: &str, is_shown: bool) -> Self {
        let Size { tokens, characters } = Size::of(prompt);
        Self {
            tokens,
            characters,
            estimate: Estimate::of(prompt).total(),
            mentions_envelope: mentions_envelope(prompt),
            cache_key: cache_key::of(question, prompt),
            excerpt: if is_shown {
                excerpt(prompt, SHOWN_CHARACTERS).into()
            } else {
                String::new()
            },
        }
    }

    /// A task that stands for the prompt in a forecast.
    pub fn into_task(
        self,
        index: usize,
        attachments: Vec<Attachment>,
        spec: &Spec,
        cache_keys: &mut CacheKeys,
    ) -> NewTask {
        let text = Size { tokens: self.tokens, characters: self.characters };
        let named = cache_keys.name(index, cache_key::attached(self.cache_key, &attachments));
        NewTask {
            input: self.excerpt,
            size: [text, attachment::size(&attachments, &spec.destination.model_name)]
                .into_iter()
                .sum(),
            alone: spec.mode != Mode::Separate && self.mentions_envelope || !attachments.is_empty(),
            estimate: Some(self.estimate),
            attachments,
            ..named
        }
    }
}
