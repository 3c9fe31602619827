//! Makes rows and columns of a sheet's records, once its header has been found.

use std::collections::BTreeMap;

use super::footer::Footer;
use super::header::{Layout, SAMPLE};
use super::records::Record;
use super::{Fault, Found, Reading, Row, Spool, survey};

/// More blank lines than this are no empty cells, but the way to a stray one.
const MOST_BLANKS: usize = 1_000;

pub(super) fn build(
    records: impl Iterator<Item = Result<Record, Fault>>,
    layout: Layout,
    reading: &Reading,
    spool: &mut Spool,
) -> Result<Found, Fault> {
    let mut records = records
        .skip_while(|record| record.as_ref().is_ok_and(|record| record.line < layout.header_line));
    let header = records.next().ok_or(Fault::NoRows)??;
    let mut top: Vec<Record> = records.by_ref().take(SAMPLE).collect::<Result<_, _>>()?;
    let extra = reading
        .header_rows
        .map_or_else(|| survey::extra_header_rows(&header, &top), |rows| rows.saturating_sub(1));
    let subheader: Vec<Record> = top.drain(..extra.min(top.len())).collect();
    let doubt = survey::doubt(&top, 1 + subheader.len()).filter(|_| reading.header_rows.is_none());

    // One without a name, such as the index that pandas writes, is named by its position below.
    let headers = || [&header].into_iter().chain(&subheader);
    let name =
        |position| headers().map(|record| record.text(position)).find(|name| !name.is_empty());
    let names: Vec<Option<&str>> =
        (0..headers().map(Record::extent).max().unwrap_or(0)).map(name).collect();
    let mut grid = Grid::new(&header, &names, &top, layout.delimiter);
    // Exports that were joined end to end repeat their header.
    let is_wide = header.extent() > 1;
    let is_header = |record: &Record| is_wide && headers().any(|it| it.cells == record.cells);
    for record in top.into_iter().map(Ok).chain(records) {
        let record = record?;
        if !is_header(&record) {
            grid.add(record, spool)?;
        }
    }
    grid.check_widths()?;
    spool.dropped = (0..grid.in_use.len()).filter(|position| !grid.in_use[*position]).collect();
    let name = |position| name(position).map_or(format!("column {}", position + 1), String::from);
    let columns: Vec<String> =
        (0..grid.in_use.len()).filter(|position| grid.in_use[*position]).map(name).collect();
    spool.width = columns.len();
    Ok(Found {
        columns,
        warnings: doubt.into_iter().chain(grid.footer.warning()).collect(),
        ..Found::default()
    })
}

struct Grid<'a> {
    header: &'a Record,
    /// The cells up to the last that has a name.
    named: usize,
    /// Of a text whose rows have several cells.
    delimiter: Option<char>,
    /// In a single column, an empty line is an empty cell. In a wider table it is no row at all.
    keeps_blanks: bool,
    in_use: Vec<bool>,
    weight: usize,
    /// The first line of each number of cells.
    widths: BTreeMap<usize, usize>,
    footer: Footer,
}

impl<'a> Grid<'a> {
    fn new(
        header: &'a Record,
        names: &[Option<&str>],
        top: &[Record],
        delimiter: Option<char>,
    ) -> Self {
        let mut filled =
            top.iter().chain([header]).flat_map(Record::filled).map(|(position, _)| position);
        let first = filled.next();
        Self {
            header,
            named: names.len(),
            delimiter,
            keeps_blanks: filled.all(|position| Some(position) == first),
            in_use: names.iter().map(Option::is_some).collect(),
            weight: Spool::weight(names.iter().flatten().copied()),
            widths: BTreeMap::new(),
            footer: Footer::default(),
        }
    }

    fn add(&mut self, mut record: Record, spool: &mut Spool) -> Result<(), Fault> {
        let (line, extent) = (record.line, record.extent());
        if extent > self.named {
            self.overfull(line)?;
        }
        if extent > 0 {
            self.widths.entry(record.cells.len()).or_insert(line);
        }
        self.in_use.resize(self.in_use.len().max(extent), false);
        for (position, _) in record.filled() {
            let is_new = !std::mem::replace(&mut self.in_use[position], true);
            self.weight += if is_new { Spool::weight(["column 00"].into_iter()) } else { 0 };
        }
        let is_stray = record.blanks_before > MOST_BLANKS;
        self.footer.see(&record, is_stray);

        if self.keeps_blanks && !is_stray {
            for line in line - record.blanks_before..line {
                spool.push(&Row { line, cells: Vec::new() }, self.weight)?;
            }
        }
        if extent > 0 || self.keeps_blanks {
            record.cells.truncate(extent.max(self.named));
            spool.push(&Row { line, cells: record.cells }, self.weight)?;
        }
        Ok(())
    }

    /// An extra cell shows an unquoted delimiter even when it is empty, unless every record has it.
    fn check_widths(&self) -> Result<(), Fault> {
        let usual =
            self.widths.keys().next().map_or(0, |least| self.header.cells.len().max(*least));
        let first = self.widths.range(usual + 1..).map(|(_, line)| *line).min();
        first.map_or(Ok(()), |line| self.overfull(line))
    }

    /// Refuses a line that an unquoted delimiter may have pushed to the right.
    fn overfull(&self, line: usize) -> Result<(), Fault> {
        let header = self.header.line;
        self.delimiter
            .map_or(Ok(()), |delimiter| Err(Fault::ExtraCells { line, header, delimiter }))
    }
}
