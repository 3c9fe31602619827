//! The `state` table: the values that a company's templates read.

use super::sql::values;
use super::{Result, Sql};

/// Sets `key` to some JSON, or deletes it.
pub fn set(sql: Sql<'_>, company: &str, key: &str, json: Option<&str>) -> Result<()> {
    let Some(json) = json else {
        let delete = "DELETE FROM state WHERE company = ?1 AND key = ?2";
        return sql.execute(delete, &values![company, key]).map(drop);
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
