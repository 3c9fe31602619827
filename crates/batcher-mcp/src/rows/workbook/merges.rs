//! Merged cells. A file has their value only in the first, where a person sees it in all.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use calamine::Dimensions;

use super::WIDEST;
use crate::rows::records::Record;
use crate::rows::{Cell, snake_case};

/// What the copies of one value may take in a row.
const MOST_COPIED_BYTES: usize = 1 << 20;

/// The last line and column of each, by its first line and column.
#[derive(Default)]
pub(super) struct Merges(HashMap<(usize, usize), (usize, usize)>);

impl FromIterator<Dimensions> for Merges {
    fn from_iter<T: IntoIterator<Item = Dimensions>>(areas: T) -> Self {
        let place = |(row, column)| (row as usize + 1, (column as usize).min(WIDEST - 1));
        Self(areas.into_iter().map(|area| (place(area.start), place(area.end))).collect())
    }
}

impl Merges {
    /// Makes one header of the record at `line` among the `top`, and those that share merged headings
    /// with it. Returns that header's line, and how many it was made of.
    pub fn join_headings(&self, top: &mut [Record], line: usize, most: usize) -> (usize, usize) {
        let mut first = top.iter().position(|record| record.line == line).unwrap_or_default();
        while first > 0 && most > 1 && self.joined(&top[first - 1], &top[first]).is_some() {
            first -= 1;
        }
        let mut last = first;
        while let [upper, lower, ..] = &top[last..]
            && last + 1 - first < most
            && let Some(header) = self.joined(upper, lower)
        {
            last += 1;
            top[last] = header;
        }
        (top[last].line.max(line), last + 1 - first)
    }

    /// The names of both, if `lower` has several under a heading of `upper`, and none under the others.
    fn joined(&self, upper: &Record, lower: &Record) -> Option<Record> {
        // A single one is a title.
        if upper.line + 1 != lower.line || upper.filled().count() < 2 {
            return None;
        }
        let mut uses: HashMap<String, usize> = HashMap::new();
        lower.filled().for_each(|(_, name)| *uses.entry(snake_case(name)).or_default() += 1);
        let (mut header, mut has_group, mut next) = (lower.clone(), false, 0);
        header.cells.resize(upper.cells.len().max(lower.cells.len()), Cell::EMPTY);
        for (first, heading) in upper.filled() {
            let last = self.0.get(&(upper.line, first)).map_or(first, |(_, last)| *last);
            let below = (first.max(next)..=last).filter(|at| !lower.text(*at).is_empty());
            match below.collect::<Vec<_>>().as_slice() {
                [] => header.cells[first] = Cell::Text(heading.into()),
                [_] => return None,
                several => {
                    has_group = true;
                    // The heading tells apart what would be repeated, as in `May price`.
                    for &at in several.iter().filter(|at| uses[&snake_case(lower.text(**at))] > 1) {
                        header.cells[at] = Cell::Text(format!("{heading} {}", lower.text(at)));
                    }
                }
            }
            next = next.max(last + 1);
        }
        has_group.then_some(header)
    }

    /// A function that takes a sheet's records in order, and fills in their merged cells.
    pub fn spread_below(&self, header: Option<Record>) -> impl FnMut(Record) -> Record {
        let header_line = header.as_ref().map_or(0, |it| it.line);
        let named: BTreeSet<usize> =
            header.iter().flat_map(Record::filled).map(|(at, _)| at).collect();
        // For each column, the value that reaches into it, and down to which line.
        let mut reaching: BTreeMap<usize, (usize, Cell)> = BTreeMap::new();
        move |mut record| {
            if self.0.is_empty() || record.line <= header_line {
                return record;
            }
            reaching.retain(|_, (last_line, _)| record.line <= *last_line);
            // A note across the table is the value of no column.
            let is_banner = reaching.is_empty() && record.filled().count() == 1;
            for (first, text) in record.filled() {
                let merge = self.0.get(&(record.line, first));
                if let Some(&(last_line, last)) = merge.filter(|_| !reaching.contains_key(&first)) {
                    let copies = if is_banner { 0 } else { MOST_COPIED_BYTES / text.len() };
                    // Columns without a name only make another one wider.
                    let others =
                        named.range(first + 1..).take_while(|at| **at <= last).take(copies);
                    let columns = others.copied().chain([first]);
                    reaching
                        .extend(columns.map(|at| (at, (last_line, record.cells[first].clone()))));
                }
            }
            for (&at, (_, cell)) in &reaching {
                record.cells.resize(record.cells.len().max(at + 1), Cell::EMPTY);
                if record.cells[at].is_blank() {
                    record.cells[at] = cell.clone();
                }
            }
            record
        }
    }
}
