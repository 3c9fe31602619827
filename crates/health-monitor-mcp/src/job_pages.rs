//! The jobs that the dashboard lists, a page at a time.

use llm_batcher_base::job::JobSummary;
use serde::Serialize;

use crate::paths::Flags;

/// Of jobs, and as many of single tasks, which must not push those off the first page.
const PAGE: usize = 30;
/// The most that a search goes through.
const SEARCHED: usize = 5_000;

#[derive(Debug, Default)]
pub struct JobFilter {
    /// Only those with failed or expired tasks.
    pub failed: bool,
    /// Part of an ID or of a group's name.
    pub search: String,
    /// From 0.
    pub page: u16,
}

#[derive(Debug, Serialize)]
pub struct JobPage {
    pub jobs: Vec<ListedJob>,
    pub has_older: bool,
}

#[derive(Debug, Serialize)]
pub struct ListedJob {
    #[serde(flatten)]
    summary: JobSummary,
    /// For commands about it.
    flags: String,
}

impl JobFilter {
    /// How many of the latest it needs.
    pub fn depth(&self) -> u32 {
        let is_search = self.failed || !self.search.is_empty();
        (if is_search { SEARCHED } else { (usize::from(self.page) + 1) * PAGE + 1 }) as u32
    }

    /// Its page of `jobs`, which are the latest first. The unfinished ones are all on the first.
    pub fn page_of(&self, mut jobs: Vec<JobSummary>, flags: &Flags) -> JobPage {
        let search = self.search.trim().to_lowercase();
        let is_named = |job: &JobSummary| {
            job.group.iter().chain([&job.job_id]).any(|it| it.to_lowercase().contains(&search))
        };
        jobs.retain(|job| is_named(job) && !(self.failed && job.failures.is_empty()));
        let (wanted, mut seen, mut has_older) = (usize::from(self.page), [0, 0], false);
        jobs.retain(|job| {
            let seen = &mut seen[usize::from(job.total == 1)];
            let page =
                if job.pending() > 0 { 0 } else { std::mem::replace(seen, *seen + 1) / PAGE };
            has_older |= page > wanted;
            page == wanted
        });
        let listed = |job: JobSummary| ListedJob {
            flags: flags.of(Some(&job)),
            summary: JobSummary { launch: None, ..job },
        };
        JobPage { jobs: jobs.into_iter().map(listed).collect(), has_older }
    }
}
