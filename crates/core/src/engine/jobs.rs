//! What an operator can ask of whole jobs.

use llm_batcher_base::job::{JobSummary, Score};

use super::{Engine, Submission};
use crate::operations::plans;
use crate::operations::revive::{self, Revival};
use crate::operations::summary::{self, JobFilter};
use crate::operations::{query, submit};
use crate::queue::admit::{Freshness, NewJob};
use crate::queue::job::Ownership;
use crate::task::Error;

/// A submission of `run` that may have to wait for others.
pub struct CheckedRun(NewJob);

impl CheckedRun {
    /// Lowers its cap on cost to what others have left of it.
    pub fn lower_cap(&mut self, spent_usd: f64) {
        self.0.settings.max_cost_usd =
            self.0.settings.max_cost_usd.map(|usd| (usd - spent_usd).max(0.0));
    }
}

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

    /// What `learn` and `cheaper` might save a job without them, if it is large and of labels.
    pub async fn hint(&self, job: &str) -> Option<String> {
        let (key, company) = (key_of(job), self.confine(None).ok()?);
        self.store.read(move |tx| plans::hint(tx, &key, company.as_deref())).await.ok()?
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

    pub async fn is_idle(&self, job: &str) -> Result<bool, Error> {
        let key = key_of(job);
        self.store.read(move |tx| revive::is_idle(tx, &key)).await
    }

    pub fn check_run(&self, mut submission: Submission) -> Result<CheckedRun, Error> {
        submission.settings.company = self.confine(submission.settings.company)?;
        submission.into_job(&self.setup).map(CheckedRun)
    }

    /// Queues `run` and returns its key; or returns the key of a job that is asking some of its prompts, and
    /// has it take that one's answers when it is submitted again.
    pub async fn submit_run(
        &self,
        CheckedRun(run): &mut CheckedRun,
    ) -> Result<Result<String, String>, Error> {
        let job = run.clone();
        let other = match self.store.write(move |tx| submit::submit_unless_asked(tx, &job)).await? {
            Ok(key) => return Ok(Ok(key)),
            Err(other) => other,
        };
        if !run.resumes_earlier_runs {
            // It wants new answers, and those are.
            run.resumes_earlier_runs = true;
            run.freshness = Freshness::Since(other.submitted_at);
        }
        Ok(Err(other.key))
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
