//! A PDF's pieces of text as lines, with a bar at each wide gap, so that the rows of a table stay rows.
//!
//! The library's own Markdown is not used. It takes a total under a heading for a page number, and merges a table's rows.

use std::ops::Range;

use pdf_inspector::TextItem;
use pdf_inspector::extractor::{TextLine, group_into_lines_preserving_all_text};

/// A table ends at a gap of so many times the height of its text.
const TABLE_GAP: f32 = 5.0;

struct Cell {
    text: String,
    /// From its left edge to its right.
    span: Range<f32>,
}

pub fn text(mut items: Vec<TextItem>) -> String {
    items.sort_by(|a, b| a.page.cmp(&b.page).then(b.line_y().total_cmp(&a.line_y())));
    let is_level = |a: &TextItem, b: &TextItem| {
        a.page == b.page && a.line_y() - b.line_y() <= a.height.min(b.height) / 2.0
    };
    let (mut lines, mut columns, mut above) = (Vec::new(), Vec::new(), f32::MIN);
    for line in items.chunk_by(is_level) {
        if (above - line[0].y).abs() > TABLE_GAP * line[0].height {
            columns.clear();
        }
        above = line[0].y;
        let cells = cells(line.to_vec());
        let texts = in_columns(&cells, &columns).unwrap_or_else(|| {
            if cells.len() > 2 {
                columns = cells.iter().map(|cell| cell.span.clone()).collect();
            }
            cells.iter().map(|cell| cell.text.as_str()).collect()
        });
        lines.push(texts.join(" | "));
    }
    lines.join("\n")
}

fn cells(mut line: Vec<TextItem>) -> Vec<Cell> {
    line.sort_by(|a, b| a.x.total_cmp(&b.x));
    // Some writers make bold by printing twice.
    line.dedup_by(|b, a| a.text == b.text && b.x - a.x < a.height / 10.0);
    let is_close = |a: &TextItem, b: &TextItem| b.x - (a.x + a.width) < a.height.max(b.height);
    let cell = |items: &[TextItem]| {
        // The library knows where spaces belong, and which scripts run from the right.
        let parts = group_into_lines_preserving_all_text(items.to_vec());
        let text = parts.iter().map(TextLine::text).collect::<Vec<_>>().join(" ").trim().into();
        Cell {
            text,
            span: items[0].x..items.iter().map(|it| it.x + it.width).fold(f32::MIN, f32::max),
        }
    };
    line.chunk_by(is_close).map(cell).collect()
}

/// The texts of a row that has fewer `cells` than its table has `columns`, with an empty one for each that it skips.
/// Without those, a credit would read as a debit. `None` unless each cell stands under a column of its own.
fn in_columns<'a>(cells: &'a [Cell], columns: &[Range<f32>]) -> Option<Vec<&'a str>> {
    if !(2..columns.len()).contains(&cells.len()) {
        return None;
    }
    let (mut texts, mut rest) = (Vec::new(), columns.iter());
    for Cell { text, span } in cells {
        let skipped = rest.position(|column| column.start < span.end && span.start < column.end)?;
        texts.extend(std::iter::repeat_n("", skipped).chain([text.as_str()]));
    }
    Some(texts)
}
