//! Stops a file while it is being read, since a small one can spell a table that no memory holds.

use llm_batcher_base::config::Limits;

use super::{Fault, Row};

/// What a cell counts for, besides its own copy of its column's name.
const CELL_BYTES: usize = 16;

/// What is left for more rows.
pub(super) struct SizeLimit {
    pub most_rows: usize,
    rows: usize,
    bytes: usize,
}

impl SizeLimit {
    pub fn new(limits: &Limits) -> Self {
        // A short row outweighs its text, so a low limit must not refuse a file that is within it.
        let bytes = limits.max_file_bytes.max(Limits::default().max_file_bytes).get();
        Self { most_rows: limits.max_job_tasks.get(), rows: 0, bytes }
    }

    pub fn admit(&mut self, row: Row) -> Result<Row, Fault> {
        self.rows += 1;
        if self.rows > self.most_rows {
            return Err(Fault::TooManyRows { most: self.most_rows });
        }
        let bytes = row.cells.keys().map(|name| name.len() + CELL_BYTES).sum();
        self.bytes = self.bytes.checked_sub(bytes).ok_or(Fault::TooManyCells { line: row.line })?;
        Ok(row)
    }
}
