//! What an operator can ask of whole jobs.

use llm_batcher_base::job::{JobSummary, Score};

use super::{Engine, Submission};
use crate::operations::revive::{self, Revival};
use crate::operations::summary::{self, JobFilter};
use crate::operations::{provider_batch, query};
use crate::queue::job::Ownership;
use crate::task::Error;

impl Engine {
    /// With so many `examples` of each cause of failure. Without any, nothing quotes a task.
    pub async fn jobs(&self, filter: JobFilter, examples: usize) -> Result<Vec<JobSummary>, Error> {
        let filter = JobFilter { company: self.confine(filter.company)?, ..filter };
        self.store.read(move |tx| summary::list(tx, &filter, examples)).await
    }

    /// The job that has this ID, or a task with it.
    pub async fn job(&self, id: &str, examples: usize) -> Result<JobSummary, Error> {
        let (key, company) = (key_of(id), self.confine(None)?);
        let summarise = self.store.read(move |tx| {
            let job = query::job(tx, &key, company.as_deref())?;
            summary::summarise(tx, &job, examples)
        });
        summarise.await
    }

    /// Asks a job's failed tasks again, and counts them.
    pub async fn retry(&self, id: &str) -> Result<usize, Error> {
        let revival = self.revival(id)?;
        self.store.write(move |tx| revive::retry(tx, &revival)).await
    }

    /// Sends a job's paused tasks, and counts its unfinished ones.
    pub async fn resume_job(&self, id: &str) -> Result<usize, Error> {
        let revival = self.revival(id)?;
        self.store.write(move |tx| revive::resume(tx, &revival)).await
    }

    /// The running jobs of the batch tier that are asking some of the prompts of `submission`.
    pub async fn jobs_asking(&self, submission: Submission) -> Result<Vec<String>, Error> {
        let job = submission.check(&self.setup)?;
        self.store.read(move |tx| provider_batch::jobs_asking(tx, &job)).await
    }

    fn revival(&self, id: &str) -> Result<Revival, Error> {
        let ownership =
            if self.setup.sends_for_peers { Ownership::Shared } else { Ownership::Foreground };
        Ok(Revival { job: key_of(id), company: self.confine(None)?, ownership })
    }

    pub async fn set_scores(&self, job: &str, scores: Vec<Score>) -> Result<(), Error> {
        let key = key_of(job);
        self.store.write(move |tx| summary::set_scores(tx, &key, &scores)).await
    }
}

fn key_of(id: &str) -> String {
    id.trim().split('-').next().unwrap_or_default().into()
}
