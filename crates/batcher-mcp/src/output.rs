//! Writes finished tasks for people and scripts: as JSON lines, or as a spreadsheet.

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use llm_batcher_base::files;
use llm_batcher_core::internal::TaskView;
use serde_json::Map;

use crate::rows::{self, Row, Table};

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", file.display())]
pub struct OutputError {
    file: PathBuf,
    cause: String,
}

pub struct Output {
    out: BufWriter<Box<dyn Write + Send>>,
    /// The file being written, and the name that it takes when it is whole.
    files: Option<(PathBuf, PathBuf)>,
    sheet: Option<Sheet>,
}

struct Sheet {
    /// Without rows of its own, it gets one for each task.
    table: Table,
    results: Vec<[String; 3]>,
}

impl Output {
    pub fn stdout() -> Self {
        Self { out: BufWriter::new(Box::new(io::stdout())), files: None, sheet: None }
    }

    /// Replaces `file` once the new one is whole. A spreadsheet keeps the columns of `table`.
    pub fn replacing(file: &Path, input: &Path, table: Table) -> Result<Self, OutputError> {
        if file.is_dir()
            || file
                .canonicalize()
                .is_ok_and(|file| input.canonicalize().is_ok_and(|input| input == file))
        {
            return Err(fault(file, "it is the input or a folder; choose another name"));
        }
        let sheet = is_spreadsheet(file)?.then_some(table);
        let mut draft = file.as_os_str().to_owned();
        draft.push(".part");
        Self::open(files::create(draft.as_ref()), draft.into(), file, sheet)
    }

    /// Creates `file`, which must not exist.
    pub fn creating(file: &Path) -> Result<Self, OutputError> {
        let sheet = is_spreadsheet(file)?.then(|| Table {
            columns: vec!["id".into(), "label".into()],
            rows: Vec::new(),
            path: file.into(),
        });
        Self::open(
            files::open_with(file, OpenOptions::new().write(true).create_new(true)),
            file.into(),
            file,
            sheet,
        )
    }

    fn open(
        opened: io::Result<File>,
        draft: PathBuf,
        file: &Path,
        table: Option<Table>,
    ) -> Result<Self, OutputError> {
        let out = opened.map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                fault(file, "it exists, and is never overwritten; choose a new name")
            }
            _ => fault(file, format!("{error}; choose a folder that exists and is writable")),
        })?;
        let sheet = table.map(|table| Sheet { table, results: Vec::new() });
        Ok(Self { out: BufWriter::new(Box::new(out)), files: Some((draft, file.into())), sheet })
    }

    pub fn write(&mut self, tasks: &[TaskView]) -> Result<(), OutputError> {
        let written = match &mut self.sheet {
            Some(sheet) => {
                tasks.iter().for_each(|task| sheet.add(task));
                Ok(())
            }
            None => tasks.iter().try_for_each(|task| {
                serde_json::to_writer(&mut self.out, task)?;
                self.out.write_all(b"\n")
            }),
        };
        written.and_then(|()| self.out.flush()).map_err(|error| self.failed(&error))
    }

    pub fn finish(&mut self) -> Result<(), OutputError> {
        let written = self
            .sheet
            .as_ref()
            .map_or(Ok(()), |sheet| rows::write_csv(&mut self.out, &sheet.table, &sheet.results));
        written.and_then(|()| self.out.flush()).map_err(|error| self.failed(&error))?;
        // Windows renames only what is closed.
        self.out = BufWriter::new(Box::new(io::sink()));
        if let Some((draft, file)) = &self.files {
            std::fs::rename(draft, file).map_err(|error| self.failed(&error))?;
        }
        self.files = None;
        Ok(())
    }

    fn failed(&self, error: &io::Error) -> OutputError {
        match &self.files {
            Some((_, file)) => fault(
                file,
                format!("{error}; close it if it is open elsewhere, or free some space"),
            ),
            None => fault(Path::new("the output"), error),
        }
    }
}

/// A file that was never finished would pass for a whole one.
impl Drop for Output {
    fn drop(&mut self) {
        self.files.iter().for_each(|(draft, _)| drop(std::fs::remove_file(draft)));
    }
}

impl Sheet {
    fn add(&mut self, task: &TaskView) {
        if self.table.rows.len() == self.results.len() {
            let cells = [
                ("id".into(), task.id.clone().into()),
                ("label".into(), task.label.clone().unwrap_or_default().into()),
            ];
            self.table
                .rows
                .push(Row { line: self.results.len() + 2, cells: Map::from_iter(cells) });
        }
        let error = task.error.as_ref().map(ToString::to_string);
        self.results.push([
            task.answer.clone().unwrap_or_default(),
            task.status.name().into(),
            error.unwrap_or_default(),
        ]);
    }
}

fn is_spreadsheet(file: &Path) -> Result<bool, OutputError> {
    match file.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("csv") => Ok(true),
        Some("jsonl" | "ndjson") => Ok(false),
        _ => Err(fault(file, "its format is not known; end the name in .csv or .jsonl")),
    }
}

fn fault(file: &Path, cause: impl ToString) -> OutputError {
    OutputError { file: file.into(), cause: cause.to_string() }
}
