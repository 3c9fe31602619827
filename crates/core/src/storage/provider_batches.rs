//! The `provider_batches` table, and the `deferred_requests` that they are made of.

use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, ids, values};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Result, Row, Sql};
use crate::digest::digest;
use crate::queue::provider_batch::{Load, Origin, ProviderBatch, Stage};
use crate::queue::request::Request;
use crate::queue::{JobId, ProcessId, RequestId};

macro_rules! select {
    ($rest:literal) => {
        concat!("SELECT id, holder, body FROM provider_batches WHERE ", $rest)
    };
}

/// One whose row is damaged has no pool, and is given up.
fn decode(row: &mut Row<'_>) -> ProviderBatch {
    ProviderBatch { id: row.take(), holder: row.take(), ..row.json().unwrap_or_default() }
}

fn filling_key(origin: &Origin) -> String {
    digest([serde_json::json!(origin).to_string().as_str()])
}

pub fn save(sql: Sql<'_>, batch: &ProviderBatch) -> Result<()> {
    let ProviderBatch { id, origin, load, holder, due_at, .. } = batch;
    let filling = (batch.stage == Stage::Filling).then(|| filling_key(origin));
    let save = "INSERT INTO provider_batches VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)
        ON CONFLICT (id) DO UPDATE SET tokens = ?6, usd = ?7, filling = ?8, holder = ?9, due_at = ?10, body = ?11";
    let Origin { pool, company, job, spec, .. } = origin;
    let row = values![
        *id,
        pool,
        company,
        *job,
        spec,
        load.tokens,
        load.usd,
        filling.as_ref(),
        *holder,
        *due_at,
        Json(batch)
    ];
    sql.execute(save, &row)
}

pub fn delete(sql: Sql<'_>, id: i64) -> Result<()> {
    sql.execute("DELETE FROM provider_batches WHERE id = ?1", &values![id])
}

pub fn load(sql: Sql<'_>, id: i64) -> Result<Option<ProviderBatch>> {
    sql.one(select!("id = ?1"), &values![id], decode)
}

pub fn filling(sql: Sql<'_>, origin: &Origin) -> Result<Option<ProviderBatch>> {
    sql.one(select!("filling = ?1"), &values![&filling_key(origin)], decode)
}

/// Those that nobody holds.
pub fn due(sql: Sql<'_>, now: Millis) -> Result<Vec<ProviderBatch>> {
    sql.query(select!("holder IS NULL AND due_at <= ?1 ORDER BY due_at"), &values![now], decode)
}

pub fn next_due(sql: Sql<'_>, now: Millis) -> Result<Option<Millis>> {
    let next = "SELECT due_at FROM provider_batches WHERE holder IS NULL AND due_at > ?1 ORDER BY 1 LIMIT 1";
    sql.value(next, &values![now])
}

pub fn of_pool(sql: Sql<'_>, pool: &str) -> Result<Vec<ProviderBatch>> {
    sql.query(select!("pool = ?1"), &values![pool], decode)
}

pub fn of_job(sql: Sql<'_>, job: JobId) -> Result<Vec<ProviderBatch>> {
    sql.query(select!("job = ?1"), &values![job], decode)
}

/// Of one company, or of all.
pub fn of_company(sql: Sql<'_>, company: Option<&str>) -> Result<Vec<ProviderBatch>> {
    sql.query(select!("company = coalesce(?1, company)"), &values![company], decode)
}

pub fn of_request(sql: Sql<'_>, request: RequestId) -> Result<Option<ProviderBatch>> {
    sql.one(
        select!("id = (SELECT batch FROM deferred_requests WHERE id = ?1)"),
        &values![request],
        decode,
    )
}

pub fn free_those_of(sql: Sql<'_>, process: ProcessId) -> Result<()> {
    sql.execute("UPDATE provider_batches SET holder = NULL WHERE holder = ?1", &values![process])
}

pub fn insert_request(
    sql: Sql<'_>,
    batch: i64,
    request: &Request,
    load: Load,
    prompts: &impl Serialize,
) -> Result<()> {
    let first_task = request.tasks.first().copied().unwrap_or(0);
    let row = values![request.id, batch, first_task, Json(load), Json(request), Json(prompts)];
    sql.execute("INSERT INTO deferred_requests VALUES (?1, ?2, ?3, ?4, ?5, ?6)", &row)
}

/// One whose row is damaged has no tasks.
fn decode_request(row: &mut Row<'_>) -> (Request, Load) {
    (Request { id: row.take(), ..row.json().unwrap_or_default() }, row.json().unwrap_or_default())
}

/// In the order of the batch's file.
pub fn requests(sql: Sql<'_>, batch: i64) -> Result<Vec<(Request, Load)>> {
    let all =
        "SELECT id, body, load FROM deferred_requests WHERE batch = ?1 ORDER BY first_task, id";
    sql.query(all, &values![batch], decode_request)
}

/// A request of `batch` with its prompts, unless it is gone or damaged.
pub fn request<T: DeserializeOwned>(
    sql: Sql<'_>,
    batch: i64,
    id: RequestId,
) -> Result<Option<(Request, T)>> {
    let one = "SELECT body, prompts FROM deferred_requests WHERE id = ?1 AND batch = ?2";
    let found = sql.one(one, &values![id, batch], |row| row.json::<Request>().zip(row.json()))?;
    Ok(found.flatten().map(|(request, prompts)| (Request { id, ..request }, prompts)))
}

/// Deletes a request and returns it, unless someone has done so before.
pub fn take_request(sql: Sql<'_>, batch: i64, id: RequestId) -> Result<Option<(Request, Load)>> {
    let take =
        "DELETE FROM deferred_requests WHERE id = ?1 AND batch = ?2 RETURNING id, body, load";
    sql.one(take, &values![id, batch], decode_request)
}

pub fn move_requests(
    sql: Sql<'_>,
    requests: impl Iterator<Item = RequestId>,
    to: i64,
) -> Result<()> {
    let change = "UPDATE deferred_requests SET batch = ?1 WHERE id IN ($rows)";
    sql.execute_with(change, &values![to], ids(requests))
}
