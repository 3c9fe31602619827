//! The `model_profiles` table.

use llm_batcher_base::snapshot::Warning;
use llm_batcher_base::time::Millis;
use llm_batcher_store::{Json, values};

use super::{Result, Sql};
use crate::profile::ModelProfile;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct StoredProfile {
    pub profile: ModelProfile,
    /// The last to use it, who is shown the warning.
    pub company: String,
    pub warning: Option<Warning>,
    pub used_at: Millis,
}

/// Those of `keys` that are known. A profile that cannot be read starts afresh.
pub fn load(sql: Sql<'_>, keys: &[String; 3]) -> Result<Vec<(String, StoredProfile)>> {
    let profiles = "SELECT key, body, company, warning, used_at FROM model_profiles WHERE key = ?1
        UNION ALL SELECT key, body, company, warning, used_at FROM model_profiles WHERE key = ?2
        UNION ALL SELECT key, body, company, warning, used_at FROM model_profiles WHERE key = ?3";
    sql.query(profiles, &keys.each_ref().map(Into::into), |row| {
        let (key, profile) = (row.take(), row.json().unwrap_or_default());
        (
            key,
            StoredProfile {
                profile,
                company: row.take(),
                warning: row.json(),
                used_at: row.take(),
            },
        )
    })
}

pub fn save<'a>(
    sql: Sql<'_>,
    profiles: impl Iterator<Item = (&'a String, &'a StoredProfile)>,
) -> Result<()> {
    sql.execute_set(
        "INSERT INTO model_profiles (key, body, company, warning, used_at) $rows
         ON CONFLICT (key) DO UPDATE SET body = excluded.body, company = excluded.company,
            warning = excluded.warning, used_at = excluded.used_at",
        profiles.map(|(key, it)| {
            values![key, Json(&it.profile), &it.company, it.warning.as_ref().map(Json), it.used_at]
        }),
    )
}

pub fn delete_unused_since(sql: Sql<'_>, time: Millis) -> Result<()> {
    sql.execute("DELETE FROM model_profiles WHERE used_at < ?1", &values![time])
}

/// Up to `most` warnings of profiles that were used `since`, by one `company` or by any.
pub fn warnings(
    sql: Sql<'_>,
    company: Option<&str>,
    since: Millis,
    most: usize,
) -> Result<Vec<Warning>> {
    let warnings = "SELECT DISTINCT company, warning FROM model_profiles
        WHERE used_at > ?1 AND warning IS NOT NULL AND company = coalesce(?2, company) LIMIT ?3";
    sql.query(warnings, &values![since, company, most], |row| Warning {
        company: row.take(),
        ..row.json().unwrap_or_default()
    })
}
