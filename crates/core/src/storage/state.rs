//! The `state` and `state_sizes` tables: the values that a company's templates read.

use llm_batcher_store::values;

use super::{Result, Sql};

/// The bytes of all a company's keys and values, and of one `key` with its value.
pub fn sizes(sql: Sql<'_>, company: &str, key: &str) -> Result<(usize, usize)> {
    let sizes = "SELECT bytes, coalesce((SELECT ?3 + octet_length(value) FROM state
        WHERE company = ?1 AND key = ?2), 0) FROM state_sizes WHERE company = ?1";
    Ok(sql
        .one(sizes, &values![company, key, key.len()], |row| (row.take(), row.take()))?
        .unwrap_or_default())
}

/// Sets `key` to some JSON, or deletes it, which brings the company's state to `total` bytes.
pub fn set(sql: Sql<'_>, company: &str, key: &str, json: Option<&str>, total: usize) -> Result<()> {
    sql.execute_set(
        "INSERT INTO state_sizes (company, bytes) $rows
         ON CONFLICT (company) DO UPDATE SET bytes = excluded.bytes",
        [values![company, total]],
    )?;
    let Some(json) = json else {
        let delete = "DELETE FROM state WHERE company = ?1 AND key = ?2";
        return sql.execute(delete, &values![company, key]);
    };
    sql.execute_set(
        "INSERT INTO state (company, key, value) $rows
         ON CONFLICT (company, key) DO UPDATE SET value = excluded.value",
        [values![company, key, json]],
    )
}

pub fn get(sql: Sql<'_>, company: &str, key: &str) -> Result<Option<String>> {
    sql.value("SELECT value FROM state WHERE company = ?1 AND key = ?2", &values![company, key])
}

pub fn keys(sql: Sql<'_>, company: &str) -> Result<Vec<String>> {
    sql.column("SELECT key FROM state WHERE company = ?1 ORDER BY key", &values![company])
}
