//! The files that a tool's glob names under the roots.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use llm_batcher_base::files;
use llm_batcher_core::internal::Roots;

use super::walk::{self, Found};
use crate::documents;

/// As much of a file as Git reads to call it binary.
const SNIFFED_BYTES: u64 = 8_000;

#[derive(Debug, Default)]
pub struct Matches {
    /// In order, each as it is to be named to [`Roots::file`].
    pub paths: BTreeSet<String>,
    pub warnings: Vec<String>,
}

/// Stops after `most` in each root.
pub fn matching(roots: &Roots, pattern: &str, most: usize) -> Result<Matches, String> {
    let (mut paths, mut unseen, mut binaries) = (BTreeSet::new(), Vec::new(), Vec::new());
    let mut is_cut = false;
    for root in roots.folders().map_err(|problem| format!("cannot be used: {problem}"))? {
        let relative = Path::new(pattern).strip_prefix(root).unwrap_or(Path::new(pattern));
        let parts: Option<Vec<String>> = (relative
            .components()
            .filter(|part| *part != Component::CurDir))
        .map(|part| {
            matches!(part, Component::Normal(_)).then(|| part.as_os_str().to_string_lossy().into())
        })
        .collect();
        // A company's folder may be a link, which gives access to nothing.
        let Some(parts) = parts.filter(|_| !root.is_symlink()) else { continue };
        let mut found = Found::default();
        found.search(root, &parts, true, most)?;
        is_cut |= found.is_cut;
        let shown = |path: &PathBuf| path.strip_prefix(root).unwrap_or(path).display().to_string();
        unseen.extend(found.left_out.iter().map(shown));
        for path in &found.files {
            // An earlier root may hold another file of the same relative name.
            let mut names = [path.strip_prefix(root).unwrap_or(path), path]
                .into_iter()
                .filter_map(Path::to_str);
            match names.find(|name| roots.file(name).is_ok_and(|file| file == *path)) {
                None => unseen.push(shown(path)),
                Some(name) if documents::is_document(path) || is_text(path) => {
                    paths.insert(name.into());
                }
                Some(name) => binaries.push(name.into()),
            }
        }
    }
    let binaries = walk::warning(&binaries, "neither text, a document nor a picture");
    let cut = is_cut.then(|| format!("only the first {most} files were looked at; narrow the glob, or raise `limits.maxJobTasks`"));
    let warnings: Vec<String> =
        [cut, binaries, walk::warning(&unseen, walk::UNSEEN)].into_iter().flatten().collect();
    match paths.is_empty() {
        false => Ok(Matches { paths, warnings }),
        true if warnings.is_empty() => {
            let outside = roots.outside(pattern, "a file");
            Err(format!(
                "matches no file. Only ** crosses folders, as in src/**/*.rs; and {outside}"
            ))
        }
        true => Err(format!("matches no file that can be read: {}", warnings.join("; "))),
    }
}

/// A file that cannot be read counts as text, so that its task fails in plain sight.
fn is_text(path: &Path) -> bool {
    let mut head = Vec::new();
    let _ = files::open(path).and_then(|file| file.take(SNIFFED_BYTES).read_to_end(&mut head));
    let is_utf16 = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    let controls =
        head.iter().filter(|byte| **byte < 0x20 && !b"\t\n\r\x0c\x1b".contains(byte)).count();
    is_utf16 || !head.contains(&0) && controls * 50 <= head.len()
}
