//! The marks of an OpenDocument sheet, of which the library reads only the values.

use calamine::Dimensions;
use quick_xml::events::{BytesStart, Event};

use super::WIDEST;
use super::archive::{Archive, attribute};
use super::marks::Marks;
use super::values::Look;
use crate::rows::Fault;

/// The rows that a sheet has.
const TALLEST: u32 = 1 << 20;

#[derive(Default)]
struct Walk {
    marks: Marks,
    merges: Vec<Dimensions>,
    /// The rows and the columns that the open elements stand for, since equal ones are written once.
    rows: std::ops::Range<u32>,
    columns: std::ops::Range<u32>,
    is_hidden: bool,
    has_value: bool,
    /// The text of the open cell, if that is a number.
    shown: Option<String>,
    /// How many elements are open inside a comment or a shape, whose text is not the cell's.
    aside: usize,
}

pub fn marks(archive: &mut Archive, sheet: &str) -> Result<Marks, Fault> {
    let (mut walk, mut is_in_sheet) = (Walk::default(), false);
    archive.events("content.xml", |event| match event {
        Event::Start(tag) if tag.local_name().as_ref() == "table" => {
            is_in_sheet = attribute(&tag, "name").is_some_and(|name| name == sheet)
        }
        Event::Start(tag) if is_in_sheet => walk.open(&tag),
        Event::End(tag) if is_in_sheet => walk.close(tag.local_name().as_ref()),
        Event::Text(text) if walk.aside == 0 => {
            walk.shown.iter_mut().for_each(|shown| shown.push_str(&text))
        }
        _ => {}
    })?;
    walk.marks.merges = walk.merges.into_iter().collect();
    Ok(walk.marks)
}

impl Walk {
    fn open(&mut self, tag: &BytesStart<'_>) {
        let count = |name| {
            attribute(tag, name)
                .and_then(|it| it.parse::<u32>().ok())
                .unwrap_or(1)
                .clamp(1, TALLEST)
        };
        match tag.local_name().as_ref() {
            _ if self.aside > 0 => self.aside += 1,
            "table-row" => {
                self.rows =
                    self.rows.end..TALLEST.min(self.rows.end + count("number-rows-repeated"));
                self.columns = 0..0;
                self.is_hidden = attribute(tag, "visibility").is_some_and(|it| it != "visible");
                self.has_value = false;
            }
            "table-cell" | "covered-table-cell" => {
                self.columns = self.columns.end
                    ..(WIDEST as u32).min(self.columns.end + count("number-columns-repeated"));
                let start = (self.rows.start, self.columns.start);
                let end = (
                    start.0 + count("number-rows-spanned") - 1,
                    start.1 + count("number-columns-spanned") - 1,
                );
                self.merges.extend((end != start).then_some(Dimensions { start, end }));
                let kind = attribute(tag, "value-type");
                self.has_value |= kind.is_some();
                self.shown = matches!(kind.as_deref(), Some("float" | "percentage" | "currency"))
                    .then(String::new);
            }
            "p" | "span" | "s" | "a" => {}
            _ if self.shown.is_some() => self.aside = 1,
            _ => {}
        }
    }

    fn close(&mut self, name: &str) {
        match name {
            _ if self.aside > 0 => self.aside -= 1,
            "table-cell" | "covered-table-cell" => {
                let Some(look) = self.shown.take().map(|it| Look::Shown(it.trim().into())) else {
                    return;
                };
                for row in self.rows.clone() {
                    self.marks
                        .looks
                        .extend(self.columns.clone().map(|column| ((row, column), look.clone())));
                }
            }
            "table-row" if self.is_hidden && self.has_value => {
                self.marks.hidden_lines.extend(self.rows.clone().map(|row| row as usize + 1))
            }
            _ => {}
        }
    }
}
