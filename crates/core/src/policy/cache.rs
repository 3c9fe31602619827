//! Which prefixes a provider's prompt cache holds.
//!
//! An entry can be read only once the reply that writes it has begun. So one request goes first, and
//! the others wait for it, in place of all paying to write the same text.

use std::collections::BTreeMap;

use llm_batcher_base::time::{MINUTE, Millis, SECOND};
use serde::{Deserialize, Serialize};

/// Vendors keep an entry for at least five minutes after its last use.
const LIFETIME: Millis = 4 * MINUTE;
/// A use is noted only this often, which spares the store a write for each request.
const REFRESH: Millis = 30 * SECOND;
/// A vendor has read a prompt by then, even if hidden reasoning keeps the reply silent.
const PATIENCE: Millis = 10 * SECOND;

/// Tells apart the prefixes of one set of instructions. An enforced schema is part of the prefix,
/// and has a key for each task; so this is the number of tasks, or [`UNENFORCED`].
pub type Prefix = u32;
pub const UNENFORCED: Prefix = 0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Warmth {
    Cold,
    /// A request is writing it, and is waited for until then.
    Warming(Millis),
    Warm,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    SentAt(Millis),
    UsedAt(Millis),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PromptCache(BTreeMap<Prefix, Entry>);

impl PromptCache {
    pub fn warmth(&self, prefix: Prefix, now: Millis) -> Warmth {
        match self.0.get(&prefix) {
            Some(Entry::SentAt(at)) if now < at + PATIENCE => Warmth::Warming(at + PATIENCE),
            Some(entry) if entry.is_live(now) => Warmth::Warm,
            _ => Warmth::Cold,
        }
    }

    /// Whether the instructions have not been sent lately, in any form.
    pub fn is_idle(&self, now: Millis) -> bool {
        !self.0.values().any(|entry| entry.is_live(now))
    }

    /// Notes that a request is leaving. Returns whether it is the one that warms its prefix.
    pub fn on_sent(&mut self, prefix: Prefix, now: Millis) -> bool {
        let is_cold = self.warmth(prefix, now) == Warmth::Cold;
        if is_cold {
            self.0.retain(|_, entry| entry.is_live(now));
            self.0.insert(prefix, Entry::SentAt(now));
        }
        is_cold
    }

    /// Notes that the provider has read `prefix`.
    pub fn on_read(&mut self, prefix: Prefix, now: Millis) {
        if !matches!(self.0.get(&prefix), Some(Entry::UsedAt(at)) if now - at < REFRESH) {
            self.0.insert(prefix, Entry::UsedAt(now));
        }
    }

    /// Notes that the request which was to warm `prefix` never got that far.
    pub fn on_unread(&mut self, prefix: Prefix) {
        self.0.retain(|key, entry| *key != prefix || matches!(entry, Entry::UsedAt(_)));
    }
}

impl Entry {
    fn is_live(self, now: Millis) -> bool {
        let (Self::SentAt(at) | Self::UsedAt(at)) = self;
        now - at < LIFETIME
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_request_warms_each_prefix_until_it_lapses() {
        let mut cache = PromptCache::default();
        assert!(cache.on_sent(10, 0) && !cache.on_sent(10, 1) && cache.on_sent(UNENFORCED, 1));
        assert_eq!(cache.warmth(10, 1), Warmth::Warming(PATIENCE));
        cache.on_read(10, 2);
        assert_eq!(
            [3, 2 + LIFETIME].map(|now| cache.warmth(10, now)),
            [Warmth::Warm, Warmth::Cold]
        );
    }

    #[test]
    fn a_request_that_fails_or_hangs_holds_nobody_up_for_long() {
        let mut cache = PromptCache::default();
        cache.on_sent(10, 0);
        assert_eq!(cache.warmth(10, PATIENCE), Warmth::Warm);
        cache.on_unread(10);
        assert!(cache.is_idle(1));
    }
}
