//! The `jobs` table, with the `specs` and prompt `sources` of jobs.

use std::collections::{BTreeMap, BTreeSet};

use llm_batcher_base::job::Score;
use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, ids, values};

use super::{Result, Row, Sql};
use crate::failure::TaskFailure;
use crate::queue::admit::Idempotency;
use crate::queue::job::{Job, PromptSource};
use crate::queue::job_health::JobHealth;
use crate::queue::{JobId, ProcessId, TaskId};
use crate::spec::{Spec, SpecBody};

macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT id, key, company, group_name, spec, account, lane, ownership, submitter,
                parked, first_task, total, pending, submitted_at, finished_at, counts,
                health, stopped, selection, cap, has_followers, question, listed FROM jobs WHERE ",
            $rest
        )
    };
}

fn decode(row: &mut Row<'_>) -> Job {
    Job {
        id: row.take(),
        key: row.take(),
        company: row.take(),
        group: row.take(),
        spec: row.take(),
        account: row.take(),
        lane: row.take(),
        ownership: row.take::<String>().parse().unwrap_or_default(),
        submitter: row.take(),
        parked: row.take(),
        first_task: row.take(),
        total: row.take(),
        pending: row.take(),
        submitted_at: row.take(),
        finished_at: row.take(),
        counts: row.json(),
        health: row.json().unwrap_or_default(),
        stopped: row.json(),
        selection: row.json(),
        cost_cap: row.json(),
        has_followers: row.take(),
        question: row.take(),
        is_listed: row.take(),
    }
}

/// The IDs for a new job, and what else it needs to know of the store.
#[derive(Debug, Default)]
pub struct NextIds {
    pub job: JobId,
    pub first_task: TaskId,
    /// The unfinished tasks of all pools.
    pub unfinished: i64,
    pub has_spec: bool,
    /// The job is there already.
    pub has_key: bool,
}

pub fn next_ids(sql: Sql<'_>, key: &str, spec: Option<&str>) -> Result<NextIds> {
    let next_ids = "SELECT (SELECT coalesce(max(id), 0) + 1 FROM jobs),
        (SELECT coalesce(max(id), 0) + 1 FROM tasks),
        (SELECT coalesce(CAST(sum(unfinished) AS BIGINT), 0) FROM provider_pools),
        EXISTS (SELECT 1 FROM specs WHERE hash = ?1), EXISTS (SELECT 1 FROM jobs WHERE key = ?2)";
    let found = sql.one(next_ids, &values![spec, key], |row| NextIds {
        job: row.take(),
        first_task: row.take(),
        unfinished: row.take(),
        has_spec: row.take(),
        has_key: row.take(),
    })?;
    Ok(found.unwrap_or_default())
}

pub fn insert(
    sql: Sql<'_>,
    job: &Job,
    priority: u8,
    idempotency: Option<&Idempotency>,
) -> Result<()> {
    let row = values![
        job.id,
        &job.key,
        &job.company,
        job.group.as_ref(),
        job.spec.as_ref(),
        job.account,
        job.lane,
        priority,
        <&str>::from(job.ownership),
        job.submitter,
        job.first_task,
        job.total,
        job.pending,
        idempotency.map(|it| &it.key),
        idempotency.map(|it| &it.fingerprint),
        job.submitted_at,
        job.finished_at,
        job.counts.as_ref().map(Json),
        health(job),
        job.selection.as_ref().map(Json),
        job.cost_cap.as_ref().map(Json),
        job.has_followers,
        job.question.as_ref(),
        job.is_listed,
    ];
    sql.execute_set(
        "INSERT INTO jobs (id, key, company, group_name, spec, account, lane, priority, ownership,
            submitter, first_task, total, pending, idempotency_key, fingerprint, submitted_at,
            finished_at, counts, health, selection, cap, has_followers, question, listed) $rows",
        [row],
    )
}

pub fn save_progress<'a>(sql: Sql<'_>, jobs: impl IntoIterator<Item = &'a Job>) -> Result<()> {
    sql.execute_set(
        "WITH new (id, pending, finished_at, counts, health, stopped, selection, cap, listed) AS ($rows)
         UPDATE jobs SET pending = new.pending, finished_at = new.finished_at, counts = new.counts,
            health = new.health, stopped = new.stopped, selection = new.selection,
            cap = new.cap, listed = jobs.listed OR new.listed
         FROM new WHERE jobs.id = new.id",
        jobs.into_iter().map(|job| {
let (counts, stopped) = (job.counts.as_ref().map(Json), job.stopped.as_ref().map(Json));
            let (health, selection) = (health(job), job.selection.as_ref().map(Json));
            let cap = job.cost_cap.as_ref().map(Json);
            values![
                job.id,
                job.pending,
                job.finished_at,
                counts,
                health,
                stopped,
                selection,
                cap,
                job.is_listed
            ]
        }),
    )
}

/// Writes who sends `job`, and where to.
pub fn save_sender(sql: Sql<'_>, job: &Job) -> Result<()> {
    let save = "UPDATE jobs SET spec = ?2, account = ?3, lane = ?4, ownership = ?5, submitter = ?6,
        question = ?7 WHERE id = ?1";
    let (spec, question) = (job.spec.as_ref(), job.question.as_ref());
    let row = values![
        job.id,
        spec,
        job.account,
        job.lane,
        <&str>::from(job.ownership),
        job.submitter,
        question
    ];
    sql.execute(save, &row)
}

pub fn scores(sql: Sql<'_>, job: JobId) -> Result<Vec<Score>> {
    let found =
        sql.one("SELECT scores FROM jobs WHERE id = ?1", &values![job], |row| row.json())?;
    Ok(found.flatten().unwrap_or_default())
}

pub fn set_scores(sql: Sql<'_>, job: JobId, scores: &[Score]) -> Result<()> {
    sql.execute("UPDATE jobs SET scores = ?2 WHERE id = ?1", &values![job, Json(&scores)])
}

/// Which jobs to list.
#[derive(Debug, Clone, Default)]
pub struct JobFilter {
    pub company: Option<String>,
    pub group: Option<String>,
    /// Only those with failed or expired tasks.
    pub failed: bool,
    pub only_unfinished: bool,
    /// Also the single prompts and calls that went well.
    pub all: bool,
    pub most: usize,
}

/// The unfinished ones first, and of each kind the newest.
pub fn list(sql: Sql<'_>, filter: &JobFilter) -> Result<Vec<Job>> {
    let JobFilter { company, group, failed, only_unfinished, all, most } = filter;
    let mut found = Vec::new();
    for finished in
        ["IS NULL", "+ 0 IS NOT NULL"].into_iter().take(if *only_unfinished { 1 } else { 2 })
    {
        let listed = if *all { "true" } else { "listed" };
        let query = format!(
            "{} {listed} AND finished_at {finished} AND company = coalesce(?1, company)
             AND (?2 IS NULL OR group_name = ?2) AND (NOT ?3 OR EXISTS (SELECT 1 FROM tasks
                WHERE tasks.id BETWEEN first_task AND first_task + total - 1
                AND state IN ('failed', 'expired')))
             ORDER BY id DESC LIMIT ?4",
            select!("")
        );
        let params = values![company.as_ref(), group.as_ref(), *failed, most - found.len()];
        found.extend(sql.query(&query, &params, decode)?);
    }
    Ok(found)
}

pub fn last_of_pool(sql: Sql<'_>, pool: &str) -> Result<Option<Job>> {
    let last = select!(
        "account IN (SELECT id FROM company_accounts WHERE pool = ?1) ORDER BY id DESC LIMIT 1"
    );
    sql.one(last, &values![pool], decode)
}

pub fn any_parked(sql: Sql<'_>) -> Result<bool> {
    let any = "SELECT true FROM jobs WHERE parked_at IS NOT NULL AND finished_at IS NULL LIMIT 1";
    Ok(sql.value::<bool>(any, &[])?.is_some())
}

/// Most jobs never have one that is worth storing.
fn health(job: &Job) -> Option<Json<&JobHealth>> {
    (job.pending > 0 && job.health != JobHealth::default()).then_some(Json(&job.health))
}

pub fn specs_waiting_for(sql: Sql<'_>, pool: &str) -> Result<Vec<String>> {
    let specs = "SELECT DISTINCT spec FROM jobs
        WHERE finished_at IS NULL AND account IN (SELECT id FROM company_accounts WHERE pool = ?1)";
    sql.column(specs, &values![pool])
}

/// Stops the jobs of `spec` that wait for `pool`.
pub fn stop_all(sql: Sql<'_>, pool: &str, spec: &str, error: &TaskFailure) -> Result<()> {
    let stop = "UPDATE jobs SET stopped = ?2
        WHERE finished_at IS NULL AND NOT parked AND stopped IS NULL AND spec = ?3
            AND account IN (SELECT id FROM company_accounts WHERE pool = ?1)";
    sql.execute(stop, &values![pool, Json(error), spec])
}

pub fn load(sql: Sql<'_>, jobs: impl IntoIterator<Item = JobId>) -> Result<Vec<Job>> {
    sql.query_set(select!("id IN ($rows)"), &[], ids(jobs), decode)
}

pub fn by_id(sql: Sql<'_>, job: JobId) -> Result<Option<Job>> {
    Ok(load(sql, [job])?.pop())
}

pub fn by_ids(sql: Sql<'_>, jobs: impl Iterator<Item = JobId>) -> Result<BTreeMap<JobId, Job>> {
    let found = load(sql, jobs.collect::<BTreeSet<_>>())?;
    Ok(found.into_iter().map(|job| (job.id, job)).collect())
}

pub fn by_keys<'a>(sql: Sql<'_>, keys: impl IntoIterator<Item = &'a str>) -> Result<Vec<Job>> {
    sql.query_set(select!("key IN ($rows)"), &[], keys.into_iter().map(|key| values![key]), decode)
}

pub fn by_key(sql: Sql<'_>, key: &str) -> Result<Option<Job>> {
    sql.one(select!("key = ?1"), &values![key], decode)
}

/// The key of the job that a company submitted under an idempotency key, and its fingerprint.
pub fn by_idempotency(sql: Sql<'_>, company: &str, key: &str) -> Result<Option<(String, String)>> {
    let earlier = "SELECT key, fingerprint FROM jobs WHERE company = ?1 AND idempotency_key = ?2";
    sql.one(earlier, &values![company, key], |row| (row.take(), row.take()))
}

/// The unfinished jobs that only `process` can carry out.
pub fn owned_by(sql: Sql<'_>, process: ProcessId) -> Result<Vec<Job>> {
    let owned = select!("finished_at IS NULL AND submitter = ?1 AND ownership != 'shared'");
    sql.query(owned, &values![process], decode)
}

/// The parked jobs that `process` submitted or adopted.
pub fn parked_of(sql: Sql<'_>, process: ProcessId) -> Result<Vec<Job>> {
    let parked = select!(
        "parked_at IS NOT NULL AND parked AND finished_at IS NULL AND (submitter = ?1
            OR EXISTS (SELECT 1 FROM adopters WHERE job = id AND process = ?1))"
    );
    sql.query(parked, &values![process], decode)
}

/// The unfinished jobs that were taken from `process`, and have found no other `submitter`.
pub fn taken_from(sql: Sql<'_>, process: ProcessId, submitter: ProcessId) -> Result<Vec<Job>> {
    let taken = select!(
        "finished_at IS NULL AND submitter = ?2
         AND EXISTS (SELECT 1 FROM adopters WHERE job = id AND process = ?1)"
    );
    sql.query(taken, &values![process, submitter], decode)
}

/// The jobs of `process` that are not parked, though no process of theirs is live or has been seen
/// `since`.
pub fn deserted_by(sql: Sql<'_>, process: ProcessId, since: Millis) -> Result<Vec<Job>> {
    let deserted = select!(
        "finished_at IS NULL AND NOT parked
         AND (submitter = ?1 OR EXISTS (SELECT 1 FROM adopters WHERE job = id AND process = ?1))
         AND NOT EXISTS (SELECT 1 FROM peers WHERE (liveness = 'live' OR seen_at > ?2) AND (
            peers.id = submitter
            OR EXISTS (SELECT 1 FROM adopters WHERE job = jobs.id AND process = peers.id)))"
    );
    sql.query(deserted, &values![process, since], decode)
}

/// Whether a process that submitted or adopted `job` is live.
pub fn is_attended(sql: Sql<'_>, job: &Job) -> Result<bool> {
    let any = "SELECT true FROM peers WHERE liveness = 'live'
        AND (id = ?2 OR id IN (SELECT process FROM adopters WHERE job = ?1)) LIMIT 1";
    Ok(sql.value::<bool>(any, &values![job.id, job.submitter])?.is_some())
}

pub fn adopt(sql: Sql<'_>, jobs: impl Iterator<Item = JobId>, process: ProcessId) -> Result<()> {
    let adopt = "INSERT INTO adopters (job, process) $rows ON CONFLICT DO NOTHING";
    sql.execute_set(adopt, jobs.map(|job| values![job, process]))
}

/// A job with tasks that were parked before `time`.
pub fn parked_before(sql: Sql<'_>, time: Millis) -> Result<Option<Job>> {
    sql.one(select!("parked_at < ?1 LIMIT 1"), &values![time], decode)
}

pub fn set_parked(sql: Sql<'_>, jobs: &[Job], at: Option<Millis>) -> Result<()> {
    let set = "UPDATE jobs SET parked_at = ?1, parked = ?1 IS NOT NULL,
        listed = listed OR ?1 IS NOT NULL WHERE id IN ($rows)";
    sql.execute_with(set, &values![at], ids(jobs.iter().map(|job| job.id)))
}

/// Lets `jobs` go on, without changing when their parked tasks expire.
pub fn unpark(sql: Sql<'_>, jobs: &[Job]) -> Result<()> {
    let unpark = "UPDATE jobs SET parked = false WHERE id IN ($rows) AND parked";
    sql.execute_set(unpark, ids(jobs.iter().map(|job| job.id)))
}

/// Counts the time of those tasks of `jobs` that are still parked from `now`.
pub fn renew_parking(sql: Sql<'_>, jobs: &[Job], now: Millis) -> Result<()> {
    let renew = "UPDATE jobs SET parked_at = CASE WHEN EXISTS (SELECT 1 FROM tasks
            WHERE tasks.id BETWEEN first_task AND first_task + total - 1 AND state = 'parked') THEN ?1 END
        WHERE id IN ($rows) AND parked_at IS NOT NULL";
    sql.execute_with(renew, &values![now], ids(jobs.iter().map(|job| job.id)))
}

/// The unfinished jobs of one company, group and priority, that are all parked or all not.
#[derive(Debug)]
pub struct Backlog {
    pub company: String,
    pub group: Option<String>,
    pub priority: u8,
    pub parked: bool,
    pub pending: u64,
    pub oldest: Millis,
}

pub fn backlogs(sql: Sql<'_>, company: Option<&str>) -> Result<Vec<Backlog>> {
    let backlogs = "SELECT company, group_name, priority, parked, CAST(sum(pending) AS BIGINT),
            min(submitted_at)
        FROM jobs WHERE finished_at IS NULL AND company = coalesce(?1, company) GROUP BY 1, 2, 3, 4";
    sql.query(backlogs, &values![company], |row| Backlog {
        company: row.take(),
        group: row.take(),
        priority: row.take(),
        parked: row.take(),
        pending: row.take(),
        oldest: row.take(),
    })
}

pub fn insert_spec(sql: Sql<'_>, spec: &Spec) -> Result<()> {
    let body = spec.for_store();
    sql.execute_set("INSERT INTO specs (hash, body) $rows", [values![&spec.hash, Json(&*body)]])
}

pub fn delete_spec_if_unused(sql: Sql<'_>, hash: &str) -> Result<()> {
    let delete =
        "DELETE FROM specs WHERE hash = ?1 AND NOT EXISTS (SELECT 1 FROM jobs WHERE spec = ?1)
        AND NOT EXISTS (SELECT 1 FROM provider_batches WHERE substr(spec, 1, length(?1)) = ?1)";
    sql.execute(delete, &values![hash])
}

/// `None` if it is missing or damaged.
pub fn spec(sql: Sql<'_>, hash: &str) -> Result<Option<SpecBody>> {
    Ok(sql
        .one("SELECT body FROM specs WHERE hash = ?1", &values![hash], |row| row.json())?
        .flatten())
}

pub fn insert_source(sql: Sql<'_>, job: JobId, source: &PromptSource) -> Result<()> {
    sql.execute_set("INSERT INTO sources (job, body) $rows", [values![job, Json(source)]])
}

/// The prompt sources of those `jobs` whose source can be read.
pub fn sources(
    sql: Sql<'_>,
    jobs: impl IntoIterator<Item = JobId>,
) -> Result<Vec<(JobId, PromptSource)>> {
    let sources = "SELECT job, body FROM sources WHERE job IN ($rows)";
    let found = sql.query_set(sources, &[], ids(jobs), |row| Some((row.take(), row.json()?)))?;
    Ok(found.into_iter().flatten().collect())
}
