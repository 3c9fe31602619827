//! All that a forecast needs of a prompt, so that the prompt itself need not be kept.

use llm_batcher_base::text::excerpt;
use serde::{Deserialize, Serialize};

use crate::consolidation::envelope::mentions_envelope;
use crate::engine::forecast::SHOWN_CHARACTERS;
use crate::policy::packing::Size;
use crate::policy::tokens::Estimate;
use crate::queue::admit::NewTask;
use crate::queue::cache_key::{self, CacheKeys};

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
        consolidates: bool,
        cache_keys: &mut CacheKeys,
    ) -> NewTask {
        NewTask {
            input: self.excerpt,
            size: Size { tokens: self.tokens, characters: self.characters },
            alone: consolidates && self.mentions_envelope,
            estimate: Some(self.estimate),
            ..cache_keys.name(index, self.cache_key)
        }
    }
}
