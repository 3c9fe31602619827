//! The metrics as a table for a terminal.

use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::spell;
use unicode_width::UnicodeWidthStr;

use crate::metrics::{Metrics, Scope, Summary};

/// A heading, and how to fill a cell. A column is left out if none of its cells has a value.
type Column = (&'static str, fn(&Metrics) -> Option<String>);

const COLUMNS: [Column; 14] = [
    ("Tasks", |m| Some(thousands(m.task_count))),
    ("Batched", |m| Some(thousands(m.batched_prompts_total))),
    ("Success", |m| (m.task_count > 0).then(|| format!("{}%", m.success_rate.0))),
    ("Avg time", |m| (m.task_count > 0).then(|| spell(m.avg_duration_ms))),
    ("Requests", |m| Some(thousands(m.requests_total))),
    ("Avoided", |m| Some(thousands(m.requests_saved))),
    ("Tokens", |m| Some(thousands(m.total_tokens))),
    ("Unreported", |m| m.unreported_tokens.map(thousands)),
    ("Tokens saved", |m| Some(thousands(m.tokens_saved_via_batching))),
    ("Agreement", |m| {
        let percent = (m.audit_agreement?.0 * 1e4).round() / 1e2;
        Some(format!("{percent}% of {} checked", thousands(m.audit_checked?)))
    }),
    ("Cost", |m| m.estimated_cost_usd.map(|usd| dollars(usd.0))),
    ("Cost saved", |m| m.estimated_savings_usd.map(|usd| dollars(usd.0))),
    ("Deduplicated", |m| m.deduplicated_tasks.map(thousands)),
    ("Dedupe saved", |m| {
        let tokens =
            m.tokens_saved_via_dedupe.map(|tokens| format!("{} tokens", thousands(tokens)));
        m.dedupe_savings_usd.map(|usd| dollars(usd.0)).or(tokens)
    }),
];

pub fn render(summary: &Summary, scope: &Scope) -> String {
    if summary.companies.is_empty() {
        return match (scope.company(), scope.span()) {
            (None, None) => "Nothing is recorded yet. Run batcher-mcp with the same --data-dir.\n",
            _ => "Nothing is recorded for that --company and --timeframe.\n",
        }
        .into();
    }
    let companies = summary.companies.iter().map(|one| (printable(&one.company), &one.metrics));
    let total = (summary.companies.len() > 1).then(|| ("Total".to_owned(), &summary.total));
    let (names, rows): (Vec<String>, Vec<&Metrics>) = companies.chain(total).unzip();

    let mut lines = vec![String::new(); rows.len() + 1];
    for (line, (name, padding)) in lines.iter_mut().zip(padded("Company", names)) {
        *line += &format!("{name}{padding}");
    }
    for (heading, cell) in COLUMNS {
        if rows.iter().any(|row| cell(row).is_some()) {
            let cells = rows.iter().map(|row| cell(row).unwrap_or("-".into())).collect();
            for (line, (cell, padding)) in lines.iter_mut().zip(padded(heading, cells)) {
                *line += &format!("  {padding}{cell}");
            }
        }
    }
    lines.join("\n") + "\n\nSavings are estimates, against sending each task alone.\n"
}

/// A column's cells, each with the spaces that bring it to the column's width.
fn padded(heading: &str, mut cells: Vec<String>) -> impl Iterator<Item = (String, String)> {
    cells.insert(0, heading.into());
    let width = cells.iter().map(|cell| cell.width()).max().unwrap_or(0);
    cells.into_iter().map(move |cell| {
        let padding = " ".repeat(width - cell.width());
        (cell, padding)
    })
}

/// Spells out the characters that would command the terminal or reorder the row.
fn printable(name: &str) -> String {
    let spell = |c: char| match c {
        '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => c.escape_default().to_string(),
        _ if c.is_control() => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    excerpt(name, 60).chars().map(spell).collect()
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
    fn a_name_cannot_command_the_terminal() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }
}
