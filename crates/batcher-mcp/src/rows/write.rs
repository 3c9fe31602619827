//! Writes a table with its answers, for a spreadsheet to open.

use std::borrow::Cow;
use std::io::{self, Write};

use serde_json::Value;

use super::Table;

const RESULT_COLUMNS: [&str; 3] = ["answer", "status", "error"];

/// Writes the table's columns, then each row's answer, status and error from `results`. Where the
/// table has a column of such a name already, the new one is numbered, as in `answer_2`.
pub fn write_csv(mut out: impl Write, table: &Table, results: &[[String; 3]]) -> io::Result<()> {
    assert_eq!(table.rows.len(), results.len(), "every row has one result");
    // Without this mark, Excel takes UTF-8 for the system's legacy encoding.
    out.write_all("\u{feff}".as_bytes())?;
    let mut csv = csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(out);
    let added = RESULT_COLUMNS.map(|name| unused_name(table, name));
    csv.write_record(table.columns.iter().chain(&added).map(|name| inert(name)))?;
    for (row, result) in table.rows.iter().zip(results) {
        let cells = table.columns.iter().map(|column| text_of(row.cells.get(column)));
        csv.write_record(cells.chain(result.iter().map(Cow::from)).map(|cell| inert(&cell)))?;
    }
    csv.flush()
}

fn unused_name(table: &Table, plain: &str) -> String {
    let (mut name, mut number) = (plain.to_owned(), 1);
    while table.find(&name).is_some() {
        number += 1;
        name = format!("{plain}_{number}");
    }
    name
}

fn text_of(cell: Option<&Value>) -> Cow<'_, str> {
    match cell {
        None | Some(Value::Null) => "".into(),
        Some(Value::String(text)) => text.into(),
        Some(other) => other.to_string().into(),
    }
}

/// `cell`, behind an apostrophe if a spreadsheet would run it as a formula.
fn inert(cell: &str) -> String {
    let start = cell.trim_start();
    let is_formula = match start.strip_prefix(['+', '-']) {
        Some(unsigned) => !is_number(unsigned),
        None => start.starts_with(['=', '@', '＝', '＠', '＋', '－']),
    };
    if is_formula { format!("'{cell}") } else { cell.into() }
}

/// With a decimal point or comma. The first digit rules out `inf` and a second sign.
fn is_number(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit() || c == '.')
        && text.replace(',', "").parse::<f64>().is_ok()
}
