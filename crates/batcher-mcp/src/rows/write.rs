//! Writes a table row by row, for a spreadsheet to open. No cell that it writes is a formula.

use std::io::{self, Write};

use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};
use serde_json::Value;

use super::Cell;

/// What a cell of Excel holds, in UTF-16 units.
const LONGEST_CELL: usize = 32_767;
const CUT_MARK: &str = " … (cut to fit the cell; a .csv or .jsonl output has all of it)";
/// In characters.
const WIDEST_COLUMN: usize = 60;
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
    /// `widths` has that of each column's longest text so far.
    Xlsx {
        out: W,
        workbook: Box<Workbook>,
        rows: u32,
        widths: Vec<usize>,
    },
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
                Target::Xlsx { out, workbook, rows: 0, widths: vec![0; columns.len()] }
            }
        });
        writer.write(&columns.iter().cloned().map(Cell::Text).collect::<Vec<_>>())?;
        Ok(writer)
    }

    pub fn write<'a>(&mut self, cells: impl IntoIterator<Item = &'a Cell>) -> io::Result<()> {
        let cells = cells.into_iter();
        match &mut self.0 {
            Target::Csv(csv) => Ok(csv.write_record(cells.map(|cell| inert(&cell.text())))?),
            Target::Xlsx { workbook, rows, widths, .. } => {
                let sheet = workbook.worksheet_from_index(0).map_err(io::Error::other)?;
                for ((column, cell), width) in (0..=u16::MAX).zip(cells).zip(widths) {
                    *width = cell.as_str().len().max(*width);
                    write_cell(sheet, *rows, column, cell).map_err(io::Error::other)?;
                }
                *rows += 1;
                Ok(())
            }
        }
    }

    /// A workbook gets `more` sheets after its data.
    pub fn finish(
        self,
        more: impl FnOnce() -> Result<Vec<Worksheet>, XlsxError>,
    ) -> io::Result<()> {
        match self.0 {
            Target::Csv(mut csv) => csv.flush(),
            Target::Xlsx { mut out, mut workbook, rows, widths } => {
                workbook
                    .worksheet_from_index(0)
                    .and_then(|sheet| tidy(sheet, rows, &widths))
                    .map_err(io::Error::other)?;
                more()
                    .map_err(io::Error::other)?
                    .into_iter()
                    .for_each(|sheet| workbook.push_worksheet(sheet));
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

/// Gives a `sheet` of so many `rows` a filter, and columns that show their text.
fn tidy(sheet: &mut Worksheet, rows: u32, widths: &[usize]) -> Result<(), XlsxError> {
    for (column, width) in (0..).zip(widths) {
        // The filter's button takes some room.
        sheet.set_column_width(column, (width + 3).min(WIDEST_COLUMN) as u32)?;
    }
    sheet.autofilter(0, 0, rows - 1, widths.len() as u16 - 1).map(drop)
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
        Cell::Link { shown, address } => {
            // One that Excel does not allow leaves only the text.
            let _ = sheet.write_url(row, column, address.as_str());
            return write_cell(sheet, row, column, shown);
        }
        Cell::Json(value) => match exact(value) {
            Some(number) => sheet.write_number(row, column, number),
            None => sheet.write_string(row, column, fitted(&cell.text())),
        },
        _ => sheet.write_string(row, column, fitted(&cell.text())),
    }
    .map(drop)
}

/// `text`, cut if a cell cannot hold it.
pub fn fitted(text: &str) -> String {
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
