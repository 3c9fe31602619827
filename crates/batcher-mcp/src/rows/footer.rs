//! Notices totals and notes at the end of a table, where its file does not mark them.

use super::records::Record;

/// How the first cell of a row of totals reads.
const TOTALS: [&str; 8] =
    ["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "totaal"];

#[derive(Default)]
pub(super) struct Footer {
    /// The fewest cells that an ordinary row has filled.
    fewest: Option<usize>,
    /// Where the rows begin that no ordinary one has followed.
    line: Option<usize>,
}

impl Footer {
    /// Takes the next row, which `is_stray` if it stands far below the others.
    pub fn see(&mut self, record: &Record, is_stray: bool) {
        let Some((_, first)) = record.filled().next() else { return };
        let filled = record.filled().count();
        let is_total = TOTALS.iter().any(|it| first.trim_end_matches(':').eq_ignore_ascii_case(it));
        let is_apart = record.blanks_before > 0 || self.line.is_some();
        let is_sentence = filled == 1 && first.contains(' ');
        let is_note = (is_apart || is_sentence) && self.fewest.is_some_and(|it| filled < it);
        if is_total || is_note || is_stray {
            self.line.get_or_insert(record.line);
        } else {
            *self = Self { fewest: Some(self.fewest.unwrap_or(filled).min(filled)), line: None };
        }
    }

    pub fn warning(&self) -> Option<String> {
        self.line.map(|line| {
            format!(
                "from row {line} on, the table seems to hold totals or notes, which are taken for \
                 rows. If so, delete them, or stop above them with --limit (`limit`)"
            )
        })
    }
}
