//! Reads files of prompts or rows as people save them, and writes them back with their answers.
//!
//! Text and workbooks both become `records`, in which `header` finds the header, and of which `grid`
//! makes rows. Rows go to a `spool`, so that a large table is not in memory beside its prompts.

mod cell;
mod columns;
mod error;
mod grid;
mod header;
mod json;
mod records;
mod spool;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod workbook;
mod write;

use std::path::{Path, PathBuf};

pub use cell::Cell;
pub use columns::{Columns, snake_case};
use error::Fault;
pub use error::RowsError;
use llm_batcher_base::config::Limits;
use serde::{Deserialize, Serialize};
use spool::Spool;
pub use write::{SheetFormat, SheetWriter};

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
}

/// Reads `path` in the format that its extension names.
pub fn read(path: &Path, reading: &Reading, limits: &Limits) -> Result<Table, RowsError> {
    let mut spool = Spool::new(limits);
    let Found { columns, sheet, warnings } =
        parse(path, reading, limits, &mut spool).map_err(|fault| fault.in_file(path))?;
    Ok(Table { columns: Columns::new(columns), path: path.into(), sheet, warnings, spool })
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
    let text = || text::read(path, max_bytes);
    let found = match extension.as_str() {
        "xlsx" | "xlsm" | "xls" | "ods" => workbook::parse(path, reading, max_bytes, spool)?,
        _ if reading.sheet.is_some() => return Err(Fault::NoWorkbook),
        "txt" => text::parse_lines(&text()?, spool)?,
        "csv" | "tsv" => text::parse_delimited(&text()?, reading, spool)?,
        "json" => json::parse_array(&text()?, spool)?,
        "jsonl" | "ndjson" => json::parse_lines(&text()?, spool)?,
        _ => return Err(Fault::UnknownFormat),
    };
    spool.finish()?;
    Ok(found)
}
