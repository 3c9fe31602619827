//! What a scheduler needs of the store. When to fire is the scheduler's business.

use llm_batcher_base::time::Millis;

use super::{Engine, Submission};
use crate::failure::TaskFailure;
use crate::operations::schedules;
use crate::queue::schedules::{Claim, Finished, Firing, Record, Work};
use crate::setup::Setup;
use crate::storage;
use crate::task::Error;

impl Submission {
    /// Checks it, and makes it a firing's work.
    pub fn into_work(self, setup: &Setup) -> Result<Work, Error> {
        Ok(Work::Prompt(Box::new(self.into_job(setup)?)))
    }
}

impl Engine {
    /// Gives each schedule the past that is stored under its former key.
    pub async fn inherit(&self, all: Vec<(String, String)>) -> Result<(), Error> {
        let inherit = self.store.write(move |tx| {
            all.iter()
                .try_for_each(|(key, former)| storage::schedules::inherit(tx.sql, key, former))
        });
        inherit.await
    }

    /// Makes schedules known, each by its key and timing. Returns for each the time up to which
    /// its firings have been seen to.
    pub async fn enrol(&self, all: Vec<(String, String)>) -> Result<Vec<Millis>, Error> {
        self.store
            .write(move |tx| {
                all.iter().map(|(key, timing)| schedules::enrol(tx, key, timing)).collect()
            })
            .await
    }

    /// One transaction for all, so that prompts which are due together enter their group together.
    pub async fn fire(&self, firings: Vec<Firing>) -> Result<Vec<Claim>, Error> {
        self.store
            .write(move |tx| firings.iter().map(|firing| schedules::fire(tx, firing)).collect())
            .await
    }

    pub async fn end_action(
        &self,
        job: String,
        outcome: Result<String, TaskFailure>,
    ) -> Result<(), Error> {
        self.store.write(move |tx| schedules::end_action(tx, &job, outcome.clone())).await
    }

    pub async fn finished_firings(&self) -> Result<Vec<Finished>, Error> {
        let machine = self.setup.machine.clone();
        self.store.read(move |tx| storage::schedules::unfiled(tx.sql, machine.as_deref())).await
    }

    pub async fn file_firing(&self, firing: Finished) -> Result<(), Error> {
        self.store.write(move |tx| schedules::file_firing(tx, &firing)).await
    }

    pub async fn records(&self, all: Vec<String>) -> Result<Vec<Record>, Error> {
        self.store.read(move |tx| all.iter().map(|key| schedules::record(tx, key)).collect()).await
    }
}
