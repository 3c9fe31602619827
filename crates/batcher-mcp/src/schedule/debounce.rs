//! Waits for a file to come to rest, since one save is many events with gaps between them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub const QUIET: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Debounce {
    rests_at: BTreeMap<PathBuf, Instant>,
}

impl Debounce {
    pub fn touch(&mut self, file: PathBuf, now: Instant) {
        self.rests_at.insert(file, now + QUIET);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.rests_at.values().min().copied()
    }

    pub fn take_rested(&mut self, now: Instant) -> Vec<PathBuf> {
        self.rests_at.extract_if(.., |_, at| *at <= now).map(|(file, _)| file).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_with_a_gap_in_it_is_one_change_and_holds_up_no_other_file() {
        let (start, gap) = (Instant::now(), Duration::from_millis(30));
        let mut debounce = Debounce::default();
        debounce.touch("p.md".into(), start);
        debounce.touch("other.md".into(), start);
        debounce.touch("p.md".into(), start + gap);
        assert_eq!(debounce.take_rested(start + QUIET), [PathBuf::from("other.md")]);
        assert_eq!(debounce.deadline(), Some(start + gap + QUIET));
        assert_eq!(debounce.take_rested(start + gap + QUIET), [PathBuf::from("p.md")]);
        assert_eq!(debounce.deadline(), None);
    }
}
