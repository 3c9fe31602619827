//! Splits delimited text into cells.
//!
//! The `csv` crate never refuses: it lets an unclosed quote swallow the rows below, and drops the
//! quotes from `"Hi" she said`. Either would change a prompt without a word.

use super::{Cell, Fault};

/// A line of a sheet.
#[derive(Debug)]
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

/// The records of a text, less its blank lines. Without a delimiter, each is one cell.
pub(super) struct Records<'a> {
    rest: &'a str,
    line: usize,
    delimiter: Option<char>,
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, delimiter: Option<char>) -> Self {
        Self { rest: text, line: 1, delimiter }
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
            let unclosed = Fault::UnclosedQuote { line: self.line };
            let Some((inside, after)) = split_at_closing_quote(opened) else {
                return Err(unclosed);
            };
            let after = self.skip_padding(after);
            if after.chars().next().is_none_or(|c| self.ends_cell(c)) {
                self.rest = after;
                self.line += inside.matches('\n').count();
                return Ok(inside.replace("\"\"", "\""));
            }
            // Text after the quote makes it a part of the cell, unless it had a boundary to hide.
            if inside.contains(|c| self.ends_cell(c)) {
                return Err(unclosed);
            }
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

/// The text before and after the first quote that is not doubled.
fn split_at_closing_quote(text: &str) -> Option<(&str, &str)> {
    let mut from = 0;
    loop {
        let quote = from + text[from..].find('"')?;
        let after = &text[quote + 1..];
        if !after.starts_with('"') {
            return Some((&text[..quote], after));
        }
        from = quote + 2;
    }
}
