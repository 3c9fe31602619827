//! The tables of an HTML page as one sheet, which is how Excel opens it.

use std::collections::HashMap;

use calamine::Dimensions;
use html5gum::{DefaultEmitter, StartTag, Token, Tokenizer};

use super::Placed;
use crate::rows::Cell;

/// HTML allows no more columns to a cell.
const LONGEST_SPAN: u32 = 1_000;

#[derive(Default)]
struct Sheet {
    cells: Vec<Placed>,
    merges: Vec<Dimensions>,
    /// The rows that have begun, and the next column of the last one.
    rows: u32,
    column: u32,
    /// For a column where a cell of several rows starts, that cell's last row and column.
    row_spans: HashMap<u32, (u32, u32)>,
    /// The row, column and text of the cell that is being read.
    open: Option<(u32, u32, String)>,
}

/// The cells, and which of them are merged.
pub(super) fn table(html: &str) -> (Vec<Placed>, Vec<Dimensions>) {
    let (mut sheet, mut emitter) = (Sheet::default(), DefaultEmitter::default());
    // So that what scripts and styles hold is not taken for tags.
    emitter.naively_switch_states(true);
    for token in Tokenizer::new_with_emitter(html, emitter).flatten() {
        match token {
            Token::StartTag(tag) => match tag.name.as_slice() {
                b"tr" => {
                    sheet.close_cell();
                    (sheet.rows, sheet.column) = (sheet.rows + 1, 0);
                }
                b"td" | b"th" => sheet.open_cell(&tag),
                b"br" | b"p" | b"div" | b"li" => sheet.write("\n"),
                _ => {}
            },
            Token::EndTag(tag)
                if matches!(tag.name.as_slice(), b"td" | b"th" | b"tr" | b"table") =>
            {
                sheet.close_cell();
            }
            Token::String(text) => sheet.write(&String::from_utf8_lossy(&text).replace('\n', " ")),
            _ => {}
        }
    }
    sheet.close_cell();
    (sheet.cells, sheet.merges)
}

impl Sheet {
    fn open_cell(&mut self, tag: &StartTag<()>) {
        self.close_cell();
        let row = self.rows.saturating_sub(1);
        while let Some((_, last)) =
            self.row_spans.get(&self.column).filter(|(last, _)| row <= *last)
        {
            self.column = last + 1;
        }
        let more = |name: &[u8]| {
            let span =
                tag.attributes.get(name).and_then(|it| str::from_utf8(it).ok()?.parse().ok());
            span.unwrap_or(1u32).clamp(1, LONGEST_SPAN) - 1
        };
        let (start, end) =
            ((row, self.column), (row + more(b"rowspan"), self.column + more(b"colspan")));
        if start != end {
            self.merges.push(Dimensions { start, end });
            self.row_spans.insert(self.column, end);
        }
        self.open = Some((row, self.column, String::new()));
        // A row that is wider is refused later.
        self.column = (end.1 + 1).min(u16::MAX.into());
    }

    fn write(&mut self, more: &str) {
        self.open.iter_mut().for_each(|(.., text)| text.push_str(more));
    }

    fn close_cell(&mut self) {
        let Some((row, column, text)) = self.open.take() else { return };
        let lines = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        let text = lines.collect::<Vec<_>>().join("\n");
        self.cells.push((row as usize, column as usize, Cell::Text(text.trim().into())));
    }
}
