//! Names for what a task asks, under which later jobs can find its answer.
//!
//! A memo is a digest of the settings and the prompt. In `run`, two rows with the same prompt each have
//! an answer of their own, so `run` numbers its memos. It looks only for numbered ones, whereas
//! `dedupe` takes the answer of any task.

use std::collections::HashMap;

use super::admit::NewTask;
use crate::digest::{DIGEST_LENGTH, digest};

/// `question` is a digest of all else that decides the answer.
pub fn of(question: &str, prompt: &str) -> String {
    digest([question, prompt])
}

pub fn is_numbered(memo: &str) -> bool {
    memo.len() > DIGEST_LENGTH
}

/// The memos under which any job may have kept an answer to the same prompt as `memo`.
pub fn of_any_job(memo: &str) -> [String; 2] {
    let plain = memo.get(..DIGEST_LENGTH).unwrap_or(memo);
    [plain.into(), format!("{plain}0")]
}

/// Names the prompts of one job, in order.
#[derive(Debug, Default)]
pub struct Memos {
    is_numbered: bool,
    /// Where each prompt came first, and how often it has come since.
    seen: HashMap<String, (usize, u32)>,
}

impl Memos {
    pub fn new(is_numbered: bool) -> Self {
        Self { is_numbered, ..Self::default() }
    }

    /// The task at `index`, with only its memos and the task that it repeats.
    pub fn name(&mut self, index: usize, plain: String) -> NewTask {
        let seen = self.seen.entry(plain.clone()).and_modify(|(_, repeats)| *repeats += 1);
        let (first, repeats) = *seen.or_insert((index, 0));
        let memo = match self.is_numbered {
            true => Some(format!("{plain}{repeats}")),
            false => (repeats == 0).then_some(plain),
        };
        NewTask { memo, repeats: (repeats > 0).then_some(first), ..NewTask::default() }
    }
}
