//! What a scheduler needs of the store. When to fire is the scheduler's business.

use llm_batcher_base::time::Millis;

use super::{Engine, Submission};
use crate::setup::Setup;
use crate::store::schedules::{Claim, Finished, Firing, Record, Work};
use crate::task::{Error, TaskError};

impl Submission {
    /// Checks it, and makes it a firing's work.
    pub fn into_work(self, setup: &Setup) -> Result<Work, Error> {
        Ok(Work::Prompt(Box::new(self.check(setup, false)?)))
    }
}

impl Engine {
    /// Makes schedules known, each by its key and timing. Returns for each the time up to which
    /// its firings have been seen to.
    pub async fn enrol(&self, schedules: Vec<(String, String)>) -> Result<Vec<Millis>, Error> {
        self.store
            .write(move |tx| schedules.iter().map(|(key, timing)| tx.enrol(key, timing)).collect())
            .await
    }

    /// One transaction for all, so that prompts which are due together enter their group together.
    pub async fn fire(&self, firings: Vec<Firing>) -> Result<Vec<Claim>, Error> {
        self.store.write(move |tx| firings.iter().map(|firing| tx.fire(firing)).collect()).await
    }

    pub async fn end_action(
        &self,
        job: String,
        outcome: Result<String, TaskError>,
    ) -> Result<(), Error> {
        self.store.write(move |tx| tx.end_action(&job, outcome)).await
    }

    pub async fn finished_firings(&self) -> Result<Vec<Finished>, Error> {
        self.store.read(|tx| tx.finished_firings()).await
    }

    pub async fn file_firing(&self, firing: Finished) -> Result<(), Error> {
        self.store.write(move |tx| tx.file_firing(&firing)).await
    }

    pub async fn records(&self, schedules: Vec<String>) -> Result<Vec<Record>, Error> {
        self.store.read(move |tx| schedules.iter().map(|key| tx.record(key)).collect()).await
    }
}
