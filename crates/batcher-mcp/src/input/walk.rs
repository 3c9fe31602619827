//! Finds the files that a glob names in a folder, less those that must never be sent, and says which those are.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use ignore::{DirEntry, WalkBuilder};
use llm_batcher_base::files;
use llm_batcher_base::text::excerpt;

/// So many files that were left out are named.
const NAMED: usize = 10;
/// Hidden on Windows, where they are made.
const SYSTEM_FILES: [&str; 2] = ["Thumbs.db", "desktop.ini"];
pub const UNSEEN: &str = "hidden, git-ignored, a link or out of reach";

#[derive(Debug, Default)]
pub struct Found {
    pub files: BTreeSet<PathBuf>,
    /// Files that match, and folders that may hold some.
    pub left_out: BTreeSet<PathBuf>,
    /// The search stopped before its end.
    pub is_cut: bool,
}

pub fn is_pattern(part: &str) -> bool {
    part.contains(['*', '?', '[', '{', '\\'])
}

impl Found {
    /// Adds what the glob of these `parts` matches in `root`, until there are `most` files. Links are not followed.
    /// `heeds_parents`: the ignore files above `root` count too.
    pub fn search(
        &mut self,
        root: &Path,
        parts: &[String],
        heeds_parents: bool,
        most: usize,
    ) -> Result<(), String> {
        let glob = GlobBuilder::new(&parts.join("/")).literal_separator(true).build();
        let glob = glob
            .map_err(|error| format!("is not a glob ({error}); write one like src/**/*.rs"))?
            .compile_matcher();
        if root.ancestors().any(has_store_as_ignore_file) {
            return Ok(());
        }
        // Walking from the root applies every ignore file on the way; folders off the way are cut.
        let start = parts
            .iter()
            .take_while(|part| !is_pattern(part))
            .fold(root.to_owned(), |path, part| path.join(part));
        let depth = match parts.iter().any(|part| part.contains("**")) {
            true => usize::MAX,
            false => root.components().count() + parts.len(),
        };
        let may_enter = move |folder: &Path| {
            (folder.starts_with(&start) || start.starts_with(folder))
                && folder.components().count() < depth
        };
        let (is_on_the_way, is_folder) =
            (may_enter.clone(), |entry: &DirEntry| entry.file_type().is_some_and(|it| it.is_dir()));
        let is_wanted = |path: &PathBuf| match path.is_dir() {
            true => is_on_the_way(path),
            false => glob.is_match(path.strip_prefix(root).unwrap_or(path)),
        };
        // An ignore file can un-ignore a hidden file such as `.env`, but not past this.
        let is_safe = move |entry: &DirEntry| {
            !is_hidden(entry)
                && (!is_folder(entry)
                    || may_enter(entry.path()) && !has_store_as_ignore_file(entry.path()))
        };
        let mut walk = WalkBuilder::new(root);
        walk.require_git(false)
            .parents(heeds_parents)
            .git_global(heeds_parents)
            .filter_entry(is_safe);
        for entry in walk.build().flatten() {
            // All that a folder holds counts as left out, until the walk comes to it.
            if let Some(Ok(inside)) = is_folder(&entry).then(|| entry.path().read_dir()) {
                self.left_out.remove(entry.path());
                self.left_out.extend(inside.flatten().map(|it| it.path()).filter(is_wanted));
            } else if entry.file_type().is_some_and(|kind| kind.is_file())
                && self.left_out.remove(entry.path())
            {
                self.files.insert(entry.into_path());
            }
            if self.files.len() >= most {
                self.left_out.clear();
                self.is_cut = true;
                break;
            }
        }
        Ok(())
    }
}

/// A warning of the `paths` that were left out, each for being this.
pub fn warning(paths: &[String], being: &str) -> Option<String> {
    let named: Vec<_> = paths.iter().take(NAMED).map(|path| excerpt(path, 200)).collect();
    let more = if paths.len() > NAMED { ", and more" } else { "" };
    (!paths.is_empty())
        .then(|| format!("{} left out for being {being}: {}{more}", paths.len(), named.join(", ")))
}

fn is_hidden(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    // Office puts a file that starts with `~$` beside one that is open.
    entry.depth() > 0
        && (name.starts_with('.') || name.starts_with("~$") || SYSTEM_FILES.contains(&&*name))
}

/// The walk opens the ignore files of each folder that it enters, wherever they lead.
fn has_store_as_ignore_file(folder: &Path) -> bool {
    [".gitignore", ".ignore", ".git", ".git/info/exclude"]
        .map(|name| folder.join(name))
        .iter()
        .any(|file| file.is_file() && files::is_store_file(file))
}
