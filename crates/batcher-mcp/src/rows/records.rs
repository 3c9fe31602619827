//! Splits delimited text into cells.
//!
//! The `csv` crate never refuses: it lets an unclosed quote swallow the rows below, and drops the
//! quotes from `"Hi" she said`. Either would change a prompt without a word.

use super::header::Layout;
use super::{Cell, Fault};

/// A line of a sheet.
#[derive(Debug, Clone)]
pub(super) struct Record {
    pub line: usize,
    pub cells: Vec<Cell>,
    /// Blank lines between it and the record before.
    pub blanks_before: usize,
}

impl Record {
    /// The cells that are not blank, with their positions.
    pub fn filled(&self) -> impl Iterator<Item = (usize, &str)> {
        (0..self.cells.len()).map(|at| (at, self.text(at))).filter(|(_, cell)| !cell.is_empty())
    }

    /// The text at a `position`, without padding.
    pub fn text(&self, position: usize) -> &str {
        self.cells.get(position).map_or("", |cell| cell.as_str().trim())
    }

    /// The number of cells up to the last filled one.
    pub fn extent(&self) -> usize {
        self.filled().last().map_or(0, |(position, _)| position + 1)
    }
}

/// What a file's double quotes mean.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quoting {
    /// They enclose a cell, inside which they are written twice.
    Doubled,
    /// They enclose a cell, inside which they follow a backslash, as Spark writes them.
    Backslash,
    /// They hide no delimiter and no line break, as in most files with tabs.
    Plain,
}

impl Quoting {
    pub fn of(text: &str, Layout { delimiter, header_line }: Layout) -> Self {
        // A quoted cell of several lines would leave its first or its last one short of tabs.
        let lines = text.lines().skip(header_line - 1).enumerate();
        let lines = lines.filter(|(at, line)| *at == 0 || line.contains('"'));
        let mut tabs = lines.map(|(_, line)| line.matches('\t').count());
        let fits = |quoting| {
            let mut records = Records::quoted(text, delimiter, quoting);
            records.all(|record| record.is_ok()) && !records.has_stray_quote
        };
        if text.contains("\\\"") && !fits(Self::Doubled) && fits(Self::Backslash) {
            Self::Backslash
        } else if delimiter == Some('\t') && tabs.next().is_some_and(|n| tabs.all(|it| it == n)) {
            Self::Plain
        } else {
            Self::Doubled
        }
    }

    /// The inside of a cell whose opening quote comes before `text`, and what follows its closing one.
    fn close(self, text: &str) -> Option<(String, &str)> {
        let (mut inside, mut rest) = (String::new(), text.chars());
        loop {
            match (self, rest.next()?, rest.clone().next()) {
                (Self::Backslash, '\\', Some('"' | '\\'))
                | (Self::Doubled | Self::Plain, '"', Some('"')) => inside.extend(rest.next()),
                (_, '"', _) => return Some((inside, rest.as_str())),
                (Self::Plain, '\t' | '\n', _) => return None,
                (_, other, _) => inside.push(other),
            }
        }
    }
}

/// The records of a text, less its blank lines. Without a delimiter, each is one cell.
pub(super) struct Records<'a> {
    rest: &'a str,
    line: usize,
    delimiter: Option<char>,
    quoting: Quoting,
    /// A cell has begun with a quote that did not enclose it.
    has_stray_quote: bool,
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, delimiter: Option<char>) -> Self {
        Self::quoted(text, delimiter, Quoting::Doubled)
    }

    pub fn quoted(text: &'a str, delimiter: Option<char>, quoting: Quoting) -> Self {
        Self { rest: text, line: 1, delimiter, quoting, has_stray_quote: false }
    }

    fn record(&mut self) -> Result<Record, Fault> {
        let mut record = Record { line: self.line, cells: Vec::new(), blanks_before: 0 };
        loop {
            record.cells.push(Cell::Text(self.cell()?));
            let mut rest = self.rest.chars();
            let end = rest.next();
            self.rest = rest.as_str();
            if end.is_none_or(|end| end == '\n') {
                self.line += 1;
                return Ok(record);
            }
        }
    }

    /// Takes one cell, and leaves the delimiter or line break that ends it.
    fn cell(&mut self) -> Result<String, Fault> {
        let text = self.skip_padding(self.rest);
        if let Some(opened) = text.strip_prefix('"') {
            match self.quoting.close(opened).map(|(it, after)| (it, self.skip_padding(after))) {
                Some((inside, after)) if after.chars().next().is_none_or(|c| self.ends_cell(c)) => {
                    self.rest = after;
                    self.line += inside.matches('\n').count();
                    return Ok(inside);
                }
                // Text after the quote makes it a part of the cell, unless it had a boundary to hide.
                Some((inside, _)) if !inside.contains(|c| self.ends_cell(c)) => {}
                None if self.quoting == Quoting::Plain => {}
                _ => return Err(Fault::UnclosedQuote { line: self.line }),
            }
            self.has_stray_quote = true;
        }
        let (cell, rest) = text.split_at(text.find(|c| self.ends_cell(c)).unwrap_or(text.len()));
        self.rest = rest;
        Ok(cell.trim_end().into())
    }

    fn ends_cell(&self, c: char) -> bool {
        c == '\n' || Some(c) == self.delimiter
    }

    fn skip_padding(&self, text: &'a str) -> &'a str {
        text.trim_start_matches(|c: char| c.is_whitespace() && !self.ends_cell(c))
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut blanks_before = 0;
        while !self.rest.is_empty() {
            // That is how the only cell of a row is written when it is empty.
            let is_explicit = self.rest.starts_with("\"\"\n") || self.rest == "\"\"";
            match self.record() {
                Ok(record) if record.extent() == 0 && !is_explicit => blanks_before += 1,
                Ok(record) => return Some(Ok(Record { blanks_before, ..record })),
                Err(fault) => {
                    self.rest = "";
                    return Some(Err(fault));
                }
            }
        }
        None
    }
}
