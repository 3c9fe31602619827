//! Writes finished tasks for people and scripts: as JSON lines, or as a spreadsheet.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use llm_batcher_base::files;
use llm_batcher_base::terminal::inert;
use llm_batcher_core::internal::TaskView;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::rows::{Cell, Columns, Row, SheetFormat, SheetWriter};

const RESULT_COLUMNS: [&str; 3] = ["answer", "status", "error"];

type Out = BufWriter<Box<dyn Write + Send>>;

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", file.display())]
pub struct OutputError {
    file: PathBuf,
    cause: String,
}

/// Where tasks are to be written. It is opened before any money is spent.
pub struct Destination {
    out: Out,
    /// `None` for JSON lines.
    format: Option<SheetFormat>,
    draft: Draft,
}

/// The file being written, and the name that it takes when it is whole.
struct Draft(Option<(PathBuf, PathBuf)>);

/// What is written of each task besides its answer, status and error.
#[derive(Default)]
pub struct Layout {
    /// Those of the tasks' rows. Without rows, a spreadsheet has the tasks' IDs and labels.
    pub columns: Option<Columns>,
    pub sheet: Option<String>,
    /// The fields of an answer that get a column each.
    pub fields: Vec<String>,
}

pub struct Output {
    // Before the draft, so that the file is closed when that is deleted.
    writer: Writer,
    layout: Layout,
    draft: Draft,
}

enum Writer {
    Lines(Out),
    Sheet(SheetWriter<Out>),
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    task: &'a TaskView,
    #[serde(skip_serializing_if = "Option::is_none")]
    item: Option<Map<String, Value>>,
}

impl Destination {
    pub fn stdout() -> Self {
        Self { out: BufWriter::new(Box::new(io::stdout())), format: None, draft: Draft(None) }
    }

    /// Replaces `file` once the new one is whole.
    pub fn replacing(file: &Path, input: &Path) -> Result<Self, OutputError> {
        let is_input = |file: PathBuf| input.canonicalize().is_ok_and(|input| input == file);
        if file.is_dir() || file.canonicalize().is_ok_and(is_input) {
            return Err(fault(file, "it is the input or a folder; choose another name"));
        }
        let mut draft = file.as_os_str().to_owned();
        draft.push(".part");
        Self::open(file, draft.into(), create_alone)
    }

    /// Creates `file`, which must not exist.
    pub fn creating(file: &Path) -> Result<Self, OutputError> {
        let create =
            |file: &Path| files::open_with(file, OpenOptions::new().write(true).create_new(true));
        Self::open(file, file.into(), create)
    }

    fn open(
        file: &Path,
        draft: PathBuf,
        create: fn(&Path) -> io::Result<File>,
    ) -> Result<Self, OutputError> {
        let format = match file.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => Some(SheetFormat::Csv),
            Some("xlsx") => Some(SheetFormat::Xlsx),
            Some("jsonl" | "ndjson") => None,
            _ => {
                return Err(fault(
                    file,
                    "its format is not known; end the name in .xlsx, .csv or .jsonl",
                ));
            }
        };
        let out = create(&draft).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                fault(file, "it exists, and is never overwritten; choose a new name")
            }
            io::ErrorKind::WouldBlock => fault(
                file,
                "another run is writing it; wait for that to end, or choose another name",
            ),
            _ => fault(file, format!("{error}; choose a folder that exists and is writable")),
        })?;
        Ok(Self {
            out: BufWriter::new(Box::new(out)),
            format,
            draft: Draft(Some((draft, file.into()))),
        })
    }

    pub fn begin(self, layout: Layout) -> Result<Output, OutputError> {
        let Self { out, format, draft } = self;
        let Some(format) = format else {
            return Ok(Output { writer: Writer::Lines(out), layout, draft });
        };
        let mut columns = layout
            .columns
            .clone()
            .unwrap_or_else(|| Columns::new(vec!["id".into(), "label".into()]));
        RESULT_COLUMNS
            .into_iter()
            .chain(layout.fields.iter().map(String::as_str))
            .for_each(|it| columns.push(it));
        let sheet = SheetWriter::new(format, out, layout.sheet.as_deref(), &columns.names);
        Ok(Output {
            writer: Writer::Sheet(sheet.map_err(|error| draft.failed(&error))?),
            layout,
            draft,
        })
    }
}

impl Output {
    /// Writes a task, with the `row` that it is of.
    pub fn write(&mut self, task: &TaskView, row: Option<&Row>) -> Result<(), OutputError> {
        let row = row.zip(self.layout.columns.as_ref());
        let written = match &mut self.writer {
            Writer::Lines(out) => {
                let line = Line { task, item: row.map(|(row, columns)| columns.fields(row)) };
                let line = serde_json::to_string(&line).map_err(io::Error::from);
                line.and_then(|line| writeln!(out, "{}", inert(&line)))
            }
            Writer::Sheet(sheet) => {
                let results = results(task, &self.layout.fields);
                let names =
                    [task.id.clone(), task.label.clone().unwrap_or_default()].map(Cell::Text);
                match row {
                    Some((row, columns)) => {
                        sheet.write((0..columns.names.len()).map(|at| row.cell(at)).chain(&results))
                    }
                    None => sheet.write(names.iter().chain(&results)),
                }
            }
        };
        written.map_err(|error| self.draft.failed(&error))
    }

    /// Lets a reader of JSON lines have those so far.
    pub fn flush(&mut self) -> Result<(), OutputError> {
        let Writer::Lines(out) = &mut self.writer else { return Ok(()) };
        out.flush().map_err(|error| self.draft.failed(&error))
    }

    pub fn finish(self) -> Result<(), OutputError> {
        let Self { writer, mut draft, .. } = self;
        // This closes the file too, since Windows renames only what is closed.
        let closed = match writer {
            Writer::Lines(mut out) => out.flush(),
            Writer::Sheet(sheet) => sheet.finish(),
        };
        closed.and_then(|()| draft.publish()).map_err(|error| draft.failed(&error))?;
        draft.0 = None;
        Ok(())
    }
}

impl Draft {
    /// Flushes it first, or a power cut could leave an empty file in place of the last one.
    fn publish(&self) -> io::Result<()> {
        let Some((draft, file)) = &self.0 else { return Ok(()) };
        files::open_with(draft, OpenOptions::new().write(true))?.sync_all()?;
        std::fs::rename(draft, file)?;
        // Not every file system can, and then the last file is still there.
        let _ = std::path::absolute(file).map(|file| file.parent().map(files::flush_folder));
        Ok(())
    }
    fn failed(&self, error: &io::Error) -> OutputError {
        match &self.0 {
            Some((_, file)) => fault(
                file,
                format!("{error}; close it if it is open elsewhere, or free some space"),
            ),
            None => fault(Path::new("the output"), error),
        }
    }
}

/// A file that was never finished would pass for a whole one.
impl Drop for Draft {
    fn drop(&mut self) {
        self.0.iter().for_each(|(draft, _)| drop(std::fs::remove_file(draft)));
    }
}

/// The same command, started twice, would pay twice and mix two outputs.
fn create_alone(draft: &Path) -> io::Result<File> {
    let file =
        files::open_with(draft, OpenOptions::new().write(true).create(true).truncate(false))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
        // Some file systems have no locks.
        _ => file.set_len(0).map(|()| file),
    }
}

/// The cells of the [`RESULT_COLUMNS`], and of the answer's `fields`.
fn results(task: &TaskView, fields: &[String]) -> Vec<Cell> {
    let (answer, error) =
        (task.answer.clone().unwrap_or_default(), task.error.as_ref().map(ToString::to_string));
    let object: Value = if fields.is_empty() {
        Value::Null
    } else {
        serde_json::from_str(&answer).unwrap_or_default()
    };
    let fields = fields.iter().map(|field| spell(&object[field]));
    [answer, task.status.name().into(), error.unwrap_or_default()]
        .into_iter()
        .chain(fields)
        .map(Cell::Text)
        .collect()
}

/// A field's value as a person would write it in a cell.
pub fn spell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.iter().all(|item| !item.is_array() && !item.is_object()) => {
            let items: Vec<String> = items.iter().map(spell).collect();
            items.join(if items.iter().any(|item| item.contains(',')) { "; " } else { ", " })
        }
        other => other.to_string(),
    }
}

fn fault(file: &Path, cause: impl ToString) -> OutputError {
    OutputError { file: file.into(), cause: cause.to_string() }
}
