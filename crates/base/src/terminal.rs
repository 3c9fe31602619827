//! Figures and tables for people at a terminal.

use std::borrow::Cow;

use unicode_width::UnicodeWidthStr;

use crate::text::excerpt;

/// A heading, and a cell for each row.
pub struct Column {
    pub heading: &'static str,
    pub cells: Vec<Option<String>>,
    pub is_figure: bool,
}

/// A column is left out if none of its cells has a value. Figures are aligned to the right.
pub fn table(columns: impl IntoIterator<Item = Column>) -> String {
    let mut lines: Vec<String> = Vec::new();
    for Column { heading, cells, is_figure } in columns {
        if cells.iter().all(Option::is_none) {
            continue;
        }
        let cells = cells.into_iter().map(|cell| cell.unwrap_or("-".into()));
        let cells: Vec<String> = [heading.into()].into_iter().chain(cells).collect();
        let width = cells.iter().map(|cell| cell.width()).max().unwrap_or(0);
        let gap = if lines.is_empty() { "" } else { "  " };
        lines.resize(cells.len(), String::new());
        for (line, cell) in lines.iter_mut().zip(cells) {
            let padding = " ".repeat(width - cell.width());
            *line +=
                &if is_figure { [gap, &padding, &cell] } else { [gap, &cell, &padding] }.concat();
        }
    }
    lines.iter().map(|line| line.trim_end()).collect::<Vec<_>>().join("\n")
}

/// At most `limit` characters of `text`, with those spelt out that would command the terminal or reorder
/// the line.
pub fn printable(text: &str, limit: usize) -> String {
    let spell =
        |c: char| if is_command(c) { c.escape_default().to_string() } else { c.to_string() };
    excerpt(text, limit).chars().map(spell).collect()
}

/// The same for whole lines of output, whose tabs and line breaks stay. JSON keeps its meaning.
pub fn inert(text: &str) -> Cow<'_, str> {
    let is_spelt = |c: char| is_command(c) && c != '\n' && c != '\t';
    if !text.contains(is_spelt) {
        return text.into();
    }
    let spell =
        |c: char| if is_spelt(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    text.chars().map(spell).collect()
}

fn is_command(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn thousands(number: impl Into<i128>) -> String {
    let number = number.into();
    match (number / 1000, number.abs() % 1000) {
        (0, _) => number.to_string(),
        (high, low) => format!("{},{low:03}", thousands(high)),
    }
}

pub fn dollars(usd: f64) -> String {
    let (sign, amount) = (if usd < 0.0 { "-" } else { "" }, usd.abs());
    let places = match amount {
        0.0 | 1.0.. => 2,
        0.001.. => 4,
        _ => 6,
    };
    format!("{sign}${amount:.places$}")
}

/// `word` as a POSIX shell reads it back.
pub fn quoted(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_as_people_write_them() {
        assert_eq!(
            [0, -999, -1_001, 1_234_567].map(thousands),
            ["0", "-999", "-1,001", "1,234,567"]
        );
        assert_eq!([12.5, -0.0123, 0.000_02].map(dollars), ["$12.50", "-$0.0123", "$0.000020"]);
    }

    #[test]
    fn json_without_commands_is_the_same_json() {
        let value = serde_json::json!({"a\u{9b}2J": "\x1b]0;x\x07\u{202e}\n"});
        let shown = inert(&format!("{value:#}")).into_owned();
        assert!(
            shown.is_ascii() && serde_json::from_str::<serde_json::Value>(&shown).unwrap() == value
        );
    }

    #[test]
    fn a_name_cannot_command_the_terminal() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}", 60), r"é\u{1b}[2J\n\u{202e}");
    }
}
