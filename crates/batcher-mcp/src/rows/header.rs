//! Finds a table's delimiter and its header, which may stand below a title.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::records::{Record, Records};
use super::{Cell, Fault, snake_case};

/// From the least common to the most, because the last of equals wins.
const DELIMITERS: [char; 4] = ['|', '\t', ';', ','];
/// How many records are looked at.
pub(super) const SAMPLE: usize = 50;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// `None` for a workbook, and for a single column, whose cells may hold any delimiter unquoted.
    pub delimiter: Option<char>,
    pub header_line: usize,
}

/// The top of a file as one delimiter splits it.
struct Split {
    delimiter: char,
    records: Vec<Record>,
}

pub(super) fn locate(text: &str, wanted: &[String]) -> Result<Layout, Fault> {
    let splits: Vec<_> = match declared_delimiter(text) {
        Some(delimiter) => vec![Split::new(text, delimiter, 2)],
        None => DELIMITERS.map(|delimiter| Split::new(text, delimiter, 1)).into(),
    };
    find(&splits, wanted).unwrap_or_else(|| {
        let mut records = Records::new(text, Some(splits[0].delimiter));
        Err(records.find_map(Result::err).unwrap_or(Fault::NoRows))
    })
}

/// The same among the `top` records of a workbook's sheet.
pub(super) fn among(mut top: Vec<Record>, wanted: &[String]) -> Result<Layout, Fault> {
    // As if it had been saved as CSV.
    let width = top.iter().map(|record| record.cells.len()).max().unwrap_or(0);
    top.iter_mut().for_each(|record| record.cells.resize(width, Cell::EMPTY));
    let layout = find(&[Split { delimiter: ',', records: top }], wanted).ok_or(Fault::NoRows)??;
    Ok(Layout { delimiter: None, ..layout })
}

fn find(splits: &[Split], wanted: &[String]) -> Option<Result<Layout, Fault>> {
    let wanted = wanted.iter().map(|name| snake_case(name)).collect();
    by_names(splits, &wanted).or_else(|| by_shape(splits)).or_else(|| {
        // One column, perhaps with empty ones beside it.
        let firsts = splits.iter().filter_map(|split| Some((split, split.records.first()?)));
        firsts
            .max_by_key(|(_, first)| first.cells.len())
            .map(|(split, first)| Ok(split.layout(first)))
    })
}

/// The delimiter that a first line such as `sep=;` names for Excel.
fn declared_delimiter(text: &str) -> Option<char> {
    let line = text.lines().next()?.trim_start_matches('"').to_lowercase();
    let mut rest = line.strip_prefix("sep=")?.chars();
    rest.next().filter(|_| !rest.any(char::is_alphanumeric))
}

/// The first record that holds the most of the `wanted` names.
fn by_names(splits: &[Split], wanted: &HashSet<String>) -> Option<Result<Layout, Fault>> {
    let names = |record: &Record| {
        let cells = record.filled().map(|(_, cell)| snake_case(cell));
        cells.filter(|name| wanted.contains(name)).collect::<HashSet<_>>().len()
    };
    let candidates = || {
        let all = splits.iter().flat_map(|r| r.possible_headers().map(move |header| (r, header)));
        all.filter(|(_, header)| names(header) > 0)
    };
    let (split, header) = candidates()
        .max_by_key(|(_, header)| (names(header), Reverse(header.line), header.cells.len()))?;

    // A title can be the very word that is wanted.
    let is_lone = header.filled().count() == 1;
    let rival = candidates().find(|(_, other)| is_lone && other.filled().count() > 1);
    Some(match rival {
        Some((split, rival)) => Err(split.two_headers(header, rival)),
        None => Ok(split.layout(header)),
    })
}

/// The first record of several cells, under the delimiter that gives most rows as many.
fn by_shape(splits: &[Split]) -> Option<Result<Layout, Fault>> {
    let candidates = splits.iter().filter_map(|split| {
        let at = split.records.iter().position(|record| record.filled().count() > 1)?;
        let (titles, [header, rows @ ..]) = split.records.split_at(at) else { return None };
        let alike = rows.iter().filter(|row| row.cells.len() == header.cells.len()).count();
        // Below a first line of one cell, anything less regular is prose with commas in it.
        let is_table = titles.is_empty() || (alike > 0 && alike == rows.len());
        is_table.then_some((split, titles.last(), header, alike))
    });
    let (split, title, header, _) =
        candidates.max_by_key(|(_, _, header, alike)| (*alike, header.cells.len()))?;
    Some(match title {
        Some(title) if title.cells.len() == 1 && title.line + 1 == header.line => {
            Err(split.two_headers(&split.records[0], header))
        }
        _ => Ok(split.layout(header)),
    })
}

impl Split {
    fn new(text: &str, delimiter: char, first_line: usize) -> Self {
        let records = Records::new(text, Some(delimiter)).map_while(Result::ok);
        let records = records.filter(|record| record.line >= first_line && record.extent() > 0);
        let records = records.take(SAMPLE).collect();
        Self { delimiter, records }
    }

    /// The records with nothing but titles above them. A line as full as the one directly below
    /// it is a part of the table.
    fn possible_headers(&self) -> impl Iterator<Item = &Record> {
        let below_titles = self.records.windows(2).filter(|pair| {
            let (above, record) = (&pair[0], &pair[1]);
            above.line + 1 < record.line || above.filled().count() < record.filled().count().max(2)
        });
        self.records.first().into_iter().chain(below_titles.map(|pair| &pair[1]))
    }

    fn layout(&self, header: &Record) -> Layout {
        let delimiter = (header.cells.len() > 1).then_some(self.delimiter);
        Layout { delimiter, header_line: header.line }
    }

    fn two_headers(&self, first: &Record, second: &Record) -> Fault {
        Fault::TwoHeaders { first: first.line, second: second.line, delimiter: self.delimiter }
    }
}
