//! Writes finished tasks for people and scripts: as JSON lines, or as a spreadsheet.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use llm_batcher_base::files;
use llm_batcher_base::terminal::inert;
use llm_batcher_core::internal::TaskView;
use llm_batcher_core::internal::form::{Field, FieldKind};
use serde::Serialize;
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::findings::{Findings, Notes};
use super::report::Report;
use super::sheets;

use crate::rows::{Cell, Columns, Row, SheetFormat, SheetWriter, parse_json};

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
#[derive(Clone, Default)]
pub struct Layout {
    /// Those of the tasks' rows. Without rows, a spreadsheet has the tasks' IDs and labels.
    pub columns: Option<Columns>,
    pub sheet: Option<String>,
    /// The fields of an answer that get a column each.
    pub fields: Vec<Field>,
    /// Plans are mixed, so a last column says who answered.
    pub has_answerers: bool,
    /// The rows have [`Notes`] of these kinds.
    pub has_mistakes: bool,
    pub has_review: bool,
}

/// A column after the input's own.
#[skip_serializing_none]
#[derive(Debug, Clone, Serialize)]
pub struct AddedColumn {
    /// Numbered, if the input has it too.
    pub name: String,
    /// Where a line of JSON has its value: under this key, or in this field of the answer.
    key: Option<&'static str>,
    field: Option<String>,
    is_date: bool,
}

impl Layout {
    /// A workbook lists mistakes on a sheet of their own, and so `marks_mistakes` in no column.
    pub fn added(&self, marks_mistakes: bool) -> Vec<AddedColumn> {
        let of_task =
            |key| AddedColumn { name: String::new(), key: Some(key), field: None, is_date: false };
        let of_answer = |it: &Field| AddedColumn {
            key: None,
            field: Some(it.name.clone()),
            is_date: it.kind == FieldKind::Date,
            ..of_task("")
        };
        let last = [
            ("answered_by", self.has_answerers),
            ("mistake", self.has_mistakes && marks_mistakes),
            ("review", self.has_review),
        ];
        let last = last.into_iter().filter(|(_, is_there)| *is_there).map(|(key, _)| of_task(key));
        let mut taken = self.own_columns();
        let named = |column: AddedColumn| {
            taken.push(column.field.as_deref().or(column.key).unwrap_or_default());
            AddedColumn { name: taken.names[taken.names.len() - 1].clone(), ..column }
        };
        RESULT_COLUMNS
            .map(of_task)
            .into_iter()
            .chain(self.fields.iter().map(of_answer))
            .chain(last)
            .map(named)
            .collect()
    }

    fn own_columns(&self) -> Columns {
        self.columns.clone().unwrap_or_else(|| Columns::new(vec!["id".into(), "label".into()]))
    }
}

pub struct Output {
    // Before the draft, so that the file is closed when that is deleted.
    writer: Writer,
    layout: Layout,
    draft: Draft,
}

enum Writer {
    Lines(Out),
    Sheet(SheetWriter<Out>, Vec<AddedColumn>),
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    task: &'a TaskView,
    #[serde(flatten)]
    notes: &'a Notes,
    #[serde(skip_serializing_if = "Option::is_none")]
    item: Option<Map<String, Value>>,
}

impl Destination {
    pub fn stdout() -> Self {
        Self { out: BufWriter::new(Box::new(io::stdout())), format: None, draft: Draft(None) }
    }

    /// Replaces `file` once the new one is whole.
    pub fn replacing(file: &Path, inputs: &[PathBuf]) -> Result<Self, OutputError> {
        let is_input = |file: PathBuf| {
            inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == file))
        };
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
        let added = layout.added(format != SheetFormat::Xlsx);
        let mut names = layout.own_columns().names;
        names.extend(added.iter().map(|column| column.name.clone()));
        let is_free =
            |name: &&str| sheets::NAMES.iter().all(|ours| !ours.eq_ignore_ascii_case(name));
        let sheet = SheetWriter::new(format, out, layout.sheet.as_deref().filter(is_free), &names);
        Ok(Output {
            writer: Writer::Sheet(sheet.map_err(|error| draft.failed(&error))?, added),
            layout,
            draft,
        })
    }

    /// Writes `lines` of JSON, which are no tasks.
    pub fn write_lines(
        mut self,
        mut lines: impl Iterator<Item = Value>,
    ) -> Result<(), OutputError> {
        let written = lines.try_for_each(|line| writeln!(self.out, "{}", inert(&line.to_string())));
        written.map_err(|error| self.draft.failed(&error))?;
        self.begin(Layout::default())?.finish(None)
    }

    pub fn takes_lines(&self) -> bool {
        self.format.is_none()
    }
}

impl Output {
    /// Writes a task, with the `row` that it is of.
    pub fn write(
        &mut self,
        task: &TaskView,
        row: Option<&Row>,
        notes: &Notes,
    ) -> Result<(), OutputError> {
        let row = row.zip(self.layout.columns.as_ref());
        let written = match &mut self.writer {
            Writer::Lines(out) => {
                let line =
                    Line { task, notes, item: row.map(|(row, columns)| columns.fields(row)) };
                let line = serde_json::to_string(&line).map_err(io::Error::from);
                line.and_then(|line| writeln!(out, "{}", inert(&line)))
            }
            Writer::Sheet(sheet, added) => {
                let results = results(task, notes, added);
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

    /// With a `summary`, a workbook gets sheets of that.
    pub fn finish(self, summary: Option<(&Report, &Findings)>) -> Result<(), OutputError> {
        let Self { writer, mut draft, .. } = self;
        // This closes the file too, since Windows renames only what is closed.
        let closed = match writer {
            Writer::Lines(mut out) => out.flush(),
            Writer::Sheet(sheet, _) => sheet.finish(|| {
                summary.map_or(Ok(Vec::new()), |(report, findings)| sheets::of(report, findings))
            }),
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

/// The cells of `task` in the `added` columns.
fn results(task: &TaskView, notes: &Notes, added: &[AddedColumn]) -> Vec<Cell> {
    let answer = task.answer.as_ref().filter(|_| added.iter().any(|column| column.field.is_some()));
    let object = answer.and_then(|answer| parse_json(answer).ok()).unwrap_or_default();
    let cell = |column: &AddedColumn| {
        let text = match (column.key, column.field.as_ref().map(|field| &object[field])) {
            // Typed, so that a workbook can sum and sort them.
            (_, Some(Value::String(date))) if column.is_date => return Cell::date(date),
            (_, Some(value @ (Value::Number(_) | Value::Bool(_)))) => {
                return Cell::Json(value.clone());
            }
            (_, Some(value)) => Some(spell(value)),
            (Some("answer"), _) => task.answer.clone(),
            (Some("status"), _) => Some(task.status.name().into()),
            (Some("error"), _) => task.error.as_ref().map(ToString::to_string),
            (Some("answered_by"), _) => task.answered_by.clone(),
            (Some("mistake"), _) => notes.mistake.clone(),
            _ => notes.review.clone(),
        };
        Cell::Text(text.unwrap_or_default())
    };
    added.iter().map(cell).collect()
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
