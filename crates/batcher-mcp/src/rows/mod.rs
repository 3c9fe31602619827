//! Reads files of prompts or rows as people save them, and writes them back with their answers.
//!
//! Text and workbooks both become `records`, in which `header` finds the header, and of which `grid`
//! makes rows. Rows go to a `spool`, so that a large table is not in memory beside its prompts.

mod cell;
mod columns;
mod error;
mod footer;
mod grid;
mod header;
mod json;
mod lenient;
mod records;
mod spool;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod workbook;
mod write;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub use cell::Cell;
pub use columns::{Columns, snake_case};
use error::Fault;
pub use error::RowsError;
pub use lenient::parse_json;
use llm_batcher_base::config::Limits;
use llm_batcher_base::text::Encoding;
use serde::{Deserialize, Serialize};
use spool::Spool;
pub use text::Text;
pub use workbook::attribute;
pub use write::{SheetFormat, SheetWriter, fitted};

/// The column that a line of text or a bare JSON string goes into.
pub const PROMPT: &str = "prompt";

/// How a file is to be read.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    /// The columns that the caller needs. They tell a header from a title, one delimiter from
    /// another, and the sheet that is meant. To insist on one, ask [`Table::column`].
    pub wanted: Vec<String>,
    /// A workbook's, by name or number.
    pub sheet: Option<String>,
    /// How many rows the header has, if that is not to be guessed.
    pub header_rows: Option<usize>,
    /// That of a text, if it is not to be guessed.
    pub encoding: Option<&'static Encoding>,
    /// It comes from someone who may be hostile.
    pub is_foreign: bool,
}

/// A file with at least one row.
#[derive(Debug)]
pub struct Table {
    pub columns: Columns,
    pub path: PathBuf,
    /// The workbook's sheet that it is.
    pub sheet: Option<String>,
    /// What was guessed, and may be wrong.
    pub warnings: Vec<String>,
    /// Why the blank rows at these places could not be read.
    pub broken: HashMap<usize, String>,
    /// Some cells have U+FFFD in place of bytes that are no text.
    pub is_damaged: bool,
    spool: Spool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// Where the row starts in its file, from 1.
    pub line: usize,
    /// In the order of the columns. Those at the end may be missing.
    pub cells: Vec<Cell>,
}

/// What each format's parser finds, besides the rows that it spools.
#[derive(Debug, Default)]
struct Found {
    columns: Vec<String>,
    sheet: Option<String>,
    warnings: Vec<String>,
    broken: HashMap<usize, String>,
    is_damaged: bool,
}

/// Reads `path` in the format that its extension names.
pub fn read(path: &Path, reading: &Reading, limits: &Limits) -> Result<Table, RowsError> {
    let mut spool = Spool::new(limits);
    let Found { columns, sheet, warnings, broken, is_damaged } =
        parse(path, reading, limits, &mut spool).map_err(|fault| fault.in_file(path))?;
    Ok(Table {
        columns: Columns::new(columns),
        path: path.into(),
        sheet,
        warnings,
        broken,
        is_damaged,
        spool,
    })
}

/// The whole text of a file, as a table's would be read.
pub fn read_text(path: &Path, limits: &Limits) -> Result<Text, RowsError> {
    text::read(path, None, limits.max_file_bytes.get()).map_err(|fault| fault.in_file(path))
}

/// A table of one column, which comes from `path`.
pub fn of_column(
    path: &Path,
    name: &str,
    cells: impl Iterator<Item = String>,
    limits: &Limits,
) -> Result<Table, RowsError> {
    let mut spool = Spool::new(limits);
    let mut rows = cells.zip(1..).map(|(text, line)| Row { line, cells: vec![Cell::Text(text)] });
    rows.try_for_each(|row| spool.push(&row, 0))
        .and_then(|()| spool.finish())
        .map_err(|fault| fault.in_file(path))?;
    Ok(Table {
        columns: Columns::new(vec![name.into()]),
        path: path.into(),
        sheet: None,
        warnings: Vec::new(),
        is_damaged: false,
        broken: HashMap::new(),
        spool,
    })
}

/// Whether the name of `file` is that of a workbook, a CSV or JSON.
pub fn is_table(file: &Path) -> bool {
    let extension = file.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    ["xlsx", "xlsm", "xls", "ods", "csv", "tsv", "json", "jsonl", "ndjson"]
        .contains(&extension.as_str())
}

/// The entries of a list such as `a, "b, c"`, which is read as a row of a CSV is.
pub fn split_list(list: &str) -> Result<Vec<String>, &'static str> {
    let records: Result<Vec<_>, _> = records::Records::new(list, Some(',')).collect();
    let records =
        records.map_err(|_| "opens a double quote that is not closed before the next comma")?;
    Ok(records
        .iter()
        .flat_map(|record| &record.cells)
        .map(|cell| cell.text().trim().into())
        .collect())
}

impl Table {
    /// The position of the column that `name` means, whatever its case, padding and word separators.
    pub fn column(&self, name: &str) -> Result<usize, RowsError> {
        self.columns.find(name).map_err(|fault| fault.in_file(&self.path))
    }

    pub fn row_count(&self) -> usize {
        self.spool.rows
    }

    /// Reads the rows from the first on.
    pub fn rows(&mut self) -> impl Iterator<Item = Result<Row, RowsError>> {
        let path = &self.path;
        self.spool.rows().map(|row| row.map_err(|error| Fault::Spool(error).in_file(path)))
    }
}

impl Row {
    pub fn cell(&self, position: usize) -> &Cell {
        self.cells.get(position).unwrap_or(&Cell::Absent)
    }
}

fn parse(
    path: &Path,
    reading: &Reading,
    limits: &Limits,
    spool: &mut Spool,
) -> Result<Found, Fault> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let max_bytes = limits.max_file_bytes.get();
    let mut of_text = |parse: fn(&str, &Reading, &mut Spool) -> Result<Found, Fault>| {
        let Text { content, warnings, is_damaged } = text::read(path, reading.encoding, max_bytes)?;
        let mut found = parse(&content, reading, spool)?;
        found.warnings.extend(warnings);
        Ok::<_, Fault>(Found { is_damaged, ..found })
    };
    let found = match extension.as_str() {
        "xlsx" | "xlsm" | "xls" | "ods" => match workbook::open(path, reading, max_bytes)? {
            Some(workbook) => workbook.parse(path, reading, spool)?,
            // Many systems export text under such a name, since Excel opens it.
            None => of_text(workbook::parse_text)?,
        },
        _ if reading.sheet.is_some() => return Err(Fault::NoWorkbook),
        "txt" => of_text(text::parse_lines)?,
        "csv" | "tsv" => of_text(text::parse_delimited)?,
        "json" => of_text(json::parse_document)?,
        "jsonl" | "ndjson" => of_text(json::parse_lines)?,
        _ => return Err(Fault::UnknownFormat),
    };
    spool.finish()?;
    Ok(found)
}
