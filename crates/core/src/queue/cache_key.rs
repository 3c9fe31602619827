//! Names for what a task asks, under which later jobs can find its answer.
//!
//! A cache key is a digest of the settings and the prompt. In `run`, two rows with the same prompt each have
//! an answer of their own, so `run` numbers its cache keys. It looks only for numbered ones, whereas
//! `dedupe` takes the answer of any task.

use std::collections::HashMap;

use super::admit::NewTask;
use crate::attachment::Attachment;
use crate::digest::{DIGEST_LENGTH, digest};

/// `question` is a digest of all else that decides the answer.
pub fn of(question: &str, prompt: &str) -> String {
    digest([question, prompt])
}

/// The cache key of a prompt that has this one for its `text`.
pub fn attached(text: String, attachments: &[Attachment]) -> String {
    attachments.iter().fold(text, |key, attachment| digest([&*key, "attached", &attachment.digest]))
}

pub fn is_numbered(cache_key: &str) -> bool {
    cache_key.len() > DIGEST_LENGTH
}

/// The cache keys under which any job may have kept an answer to the same prompt as `cache_key`.
pub fn of_any_job(cache_key: &str) -> [String; 2] {
    let plain = cache_key.get(..DIGEST_LENGTH).unwrap_or(cache_key);
    [plain.into(), format!("{plain}0")]
}

/// Names the prompts of one job, in order.
#[derive(Debug, Default)]
pub struct CacheKeys {
    is_numbered: bool,
    /// Where each prompt came first, and how often it has come since.
    seen: HashMap<String, (usize, u32)>,
}

impl CacheKeys {
    pub fn new(is_numbered: bool) -> Self {
        Self { is_numbered, ..Self::default() }
    }

    /// The task at `index`, with only its cache keys and the task that it repeats.
    pub fn name(&mut self, index: usize, plain: String) -> NewTask {
        let seen = self.seen.entry(plain.clone()).and_modify(|(_, repeats)| *repeats += 1);
        let (first, repeats) = *seen.or_insert((index, 0));
        let cache_key = match self.is_numbered {
            true => Some(format!("{plain}{repeats}")),
            false => (repeats == 0).then_some(plain),
        };
        NewTask { cache_key, repeats: (repeats > 0).then_some(first), ..NewTask::default() }
    }
}
