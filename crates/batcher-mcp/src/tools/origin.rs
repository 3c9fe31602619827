//! What is kept with a job of a file's rows, so that its answers can be put beside them later.
//!
//! The rows are not stored. They are read again, and must then still make the same tasks.

use llm_batcher_core::internal::{Engine, Entry, ItemUse, digest};
use serde::{Deserialize, Serialize};

use super::report::Wishes;
use crate::failure::Failure;
use crate::input::options::RowOptions;
use crate::input::recipe::Recipe;
use crate::input::sheet::Sheet;
use crate::results::findings::Findings;

#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    pub file: String,
    pub options: RowOptions,
    pub uses: Option<ItemUse>,
    pub asked: Recipe,
    /// Those of the submission, less its `output_file`.
    pub wishes: Wishes,
    /// Of the rows' inputs.
    pub digest: String,
}

impl Origin {
    pub fn read(&self, engine: &Engine) -> Result<(Sheet, Vec<Entry>), Failure> {
        let mut sheet = Sheet::read(
            engine,
            &engine.setup.roots.file(&self.file)?,
            self.uses.clone(),
            &self.options.sheet,
        )?;
        let scored = Findings::new(&mut sheet, &self.asked.settings, self.wishes.columns())?
            .scored_columns();
        let entries = sheet.entries(self.options.selection, &scored)?;
        Ok((sheet, entries))
    }

    /// Fails if the answers would stand beside other rows than they are of.
    pub fn read_again(&self, engine: &Engine) -> Result<(Sheet, Vec<Entry>), Failure> {
        let (sheet, entries) = self.read(engine)?;
        if digest_of(&entries) != self.digest {
            return Err(format!(
                "the rows of {} have changed since they were submitted",
                self.file
            )
            .into());
        }
        Ok((sheet, entries))
    }
}

pub fn digest_of(entries: &[Entry]) -> String {
    digest(entries.iter().map(|entry| entry.input.as_str()))
}
