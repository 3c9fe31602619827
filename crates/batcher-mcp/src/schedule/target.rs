//! Which files a watch's `path` means.

use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use ignore::WalkBuilder;

/// How editors and downloads name a file that is not yet the real one.
const DRAFT_ENDINGS: [&str; 8] = ["~", "#", ".tmp", ".swp", ".swx", ".bak", ".part", ".crdownload"];

/// A file, a folder or a glob. Whether a path is a file or a folder is left open, since it need
/// not exist yet.
#[derive(Debug, Clone)]
pub struct Target {
    /// The path up to its first wildcard, without links, as the system reports changes.
    pub base: PathBuf,
    /// The rest.
    glob: Option<GlobMatcher>,
    pub polled: bool,
}

impl Target {
    pub fn new(path: &Path, polled: bool) -> Result<Self, String> {
        let is_wild = |part: &Path| part.to_string_lossy().contains(['*', '?', '[', '{']);
        // The configuration's own folder may well have a bracket in its name.
        let existing = path.ancestors().find(|part| part.exists()).unwrap_or(Path::new(""));
        let is_fixed = |part: &&Path| !part.strip_prefix(existing).is_ok_and(is_wild);
        let base = path.ancestors().find(is_fixed).unwrap_or(path);
        let rest =
            path.strip_prefix(base).unwrap_or(path).iter().map(|part| part.to_string_lossy());
        let rest = rest.collect::<Vec<_>>().join("/");
        let glob = (!rest.is_empty())
            .then(|| GlobBuilder::new(&rest).literal_separator(true).build())
            .transpose()
            .map_err(|error| format!("is not a glob ({error}); write one like notes/**/*.md"))?;
        Ok(Self { base: real_path(base), glob: glob.map(|glob| glob.compile_matcher()), polled })
    }

    pub fn matches(&self, file: &Path) -> bool {
        let Ok(inside) = file.strip_prefix(&self.base) else { return false };
        let name = inside.to_string_lossy();
        self.may_hold(file)
            && !DRAFT_ENDINGS.iter().any(|ending| name.ends_with(ending))
            && self.glob.as_ref().is_none_or(|glob| glob.is_match(inside))
    }

    /// Whether `path` is at or below the base, and not hidden there.
    pub fn may_hold(&self, path: &Path) -> bool {
        path.strip_prefix(&self.base).is_ok_and(|inside| {
            inside.iter().all(|part| !part.as_encoded_bytes().starts_with(b"."))
        })
    }

    /// The folder to ask the system about, and whether its subfolders count. For a file that is
    /// the parent, because editors save by putting another file in its place.
    pub fn folder(&self) -> (&Path, bool) {
        match self.base.parent() {
            Some(parent) if !self.base.is_dir() => (parent, false),
            _ => (&self.base, self.depth() != Some(1)),
        }
    }

    /// The files that it means now, at or below `path`. Links are not followed.
    pub fn files_under(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        let walk = path.strip_prefix(&self.base).ok().map(|inside| {
            let depth = self.depth().map(|depth| depth.saturating_sub(inside.iter().count()));
            WalkBuilder::new(path).standard_filters(false).hidden(true).max_depth(depth).build()
        });
        let entries = walk.into_iter().flatten().flatten();
        let files = entries.filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file()));
        files.map(ignore::DirEntry::into_path).filter(|file| self.matches(file))
    }

    fn depth(&self) -> Option<usize> {
        let glob = self.glob.as_ref()?.glob().glob();
        (!glob.contains("**")).then(|| glob.split('/').count())
    }
}

/// `path` with its links resolved, as far as it exists.
pub fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => real_path(parent).join(name),
        _ => path.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_means_a_file_a_folder_or_a_glob_less_hidden_files_and_drafts() {
        let dir = tempfile::tempdir().unwrap();
        let home = real_path(dir.path()).join("work [2026]");
        std::fs::create_dir(&home).unwrap();
        for (path, file, expected) in [
            ("p.md", "p.md", true),
            ("p.md", "p.md~", false),
            (".plan", ".plan", true),
            ("in", "in/deep/a.txt", true),
            ("in", "inbox/a.txt", false),
            ("in", "in/.git/index", false),
            ("in", "in/a.txt.tmp", false),
            ("in/*.md", "in/a.md", true),
            ("in/*.md", "in/deep/a.md", false),
            ("in/**/*.md", "in/deep/a.md", true),
        ] {
            let target = Target::new(&home.join(path), false).unwrap();
            assert_eq!(target.matches(&home.join(file)), expected, "{path} and {file}");
        }
    }
}
