//! Writes a table row by row, for a spreadsheet to open. No cell that it writes is a formula.

use std::io::{self, Write};

use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};
use serde_json::Value;

use super::Cell;

/// What a cell of Excel holds, in UTF-16 units.
const LONGEST_CELL: usize = 32_767;
const CUT_MARK: &str = " … (cut to fit the cell; a .csv or .jsonl output has all of it)";
/// A float holds every whole number up to this.
const LARGEST_EXACT: f64 = 1e15;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SheetFormat {
    Csv,
    Xlsx,
}

pub struct SheetWriter<W: Write>(Target<W>);

enum Target<W: Write> {
    Csv(Box<csv::Writer<W>>),
    Xlsx { out: W, workbook: Box<Workbook>, rows: u32 },
}

impl<W: Write + Send> SheetWriter<W> {
    /// Starts with a header of these `columns`. `name` is for the sheet of a workbook.
    pub fn new(
        format: SheetFormat,
        mut out: W,
        name: Option<&str>,
        columns: &[String],
    ) -> io::Result<Self> {
        let mut writer = Self(match format {
            SheetFormat::Csv => {
                // Without this mark, Excel takes UTF-8 for the system's legacy encoding.
                out.write_all("\u{feff}".as_bytes())?;
                Target::Csv(
                    csv::WriterBuilder::new()
                        .terminator(csv::Terminator::CRLF)
                        .from_writer(out)
                        .into(),
                )
            }
            SheetFormat::Xlsx => {
                let workbook = new_workbook(name).map_err(io::Error::other)?.into();
                Target::Xlsx { out, workbook, rows: 0 }
            }
        });
        writer.write(&columns.iter().cloned().map(Cell::Text).collect::<Vec<_>>())?;
        Ok(writer)
    }

    pub fn write<'a>(&mut self, cells: impl IntoIterator<Item = &'a Cell>) -> io::Result<()> {
        let cells = cells.into_iter();
        match &mut self.0 {
            Target::Csv(csv) => Ok(csv.write_record(cells.map(|cell| inert(&cell.text())))?),
            Target::Xlsx { workbook, rows, .. } => {
                let sheet = workbook.worksheet_from_index(0).map_err(io::Error::other)?;
                for (column, cell) in (0..=u16::MAX).zip(cells) {
                    write_cell(sheet, *rows, column, cell).map_err(io::Error::other)?;
                }
                *rows += 1;
                Ok(())
            }
        }
    }

    pub fn finish(self) -> io::Result<()> {
        match self.0 {
            Target::Csv(mut csv) => csv.flush(),
            Target::Xlsx { mut out, mut workbook, .. } => {
                workbook.save_to_writer(&mut out).map_err(io::Error::other)?;
                out.flush()
            }
        }
    }
}

fn new_workbook(name: Option<&str>) -> Result<Workbook, XlsxError> {
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet_with_constant_memory()?.set_freeze_panes(1, 0)?;
    // One that Excel does not allow leaves the usual name.
    let _ = name.map(|name| sheet.set_name(name));
    Ok(workbook)
}

fn write_cell(sheet: &mut Worksheet, row: u32, column: u16, cell: &Cell) -> Result<(), XlsxError> {
    let exact = |value: &Value| value.as_f64().filter(|number| number.abs() < LARGEST_EXACT);
    match cell {
        Cell::Bool(truth) | Cell::Json(Value::Bool(truth)) => {
            sheet.write_boolean(row, column, *truth)
        }
        Cell::Number { bits, format: None, .. } => {
            sheet.write_number(row, column, f64::from_bits(*bits))
        }
        Cell::Number { bits, format: Some(format), .. } => {
            let format = Format::new().set_num_format(format);
            sheet.write_number_with_format(row, column, f64::from_bits(*bits), &format)
        }
        Cell::Json(value) => match exact(value) {
            Some(number) => sheet.write_number(row, column, number),
            None => sheet.write_string(row, column, fitted(&cell.text())),
        },
        _ => sheet.write_string(row, column, fitted(&cell.text())),
    }
    .map(drop)
}

fn fitted(text: &str) -> String {
    if text.len() <= LONGEST_CELL || text.encode_utf16().count() <= LONGEST_CELL {
        return text.into();
    }
    let mut room = LONGEST_CELL - CUT_MARK.len();
    let fits = |c: &char| room.checked_sub(c.len_utf16()).map(|left| room = left).is_some();
    text.chars().take_while(fits).chain(CUT_MARK.chars()).collect()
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
