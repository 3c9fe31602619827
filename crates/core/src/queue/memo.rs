//! Names for what a task asks, under which later jobs can find its answer.
//!
//! A memo is a digest of the settings and the prompt. `run` adds a number that tells equal prompts
//! apart, as each has an answer of its own. So it finds only what `run` has asked, and `dedupe` finds
//! either kind.

use std::collections::HashMap;

use crate::digest::{DIGEST_LENGTH, digest};

pub fn of(question: &str, prompt: &str) -> String {
    digest([question, prompt])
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
    tasks: usize,
    /// Where each prompt came first, and how often it has come since.
    seen: HashMap<String, (usize, u32)>,
}

impl Memos {
    pub fn new(is_numbered: bool) -> Self {
        Self { is_numbered, ..Self::default() }
    }

    /// The memo to keep for the next task, whose `plain` one this is; and the task that it repeats.
    pub fn name(&mut self, plain: String) -> (Option<String>, Option<usize>) {
        let seen = self.seen.entry(plain.clone()).and_modify(|(_, repeats)| *repeats += 1);
        let (first, repeats) = *seen.or_insert((self.tasks, 0));
        self.tasks += 1;
        let memo = match self.is_numbered {
            true => Some(format!("{plain}{repeats}")),
            false => (repeats == 0).then_some(plain),
        };
        (memo, (repeats > 0).then_some(first))
    }
}
