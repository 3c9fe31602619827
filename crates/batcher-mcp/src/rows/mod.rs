//! Reads files of prompts or rows as people save them, and writes them back with their answers.

mod delimited;
mod error;
mod header;
mod json;
mod records;
mod size_limit;
#[cfg(test)]
mod tests;
mod write;

use std::io::Read;
use std::path::{Path, PathBuf};

use llm_batcher_base::config::Limits;
use llm_batcher_base::files;
use llm_batcher_base::text::decode;
use serde_json::{Map, Value};

use error::Fault;
pub use error::RowsError;
use size_limit::SizeLimit;
pub use write::write_csv;

/// The column that a line of text or a bare JSON string goes into.
const PROMPT: &str = "prompt";

#[derive(Debug)]
pub struct Table {
    /// As written, without padding. No two differ only as [`Table::column`] forgives.
    pub columns: Vec<String>,
    /// At least one.
    pub rows: Vec<Row>,
    pub path: PathBuf,
}

#[derive(Debug)]
pub struct Row {
    /// Where the row starts in its file, from 1.
    pub line: usize,
    /// Keyed by [`Table::columns`]. A JSON row lacks the keys that its object lacks.
    pub cells: Map<String, Value>,
}

/// What each format's parser finds: the columns and the rows.
type Contents = (Vec<String>, Vec<Row>);

/// Reads `path` in the format that its extension names.
///
/// `wanted` holds the columns that the caller needs. They tell a header from a title and one
/// delimiter from another; to insist on one, ask [`Table::column`].
pub fn read(path: &Path, wanted: &[String], limits: &Limits) -> Result<Table, RowsError> {
    match read_contents(path, wanted, limits) {
        Ok((columns, rows)) => Ok(Table { columns, rows, path: path.into() }),
        Err(fault) => Err(fault.in_file(path)),
    }
}

impl Table {
    /// The column that `name` means, whatever its case, padding and word separators.
    pub fn column(&self, name: &str) -> Result<&str, RowsError> {
        self.find(name).ok_or_else(|| Fault::no_column(name, &self.columns).in_file(&self.path))
    }

    /// What a template sees of `row`: each cell under its column's name as written, in
    /// `lower_snake_case`, and as `wanted` spells it.
    pub fn item(&self, row: &Row, wanted: &[String]) -> Map<String, Value> {
        let snake = row.cells.iter().map(|(column, cell)| (snake_case(column), cell));
        let asked =
            wanted.iter().filter_map(|name| Some((name.clone(), row.cells.get(self.find(name)?)?)));
        let mut item = row.cells.clone();
        for (name, cell) in snake.chain(asked) {
            item.entry(name).or_insert_with(|| cell.clone());
        }
        item
    }

    fn find(&self, name: &str) -> Option<&str> {
        let name = snake_case(name);
        self.columns.iter().map(String::as_str).find(|column| snake_case(column) == name)
    }
}

/// The form in which two spellings of one column's name are equal.
fn snake_case(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join("_").replace('-', "_").to_lowercase()
}

fn read_contents(path: &Path, wanted: &[String], limits: &Limits) -> Result<Contents, Fault> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let (text, limit) = (|| read_text(path, limits.max_file_bytes.get()), SizeLimit::new(limits));
    let (columns, rows) = match extension.as_str() {
        "txt" => parse_lines(&text()?, limit)?,
        "csv" | "tsv" => delimited::parse(&text()?, wanted, limit)?,
        "json" => json::parse_array(&text()?, limit)?,
        "jsonl" | "ndjson" => json::parse_lines(&text()?, limit)?,
        "xlsx" | "xlsm" | "xls" | "ods" | "numbers" => return Err(Fault::Workbook),
        _ => return Err(Fault::UnknownFormat),
    };
    if rows.is_empty() { Err(Fault::NoRows) } else { Ok((columns, rows)) }
}

/// The file's text, with `\n` for every line break.
fn read_text(path: &Path, max_bytes: usize) -> Result<String, Fault> {
    let (file, mut bytes) = (files::open(path)?, Vec::new());
    if file.metadata()?.len() > max_bytes as u64 {
        return Err(Fault::TooLarge { max_bytes });
    }
    // The size on record is not enough: a pipe has none, and a file can grow.
    file.take((max_bytes as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() > max_bytes {
        return Err(Fault::TooLarge { max_bytes });
    }
    let text = decode(&bytes)?;
    // Joining files leaves byte order marks inside, and on Windows a Ctrl-Z at the end.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    Ok(inside_fence(&text).map(String::from).unwrap_or(text))
}

/// What a code fence holds, where one was copied from a chat with the rows. Lines keep their numbers.
fn inside_fence(text: &str) -> Option<&str> {
    let fenced = text.strip_prefix("```")?.trim_end().strip_suffix("\n```")?;
    Some(&fenced[fenced.find('\n')?..])
}

fn parse_lines(text: &str, mut limit: SizeLimit) -> Result<Contents, Fault> {
    let prompts = (1..).zip(text.lines().map(str::trim)).filter(|(_, prompt)| !prompt.is_empty());
    let rows = prompts.map(|(line, prompt)| Row {
        line,
        cells: Map::from_iter([(PROMPT.into(), prompt.into())]),
    });
    Ok((vec![PROMPT.into()], rows.map(|row| limit.admit(row)).collect::<Result<_, _>>()?))
}
