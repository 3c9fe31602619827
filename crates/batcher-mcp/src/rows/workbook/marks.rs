//! What a sheet shows besides its values: merged cells, links, totals, hidden rows and the look of numbers.

use std::collections::{HashMap, HashSet};

use calamine::Dimensions;
use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, Event};

use super::archive::{Archive, attribute};
use super::merges::Merges;
use super::values::Look;
use crate::rows::records::Record;
use crate::rows::{Cell, Fault};

const WORKBOOK: &str = "xl/workbook.xml";
/// Excel opens no sheet with more.
const MOST_LINKS: usize = 65_530;

#[derive(Default)]
pub(super) struct Marks {
    pub merges: Merges,
    /// The lines that a table marks as its totals.
    pub totals: HashSet<usize>,
    /// Addresses, and how numbers look, by row and column from 0.
    links: HashMap<(u32, u32), String>,
    pub looks: HashMap<(u32, u32), Look>,
    pub hidden_lines: Vec<usize>,
    /// The first line with a formula but no value, as some libraries write them.
    uncomputed: Option<usize>,
}

/// The cell that is being read.
#[derive(Default)]
struct OpenCell {
    name: Option<String>,
    /// As XML spells it.
    formula: Option<String>,
    is_in_formula: bool,
    has_value: bool,
}

impl Marks {
    pub fn of_merges(merges: Vec<Dimensions>) -> Self {
        Self { merges: merges.into_iter().collect(), ..Self::default() }
    }

    /// In one pass over a sheet of an `.xlsx`. The library would take one for each kind, and knows
    /// neither hidden rows nor totals.
    pub fn read(archive: &mut Archive, sheet: &str) -> Result<Self, Fault> {
        let mut id = None;
        archive.tags(WORKBOOK, "sheet", |tag| {
            if attribute(tag, "name").is_some_and(|name| name == sheet) {
                id = attribute(tag, "id");
            }
        })?;
        let part = archive.targets(WORKBOOK)?.remove(&id.unwrap_or_default()).unwrap_or_default();
        let targets = archive.targets(&part)?;
        let target = |tag: &BytesStart<'_>| targets.get(&attribute(tag, "id")?);
        let area = |tag: &BytesStart<'_>| area(&attribute(tag, "ref")?);

        let (mut marks, mut cell, mut line) = (Self::default(), OpenCell::default(), 0usize);
        let (mut merges, mut tables) = (Vec::new(), HashSet::new());
        archive.events(&part, |event| match event {
            Event::Start(tag) => match tag.local_name().as_ref() {
                "row" => {
                    let stated = attribute(&tag, "r").and_then(|it| it.parse().ok());
                    line = stated.unwrap_or(line.saturating_add(1));
                    let is_hidden =
                        matches!(attribute(&tag, "hidden").as_deref(), Some("1" | "true"));
                    marks.hidden_lines.extend(is_hidden.then_some(line));
                }
                "c" => {
                    // A formula that has come to an empty text has only this type to show for it.
                    let has_value = attribute(&tag, "t").is_some_and(|it| it == "str");
                    cell =
                        OpenCell { name: attribute(&tag, "r"), has_value, ..OpenCell::default() };
                }
                "f" => (cell.formula, cell.is_in_formula) = (Some(String::new()), true),
                "mergeCell" => merges.extend(area(&tag)),
                "tablePart" => tables.extend(target(&tag)),
                "hyperlink" => {
                    let anchor = attribute(&tag, "location").map(|it| format!("#{it}"));
                    let address = target(&tag).map(|it| it.clone() + &anchor.unwrap_or_default());
                    marks.add_link(area(&tag).zip(address));
                }
                _ => {}
            },
            Event::Text(text) if cell.is_in_formula => {
                cell.formula.get_or_insert_default().push_str(&text)
            }
            Event::GeneralRef(name) if cell.is_in_formula => {
                cell.formula.get_or_insert_default().extend(["&", &name, ";"]);
            }
            Event::Text(text) => cell.has_value |= !text.trim().is_empty(),
            Event::End(tag) if tag.local_name().as_ref() == "c" => marks.close(&cell, line),
            Event::End(_) => cell.is_in_formula = false,
            _ => {}
        })?;
        for table in tables {
            archive.tags(table, "table", |tag| {
                let has_totals = attribute(tag, "totalsRowCount").is_some_and(|it| it != "0");
                marks
                    .totals
                    .extend(area(tag).filter(|_| has_totals).map(|it| it.end.0 as usize + 1));
            })?;
        }
        Ok(Self { merges: merges.into_iter().collect(), ..marks })
    }

    fn close(&mut self, cell: &OpenCell, line: usize) {
        let Some(formula) = &cell.formula else { return };
        if !cell.has_value {
            self.uncomputed.get_or_insert(line);
        }
        self.add_link(cell.name.as_deref().and_then(area).zip(address_in(formula)));
    }

    fn add_link(&mut self, link: Option<(Dimensions, String)>) {
        let Some((Dimensions { start, end }, address)) = link else { return };
        let places = (start.0..=end.0).flat_map(|row| (start.1..=end.1).map(move |it| (row, it)));
        for place in places.take(MOST_LINKS - self.links.len()) {
            // Excel allows no overlap, and no longer address.
            if address.len() > 2_080 || self.links.insert(place, address.clone()).is_some() {
                break;
            }
        }
    }

    /// The `record`, with the look of its numbers and the addresses that its cells lead to.
    pub fn apply(&self, mut record: Record) -> Record {
        for (column, cell) in (0..).zip(&mut record.cells) {
            let place = (record.line as u32 - 1, column);
            if let Some(look) = self.looks.get(&place) {
                look.apply(cell);
            }
            if let Some(address) = self.links.get(&place) {
                *cell = Cell::Link { shown: cell.clone().into(), address: address.clone() };
            }
        }
        record
    }

    pub fn warnings(&self, header_line: usize) -> impl Iterator<Item = String> {
        let uncomputed = self.uncomputed.map(|line| {
            format!(
                "row {line} has a formula without a saved value, which reads as empty; open the \
                 workbook in a spreadsheet and save it"
            )
        });
        let hidden: Vec<_> = self.hidden_lines.iter().filter(|line| **line > header_line).collect();
        let hidden = hidden.first().map(|first| {
            let rows = if hidden.len() == 1 { "row is" } else { "rows are" };
            format!(
                "{} hidden {rows} read like the others, from row {first} on; to leave out what a \
                 filter hides, copy the visible rows to a sheet of their own",
                hidden.len()
            )
        });
        uncomputed.into_iter().chain(hidden)
    }
}

/// The cells of a reference such as `B2` or `B2:C9`.
fn area(reference: &str) -> Option<Dimensions> {
    let place = |name: &str| {
        let (letters, digits) = name.split_at(name.find(|c: char| !c.is_ascii_uppercase())?);
        let column = letters.bytes().take(3).fold(0, |sum, it| sum * 26 + u32::from(it - b'A') + 1);
        Some((digits.parse::<u32>().ok()?.checked_sub(1)?, column.checked_sub(1)?))
    };
    let (start, end) = reference.split_once(':').unwrap_or((reference, reference));
    let (start, end) = place(start).zip(place(end))?;
    (start.0 <= end.0 && start.1 <= end.1).then_some(Dimensions { start, end })
}

/// The address of a `formula` such as `HYPERLINK("https://…", "Ticket")`, unless it is computed.
fn address_in(formula: &str) -> Option<String> {
    let arguments = unescape(formula.strip_prefix("HYPERLINK(")?).ok()?;
    let (address, rest) = arguments.strip_prefix('"')?.split_once('"')?;
    rest.starts_with([',', ')']).then(|| address.into())
}
