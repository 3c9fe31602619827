//! Finds the files that a glob names under the roots, less those that must never be sent.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Component, Path};

use globset::GlobBuilder;
use ignore::WalkBuilder;
use llm_batcher_base::files;
use llm_batcher_base::text::excerpt;
use llm_batcher_core::internal::Roots;

/// As much of a file as Git reads to call it binary.
const SNIFFED_BYTES: u64 = 8_000;
/// So many files that were left out are named.
const NAMED: usize = 10;

/// Paths in order, each as it is to be named to [`Roots::file`].
#[derive(Debug, Default)]
pub struct Matches {
    pub texts: BTreeSet<String>,
    /// Those that are not text, such as PDF and Word files.
    others: BTreeSet<String>,
}

impl Matches {
    pub fn warning(&self) -> Option<String> {
        let named: Vec<_> = self.others.iter().take(NAMED).map(|path| excerpt(path, 200)).collect();
        let more = if self.others.len() > NAMED { ", and more" } else { "" };
        (!named.is_empty()).then(|| {
            format!(
                "{} of the matching files are not text, and were left out: {}{more}. Convert them to \
                 text to have them read",
                self.others.len(),
                named.join(", ")
            )
        })
    }
}

/// Hidden and git-ignored files are left out, and links are not followed. Stops after `most`.
pub fn matching(roots: &Roots, pattern: &str, most: usize) -> Result<Matches, String> {
    let mut found = Matches::default();
    for root in roots.folders().map_err(|problem| format!("cannot be used: {problem}"))? {
        let relative = Path::new(pattern).strip_prefix(root).unwrap_or(Path::new(pattern));
        let parts: Option<Vec<_>> =
            (relative.components().filter(|part| *part != Component::CurDir))
                .map(|part| {
                    matches!(part, Component::Normal(_)).then(|| part.as_os_str().to_string_lossy())
                })
                .collect();
        let Some(parts) = parts else { continue };
        let glob = GlobBuilder::new(&parts.join("/")).literal_separator(true).build();
        let glob = glob
            .map_err(|error| format!("is not a glob ({error}); write one like src/**/*.rs"))?
            .compile_matcher();

        // Walking from the root applies every ignore file on the way; folders off the way are cut.
        let fixed = parts.iter().take_while(|part| !part.contains(['*', '?', '[', '{', '\\']));
        let start = fixed.fold(root.clone(), |path, part| path.join(&**part));
        let on_the_way = move |entry: &ignore::DirEntry| {
            entry.path().starts_with(&start) || start.starts_with(entry.path())
        };
        // An ignore file can un-ignore a hidden file such as `.env`, but not past this.
        let visible = |entry: &ignore::DirEntry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        };
        if root.ancestors().any(has_store_as_ignore_file) {
            continue;
        }
        let is_safe = |entry: &ignore::DirEntry| {
            !entry
                .file_type()
                .is_some_and(|kind| kind.is_dir() && has_store_as_ignore_file(entry.path()))
        };
        let walk = WalkBuilder::new(root)
            .require_git(false)
            .filter_entry(move |entry| visible(entry) && on_the_way(entry) && is_safe(entry))
            .build();
        for entry in
            walk.flatten().filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file()))
        {
            let (path, relative) =
                (entry.path(), entry.path().strip_prefix(root).unwrap_or(entry.path()));
            if !glob.is_match(relative) || !roots.allows(path) {
                continue;
            }
            // An earlier root may hold another file of the same relative name.
            let mut names = [relative, path].into_iter().filter_map(Path::to_str);
            let kind = if is_text(path) { &mut found.texts } else { &mut found.others };
            kind.extend(
                names
                    .find(|name| roots.file(name).is_ok_and(|file| file == path))
                    .map(String::from),
            );
            if found.texts.len() >= most {
                return Ok(found);
            }
        }
    }
    match found.warning() {
        _ if !found.texts.is_empty() => Ok(found),
        Some(warning) => Err(format!("matches no file of text: {warning}")),
        None => Err(
            "matches no file under `roots`; hidden and git-ignored files are skipped, and only \
            ** crosses folders, as in src/**/*.rs"
                .into(),
        ),
    }
}

/// The walk opens the ignore files of each folder that it enters, wherever they lead.
fn has_store_as_ignore_file(folder: &Path) -> bool {
    [".gitignore", ".ignore", ".git", ".git/info/exclude"]
        .map(|name| folder.join(name))
        .iter()
        .any(|file| file.is_file() && files::is_store_file(file))
}

/// A file that cannot be read counts as text, so that its task fails in plain sight.
fn is_text(path: &Path) -> bool {
    let mut head = Vec::new();
    let _ = files::open(path).and_then(|file| file.take(SNIFFED_BYTES).read_to_end(&mut head));
    let is_utf16 = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    let controls =
        head.iter().filter(|byte| **byte < 0x20 && !b"\t\n\r\x0c\x1b".contains(byte)).count();
    is_utf16 || !head.starts_with(b"%PDF-") && !head.contains(&0) && controls * 50 <= head.len()
}
