//! The documents that a command names by a folder, a glob or a list, as a table with a row for each.

use std::path::{Path, PathBuf};

use llm_batcher_base::text::Encoding;
use llm_batcher_core::internal::{Roots, Setup};

use super::walk::{self, Found, is_pattern};
use crate::documents;
use crate::failure::Failure;
use crate::rows::{self, Table};

/// Whether `given` names documents, and not one file of rows. One `.txt` has a prompt on each line.
pub fn names_documents(given: &[PathBuf]) -> Result<bool, Failure> {
    match given {
        [one] if one.is_file() => Ok(documents::is_document(one) && !rows::is_table(one)),
        [one] => Ok(one.is_dir() || is_pattern(&one.to_string_lossy().replace('\\', "/"))),
        _ if given.iter().all(|file| rows::is_table(file)) => Err(
            "several files of rows were given; run each by itself, or for one answer to each whole file, put the glob in quotes".into(),
        ),
        _ => Ok(true),
    }
}

/// A `path` column of the files that are `given`, less the command's `outputs`; and the roots at which those paths start.
pub fn list(
    given: &[PathBuf],
    outputs: &[PathBuf],
    encoding: Option<&Encoding>,
    setup: &Setup,
) -> Result<(Table, Roots), Failure> {
    let limits = &setup.config.limits;
    let (mut found, mut base) = (Found::default(), None::<PathBuf>);
    for path in given {
        let folder = gather(path, &mut found, limits.max_job_tasks.get().saturating_add(1))
            .map_err(|problem| format!("{} {problem}", path.display()))?;
        let shared = folder
            .ancestors()
            .find(|above| base.as_ref().is_none_or(|base| base.starts_with(above)));
        base = Some(
            shared.ok_or("the files are on several drives; run each drive's by themselves")?.into(),
        );
    }
    if found.is_cut {
        let most = limits.max_job_tasks;
        return Err(format!("there are over {most} files, the most for a job; name fewer, or raise `limits.maxJobTasks`").into());
    }
    let base = base.unwrap_or_default();
    // Or a second run would ask about the first one's answers.
    for output in outputs.iter().filter_map(|file| file.canonicalize().ok()) {
        found.files.remove(&output);
    }
    let roots = setup.roots.starting_at(base.clone());
    let relative =
        |path: &Path| path.strip_prefix(&base).unwrap_or(path).to_string_lossy().into_owned();
    let (usable, others): (Vec<_>, Vec<_>) =
        found.files.iter().partition(|file| roots.allows(file) && file.to_str().is_some());
    let left_out: Vec<String> =
        found.left_out.iter().chain(others).map(|path| relative(path)).collect();
    let warning = walk::warning(&left_out, walk::UNSEEN);
    if usable.is_empty() {
        let hint =
            warning.unwrap_or("check the name, and note that only ** crosses folders".into());
        return Err(format!("no file was found at {}; {hint}", given[0].display()).into());
    }
    let guess = documents::guessed_encodings(
        usable.iter().filter(|_| encoding.is_none()).map(|it| it.as_path()),
    );
    let mut table =
        rows::of_column(&given[0], "path", usable.into_iter().map(|file| relative(file)), limits)?;
    table.warnings.extend(warning.into_iter().chain(guess));
    Ok((table, roots))
}

/// Adds what `path` names to `found`, and returns the folder that holds it all.
fn gather(path: &Path, found: &mut Found, most: usize) -> Result<PathBuf, String> {
    let (folder, parts) = match path.canonicalize() {
        Ok(file) if file.is_file() => {
            let folder = file.parent().unwrap_or(&file).into();
            found.files.insert(file);
            return Ok(folder);
        }
        Ok(folder) => (folder, vec!["**".into()]),
        Err(error) => {
            // A folder's own name may have brackets.
            let fixed = path.ancestors().find(|above| above.is_dir()).unwrap_or("".as_ref());
            let parts: Vec<String> = path
                .iter()
                .skip(fixed.iter().count())
                .map(|part| part.to_string_lossy().into())
                .collect();
            let folder = Path::new(".")
                .join(fixed)
                .canonicalize()
                .ok()
                .filter(|_| parts.iter().any(|part| is_pattern(part)));
            (folder.ok_or_else(|| format!("cannot be read ({error}); check the path"))?, parts)
        }
    };
    // The folder was named, so it counts even if a repository around it ignores such files.
    found.search(&folder, &parts, false, most).map(|()| folder)
}
