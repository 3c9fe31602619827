//! Remembers what watched files hold, to tell a save from a touch, a read or half a save.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use llm_batcher_base::files;
use llm_batcher_base::time::Millis;
use llm_batcher_core::internal::schedules::Save;

/// A larger file is known by its stamp alone.
const LARGEST_HASHED: u64 = 16 << 20;
/// How much is read to learn files that have not changed, so that a large folder starts quickly.
const LEARNING_BUDGET: u64 = 64 << 20;

/// What can be known of a file without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub struct Stamp {
    modified: SystemTime,
    bytes: u64,
}

impl Stamp {
    /// `None` for anything but a regular file.
    pub fn of(file: &Path) -> Option<Self> {
        let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
        Some(Self { modified: metadata.modified().ok()?, bytes: metadata.len() })
    }

    pub fn modified_at(self) -> Millis {
        self.modified.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as Millis)
    }
}

struct Known {
    stamp: Stamp,
    content: Option<i64>,
    seen_at: Millis,
}

pub struct Contents {
    known: BTreeMap<PathBuf, Known>,
    /// When a file was last found to be gone, or else when watching began.
    absent_at: Millis,
    budget: u64,
}

impl Contents {
    pub fn new(now: Millis) -> Self {
        Self { known: BTreeMap::new(), absent_at: now, budget: LEARNING_BUDGET }
    }

    /// Takes a file as it is, without calling that a save.
    pub fn learn(&mut self, file: PathBuf, stamp: Stamp, now: Millis) {
        let left = self.budget.checked_sub(stamp.bytes.max(4096));
        let content = left.and_then(|_| hash(&file, stamp));
        self.budget = left.unwrap_or(self.budget);
        self.known.insert(file, Known { stamp, content, seen_at: now });
    }

    pub fn files_under(&self, path: &Path) -> impl Iterator<Item = &PathBuf> {
        let onward = self.known.range(path.to_owned()..).map(|(file, _)| file);
        onward.take_while(move |file| file.starts_with(path))
    }

    pub fn retain(&mut self, wanted: impl Fn(&Path) -> bool) {
        self.known.retain(|file, _| wanted(file));
    }

    pub fn seems_unchanged(&self, file: &Path) -> bool {
        self.known.get(file).map(|known| known.stamp) == Stamp::of(file)
    }

    /// Looks at a file that has come to rest.
    pub fn examine(&mut self, file: &Path, now: Millis) -> Option<Save> {
        let Some(stamp) =
            Stamp::of(file).filter(|_| !file.is_symlink() && !files::is_store_file(file))
        else {
            if self.known.remove(file).is_some() {
                self.absent_at = now;
            }
            return None;
        };
        let before = self.known.get(file);
        // An empty file is the first half of a save.
        let content = if stamp.bytes == 0 { None } else { hash(file, stamp) };
        let changed = before.is_none_or(|before| match before.content {
            Some(_) => before.content != content,
            None => before.stamp != stamp,
        });
        let differed_at = before.map_or(self.absent_at.min(stamp.modified_at()), |old| old.seen_at);
        let kept = content.or(before.and_then(|before| before.content));
        self.known.insert(file.into(), Known { stamp, content: kept, seen_at: now });
        Some(Save {
            path: file.to_str()?.into(),
            content: content.filter(|_| changed)?,
            modified_at: stamp.modified_at(),
            seen_at: now,
            differed_at,
        })
    }
}

/// The same in every process, as this hasher's keys are fixed.
fn hash(file: &Path, stamp: Stamp) -> Option<i64> {
    let (mut hasher, mut bytes) = (DefaultHasher::new(), Vec::new());
    if stamp.bytes > LARGEST_HASHED {
        stamp.hash(&mut hasher);
    } else {
        files::open(file).ok()?.take(LARGEST_HASHED).read_to_end(&mut bytes).ok()?;
        bytes.hash(&mut hasher);
    }
    Some(hasher.finish() as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_content_is_a_save() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("p.md");
        std::fs::write(&file, "one").unwrap();
        let mut contents = Contents::new(0);
        contents.learn(file.clone(), Stamp::of(&file).unwrap(), 0);
        let steps = [("one", false), ("two", true), ("", false), ("two", false), ("one", true)];
        for (text, is_save) in steps {
            std::fs::write(&file, text).unwrap();
            assert_eq!(contents.examine(&file, 1).is_some(), is_save, "{text}");
        }
        std::fs::remove_file(&file).unwrap();
        assert!(contents.examine(&file, 2).is_none());
        std::fs::write(&file, "one").unwrap();
        assert_eq!(contents.examine(&file, 3).unwrap().differed_at, 2);
    }
}
