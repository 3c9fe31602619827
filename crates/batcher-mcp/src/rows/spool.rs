//! Keeps a table's rows, in a temporary file once they are many.
//!
//! It also stops a file while that is being read, since a small one can spell a vast table.

use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use llm_batcher_base::config::Limits;
use tempfile::SpooledTempFile;

use super::{Cell, Fault, Row};

const IN_MEMORY: usize = 4 << 20;
/// What a cell counts for besides its text.
const CELL_BYTES: usize = 16;

#[derive(Debug)]
pub(super) struct Spool {
    file: BufWriter<SpooledTempFile>,
    pub most_rows: usize,
    pub rows: usize,
    /// What is left for the cells' text, and for the grid that they stand in.
    text_bytes: usize,
    grid_bytes: usize,
    /// Positions that turned out to hold nothing, in order.
    pub dropped: Vec<usize>,
    /// Shorter rows are filled to this with empty cells as they are read.
    pub width: usize,
}

impl Spool {
    pub fn new(limits: &Limits) -> Self {
        // A short row outweighs its text, so a low limit must not refuse a file that is within it.
        let bytes = limits.max_file_bytes.max(Limits::default().max_file_bytes).get();
        Self {
            file: BufWriter::new(SpooledTempFile::new(IN_MEMORY)),
            most_rows: limits.max_job_tasks.get(),
            rows: 0,
            // Text can grow to this in UTF-8.
            text_bytes: bytes.saturating_mul(3),
            grid_bytes: bytes,
            dropped: Vec::new(),
            width: 0,
        }
    }

    /// What one row of columns with these `names` counts for, as each goes into its item.
    pub fn weight<'a>(names: impl Iterator<Item = &'a str>) -> usize {
        names.map(|name| name.len() + CELL_BYTES).sum()
    }

    pub fn push(&mut self, row: &Row, weight: usize) -> Result<(), Fault> {
        self.rows += 1;
        if self.rows > self.most_rows {
            return Err(Fault::TooManyRows { most: self.most_rows });
        }
        let text = row.cells.iter().map(|cell| cell.as_str().len()).sum();
        let grid = weight.max(CELL_BYTES * row.cells.len());
        let left = self.text_bytes.checked_sub(text).zip(self.grid_bytes.checked_sub(grid));
        (self.text_bytes, self.grid_bytes) = left.ok_or(Fault::TooManyCells { line: row.line })?;
        let written = serde_json::to_writer(&mut self.file, row).map_err(io::Error::from);
        written.and_then(|()| self.file.write_all(b"\n")).map_err(Fault::Spool)
    }

    pub fn finish(&mut self) -> Result<(), Fault> {
        if self.rows == 0 { Err(Fault::NoRows) } else { self.file.flush().map_err(Fault::Spool) }
    }

    pub fn rows(&mut self) -> impl Iterator<Item = io::Result<Row>> {
        let (file, dropped, width) = (self.file.get_mut(), &self.dropped, self.width);
        let failure = file.rewind().err().map(Err);
        let row = move |line: io::Result<String>| {
            let mut row: Row = serde_json::from_str(&line?)?;
            if !dropped.is_empty() {
                let mut positions = 0..;
                let is_kept = |_: &Cell| {
                    positions.next().is_some_and(|at| dropped.binary_search(&at).is_err())
                };
                row.cells.retain(is_kept);
            }
            row.cells.resize(row.cells.len().max(width), Cell::EMPTY);
            Ok(row)
        };
        failure.into_iter().chain(BufReader::new(file).lines().map(row))
    }
}
