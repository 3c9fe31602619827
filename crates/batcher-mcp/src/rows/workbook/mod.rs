//! Sheets of Excel and OpenDocument workbooks.

mod archive;
mod html;
mod marks;
mod merges;
mod ods;
mod values;
mod xls;

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use archive::Archive;
pub use archive::attribute;
use calamine::{Data, Ods, Reader, SheetType, SheetVisible, Xls, Xlsx};
use llm_batcher_base::files;
use llm_batcher_base::text::excerpt;
use marks::Marks;
use values::cell;

use super::header::{self, Layout, SAMPLE};
use super::records::Record;
use super::{Cell, Fault, Found, Reading, Spool, grid, snake_case, text};

/// The columns that Excel has.
const WIDEST: usize = 16_384;

type Sheets = calamine::Sheets<BufReader<File>>;
/// A cell that is not empty, with its row and column from 0.
type Placed = (usize, usize, Cell);
type Records<'a> = Box<dyn Iterator<Item = Result<Record, Fault>> + 'a>;

pub(super) struct Workbook {
    sheets: Sheets,
    /// That of an `.xlsx` or an `.ods`, for what the library does not read.
    archive: Option<Archive>,
}

/// By its content, since exports are often misnamed. `None` if it is no workbook at all.
pub(super) fn open(
    path: &Path,
    reading: &Reading,
    max_bytes: usize,
) -> Result<Option<Workbook>, Fault> {
    let mut file = BufReader::new(files::open(path)?);
    if file.get_ref().metadata()?.len() > max_bytes as u64 {
        return Err(Fault::TooLarge { max_bytes });
    }
    let mut magic = Vec::new();
    file.by_ref().take(4).read_to_end(&mut magic)?;
    let (archive, mut file) = match magic.as_slice() {
        b"PK\x03\x04" => Archive::unpack(file, max_bytes).map(|(it, file)| (Some(it), file))?,
        b"\xd0\xcf\x11\xe0" => (None, file),
        _ => return Ok(None),
    };
    file.rewind()?;
    let sheets = without_panic(|| match &archive {
        Some(archive) if !archive.is_open_document() => {
            Xlsx::new(file).map(Sheets::Xlsx).map_err(damaged)
        }
        // These are read whole, and a few bytes can stand for gigabytes of cells.
        _ if reading.is_foreign => Err(Fault::OnlyXlsx),
        Some(_) => Ods::new(file).map(Sheets::Ods).map_err(damaged),
        None => Xls::new(file).map(Sheets::Xls).map_err(damaged),
    })?;
    Ok(Some(Workbook { sheets, archive }))
}

impl Workbook {
    pub fn parse(
        mut self,
        path: &Path,
        reading: &Reading,
        spool: &mut Spool,
    ) -> Result<Found, Fault> {
        without_panic(|| {
            let (sheet, others) = choose_sheet(&mut self.sheets, reading)?;
            let marks = match (&mut self.archive, &self.sheets) {
                (Some(archive), Sheets::Ods(_)) => ods::marks(archive, &sheet)?,
                (Some(archive), _) => Marks::read(archive, &sheet)?,
                (None, Sheets::Xls(xls)) => {
                    let mut marks =
                        Marks::of_merges(xls.merge_cells_by_sheet_name(&sheet).map_err(damaged)?);
                    let place = xls.sheet_names().iter().take_while(|name| **name != sheet).count();
                    xls::add_marks(&mut marks, path, place).map_err(damaged)?;
                    marks
                }
                _ => Marks::default(),
            };
            let mut found = build(records(&mut self.sheets, &sheet)?, &marks, reading, spool)?;
            found.warnings.extend((!others.is_empty()).then(|| {
                format!(
                    "only the sheet `{}` is read, and not {}; name another with --sheet (`sheet`)",
                    excerpt(&sheet, 40),
                    Fault::list(&others)
                )
            }));
            Ok(Found { sheet: Some(sheet), ..found })
        })
    }
}

/// A text with a workbook's name: an HTML table, or delimited cells.
pub(super) fn parse_text(text: &str, reading: &Reading, spool: &mut Spool) -> Result<Found, Fault> {
    if !text.trim_start().starts_with('<') {
        return text::parse_delimited(text, reading, spool);
    }
    // It is read whole.
    if reading.is_foreign {
        return Err(Fault::OnlyXlsx);
    }
    match html::table(text) {
        (cells, _) if cells.is_empty() => Err(Fault::NotAWorkbook),
        (cells, merges) => {
            build(group(cells.into_iter().map(Ok)), &Marks::of_merges(merges), reading, spool)
        }
    }
}

/// Makes rows of a sheet's `records`, as a person sees them with its `marks`.
fn build(
    mut records: Records<'_>,
    marks: &Marks,
    reading: &Reading,
    spool: &mut Spool,
) -> Result<Found, Fault> {
    let mut top: Vec<Record> = records.by_ref().take(SAMPLE).collect::<Result<_, _>>()?;
    let layout = header::among(top.clone(), &reading.wanted)?;
    let most_rows = reading.header_rows.unwrap_or(SAMPLE);
    let (header_line, height) = marks.merges.join_headings(&mut top, layout.header_line, most_rows);
    let header_rows = reading.header_rows.map(|rows| rows + 1 - height);

    let mut spread =
        marks.merges.spread_below(top.iter().find(|it| it.line == header_line).cloned());
    let records = top.into_iter().map(Ok).chain(records);
    let records = records.filter(|it| !it.as_ref().is_ok_and(|it| marks.totals.contains(&it.line)));
    let records = records.map(|it| it.map(|record| spread(marks.apply(record))));
    let (layout, reading) =
        (Layout { header_line, ..layout }, Reading { header_rows, ..reading.clone() });
    let mut found = grid::build(records, layout, &reading, spool)?;
    found.warnings.extend(marks.warnings(header_line));
    Ok(found)
}

/// The libraries take some of a file's numbers on trust.
fn without_panic<T>(read: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(damaged("its structure is broken")))
}

/// The sheet to read; and where that is a guess, the others that could have been meant.
fn choose_sheet(workbook: &mut Sheets, reading: &Reading) -> Result<(String, Vec<String>), Fault> {
    let all = workbook.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet);
    let all: Vec<_> =
        all.map(|sheet| (sheet.name.clone(), sheet.visible == SheetVisible::Visible)).collect();
    if let Some(wanted) = &reading.sheet {
        let names: Vec<String> = all.into_iter().map(|(name, _)| name).collect();
        let by_name = names.iter().find(|name| snake_case(name) == snake_case(wanted));
        let by_number = || names.get(wanted.trim().parse::<usize>().ok()?.checked_sub(1)?);
        let missing =
            || Fault::NoSheet { name: excerpt(wanted, 40).into(), sheets: Fault::list(&names) };
        let found = names.iter().find(|name| *name == wanted).or(by_name).or_else(by_number);
        return Ok((found.ok_or_else(missing)?.clone(), Vec::new()));
    }
    let mut candidates = Vec::new();
    for (name, _) in all.into_iter().filter(|(_, is_visible)| *is_visible) {
        let top = top(workbook, &name)?;
        let cells: Vec<String> =
            top.iter().flat_map(Record::filled).map(|(_, it)| snake_case(it)).collect();
        let has_wanted = reading.wanted.iter().all(|name| cells.contains(&snake_case(name)));
        candidates.extend((top.len() > 1).then_some((name, has_wanted, cells.len())));
    }
    if candidates.iter().any(|(_, has_wanted, _)| *has_wanted) {
        candidates.retain(|(_, has_wanted, _)| *has_wanted);
    } else {
        // A name is mistyped, and the fullest sheet is the likeliest to have the right one.
        candidates.sort_by_key(|(.., cells)| std::cmp::Reverse(*cells));
    }
    let mut names = candidates.into_iter().map(|(name, ..)| name);
    Ok((names.next().ok_or(Fault::NoRows)?, names.collect()))
}

fn top(workbook: &mut Sheets, sheet: &str) -> Result<Vec<Record>, Fault> {
    records(workbook, sheet)?.take(SAMPLE).collect()
}

/// The rows of a sheet that are not blank.
fn records<'a>(workbook: &'a mut Sheets, sheet: &str) -> Result<Records<'a>, Fault> {
    let Sheets::Xlsx(xlsx) = workbook else {
        let range = workbook.worksheet_range(sheet).map_err(damaged)?;
        let (top, left) =
            range.start().map_or((0, 0), |(row, column)| (row as usize, column as usize));
        let placed = |(row, column, data): (_, _, &Data)| {
            Ok((top + row, left + column, cell(data.clone(), None)))
        };
        return Ok(group(range.used_cells().map(placed).collect::<Vec<_>>().into_iter()));
    };
    let mut reader = xlsx.worksheet_cells_reader(sheet).map_err(damaged)?;
    let next = move || {
        let (found, style) = match reader.next_cell_with_style_id().transpose()? {
            Ok(found) => found,
            Err(error) => return Some(Err(damaged(error))),
        };
        let format = reader.styles().get(style).and_then(|style| style.number_format.as_ref());
        let format =
            format.map(|it| it.format_code.as_str()).filter(|it| !["", "General"].contains(it));
        let (row, column) = found.get_position();
        Some(Ok((row as usize, column as usize, cell(found.get_value().clone().into(), format))))
    };
    Ok(group(std::iter::from_fn(next)))
}

/// Gathers cells, which come row by row, into records.
fn group<'a>(cells: impl Iterator<Item = Result<Placed, Fault>> + 'a) -> Records<'a> {
    let mut cells =
        cells.filter(|it| !matches!(it, Ok((.., cell)) if *cell == Cell::EMPTY)).peekable();
    let mut last_line = 0;
    let next = move || {
        loop {
            let row = match cells.peek()? {
                Ok((row, ..)) => *row,
                Err(_) => return cells.next().and_then(Result::err).map(Err),
            };
            let blanks_before = row.saturating_sub(last_line);
            let mut record = Record { line: row + 1, cells: Vec::new(), blanks_before };
            while let Some(Ok((_, column, cell))) =
                cells.next_if(|it| matches!(it, Ok((at, ..)) if *at == row))
            {
                if column >= WIDEST {
                    return Some(Err(damaged("a cell lies outside the sheet")));
                }
                record.cells.resize(record.cells.len().max(column + 1), Cell::EMPTY);
                record.cells[column] = cell;
            }
            if record.extent() > 0 {
                last_line = record.line;
                return Some(Ok(record));
            }
        }
    };
    Box::new(std::iter::from_fn(next))
}

fn damaged(cause: impl ToString) -> Fault {
    Fault::BadWorkbook { cause: excerpt(&cause.to_string(), 200).into() }
}
