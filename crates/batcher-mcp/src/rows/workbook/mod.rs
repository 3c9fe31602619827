//! Sheets of Excel and OpenDocument workbooks.

mod values;

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use calamine::{Data, DataRef, Ods, Reader, SheetType, SheetVisible, Sheets, Xls, Xlsx};
use llm_batcher_base::files;
use llm_batcher_base::text::excerpt;

use values::cell;

use super::header::{self, SAMPLE};
use super::records::Record;
use super::{Cell, Fault, Found, Reading, Spool, grid, snake_case};

type Workbook = Sheets<BufReader<File>>;
/// A cell that is not empty, with its row and column from 0.
type Placed = (usize, usize, Cell);
type Records<'a> = Box<dyn Iterator<Item = Result<Record, Fault>> + 'a>;

pub(super) fn parse(
    path: &Path,
    reading: &Reading,
    max_bytes: usize,
    spool: &mut Spool,
) -> Result<Found, Fault> {
    let parse = || {
        let mut workbook = open(path, reading, max_bytes)?;
        let (sheet, others) = choose_sheet(&mut workbook, reading)?;
        let layout = header::among(top(&mut workbook, &sheet)?, &reading.wanted)?;
        let mut found = grid::build(records(&mut workbook, &sheet)?, layout, reading, spool)?;
        found.warnings.extend(uncomputed_formula(&mut workbook, &sheet));
        found.warnings.extend((!others.is_empty()).then(|| {
            format!(
                "only the sheet `{}` is read, and not {}; name another with --sheet (`sheet`)",
                excerpt(&sheet, 40),
                Fault::list(&others)
            )
        }));
        Ok(Found { sheet: Some(sheet), ..found })
    };
    // The library takes some of a file's numbers on trust.
    catch_unwind(AssertUnwindSafe(parse))
        .unwrap_or_else(|_| Err(damaged("its structure is broken")))
}

/// By its content, since exports are often misnamed.
fn open(path: &Path, reading: &Reading, max_bytes: usize) -> Result<Workbook, Fault> {
    let mut file = BufReader::new(files::open(path)?);
    if file.get_ref().metadata()?.len() > max_bytes as u64 {
        return Err(Fault::TooLarge { max_bytes });
    }
    let mut magic = Vec::new();
    file.by_ref().take(2).read_to_end(&mut magic)?;
    let is_xlsx = match magic.as_slice() {
        b"PK" => !check_archive(&mut file, max_bytes)?.is_open_document,
        b"\xd0\xcf" => false,
        _ => return Err(Fault::NotAWorkbook),
    };
    file.rewind()?;
    match magic.as_slice() {
        _ if is_xlsx => Xlsx::new(file).map(Sheets::Xlsx).map_err(damaged),
        // These are read whole, and a few bytes can stand for gigabytes of cells.
        _ if reading.is_foreign => Err(Fault::OnlyXlsx),
        b"PK" => Ods::new(file).map(Sheets::Ods).map_err(damaged),
        _ => Xls::new(file).map(Sheets::Xls).map_err(damaged),
    }
}

struct Archive {
    is_open_document: bool,
}

/// Refuses an archive that unpacks past `max_bytes`: at once if it says so, and otherwise when it does.
fn check_archive(file: &mut BufReader<File>, max_bytes: usize) -> Result<Archive, Fault> {
    let mut archive = zip::ZipArchive::new(file).map_err(damaged)?;
    if archive.decompressed_size() > Some(max_bytes as u128) {
        return Err(Fault::UnpacksTooLarge { max_bytes });
    }
    let mut left = max_bytes as u64;
    for index in 0..archive.len() {
        let mut part = archive.by_index(index).map_err(damaged)?.take(left.saturating_add(1));
        let size = io::copy(&mut part, &mut io::sink()).map_err(damaged)?;
        left = left.checked_sub(size).ok_or(Fault::UnpacksTooLarge { max_bytes })?;
    }
    Ok(Archive { is_open_document: archive.index_for_name("content.xml").is_some() })
}

/// The sheet to read; and where that is a guess, the others that could have been meant.
fn choose_sheet(
    workbook: &mut Workbook,
    reading: &Reading,
) -> Result<(String, Vec<String>), Fault> {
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

/// A warning if one of a sheet's first cells has a formula but no value, as some libraries write them.
fn uncomputed_formula(workbook: &mut Workbook, sheet: &str) -> Option<String> {
    const LOOKED_AT: usize = 2_000;
    let Sheets::Xlsx(xlsx) = workbook else { return None };
    let mut reader = xlsx.worksheet_cells_reader(sheet).ok()?;
    let mut cells = std::iter::from_fn(|| reader.next_cell_with_formula().ok()?).take(LOOKED_AT);
    let (row, _) = cells.find(|it| it.formula.is_some() && it.value == DataRef::Empty)?.pos;
    Some(format!(
        "row {} has a formula without a saved value, which reads as empty; open the workbook in a \
         spreadsheet and save it",
        row + 1
    ))
}

fn top(workbook: &mut Workbook, sheet: &str) -> Result<Vec<Record>, Fault> {
    records(workbook, sheet)?.take(SAMPLE).collect()
}

/// The rows of a sheet that are not blank.
fn records<'a>(workbook: &'a mut Workbook, sheet: &str) -> Result<Records<'a>, Fault> {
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
    /// The columns that Excel has.
    const WIDEST: usize = 16_384;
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
