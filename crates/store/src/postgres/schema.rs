//! A store's schema: how a transaction enters it, and how it is created and migrated.

use std::time::Duration;

use super::Address;
use super::session::Session;
use crate::schemas::Schema;
use crate::{Access, Result, Statement, StoreError, values};

/// The first half of our advisory locks' keys: "llmb".
pub const LOCK_SPACE: i32 = 0x6c6c_6d62;
/// One try for the lock. It is well within the silence that a session puts up with.
const LOCK_TRY: Duration = Duration::from_secs(1);
/// A writer that says nothing for this long is frozen or cut off, and the server ends its session.
pub const STUCK_WRITER: Duration = Duration::from_secs(4);
/// A reader that does so only keeps old rows from being cleared.
const STUCK_READER: Duration = Duration::from_secs(60);
const OLDEST_SERVER: i32 = 15;

/// The tables that this crate keeps for itself.
pub const OWN_TABLES: [&str; 2] = ["format", "writers"];
const FOUNDATION: &str = "
    CREATE TABLE format (version bigint NOT NULL);
    INSERT INTO format VALUES (0);
    CREATE TABLE writers (
        name text COLLATE \"C\" PRIMARY KEY,
        commits bigint NOT NULL,
        at timestamptz NOT NULL
    );";

/// Statistics taken while no task is in some state make that state's index look free to read whole.
/// A large table keeps them long after the lull, so none are taken.
const NO_COLUMN_STATISTICS: &str = "
    DO $$ DECLARE alteration text; BEGIN
        FOR alteration IN
            SELECT format('ALTER TABLE %I ALTER %I SET STATISTICS 0', relname, attname)
            FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
            WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r'
                AND pg_has_role(relowner, 'USAGE') AND attnum > 0 AND NOT attisdropped
        LOOP EXECUTE alteration; END LOOP;
    END $$";

pub fn describe(schema: &Schema) -> String {
    format!("the database's schema {}", schema.name)
}

/// Begins a transaction. Every setting is local to it, so that a pooler may lend the connection on.
pub fn begin(schema: &Schema, access: Access) -> String {
    let (mode, stuck, lock) = match access {
        Access::Read => ("REPEATABLE READ READ ONLY", STUCK_READER, String::new()),
        Access::Write => ("READ COMMITTED", STUCK_WRITER, lock(schema)),
    };
    // A queue's tables go from empty to large in a second, so their statistics mislead. Every
    // statement has an index, and the planner is left to choose only which.
    format!(
        "BEGIN ISOLATION LEVEL {mode}; SET LOCAL search_path = {}; SET LOCAL lock_timeout = {};
         SET LOCAL idle_in_transaction_session_timeout = {}; SET LOCAL statement_timeout = 0;
         SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL jit = off;
         SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
         SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
         SET LOCAL max_parallel_workers_per_gather = 0; {lock}",
        schema.name,
        LOCK_TRY.as_millis(),
        stuck.as_millis()
    )
}

pub fn lock(schema: &Schema) -> String {
    format!("SELECT pg_advisory_xact_lock({LOCK_SPACE}, {})", schema.lock)
}

pub fn check_version(schema: &Schema, found: i64) -> Result<usize> {
    match (found.unsigned_abs() as usize, schema.postgres.len()) {
        (found, known) if found > known => {
            Err(StoreError::Newer { store: describe(schema), found, known })
        }
        (found, _) => Ok(found),
    }
}

/// Brings `schema` up to date. Of several processes that start at once, the lock lets one do it.
pub fn migrate(session: &mut Session, address: &Address, schema: &Schema) -> Result<()> {
    if version(session, address, schema)? == Some(schema.postgres.len()) {
        return Ok(());
    }
    session.send_script(&begin(schema, Access::Write))?;
    let applied = version(session, address, schema)?;
    session.send_script("SET LOCAL lock_timeout = 0")?;
    if applied.is_none() {
        // Even `IF NOT EXISTS` needs the right to create one.
        let (exists, name) =
            ("SELECT 1 FROM pg_namespace WHERE nspname = ?1", values![schema.name]);
        let exists = session.send_once(Statement::new(exists, &name))?;
        if session.reply(exists)?.is_empty() {
            session.send_script(&format!("CREATE SCHEMA {}", schema.name))?;
        }
        session.send_script(FOUNDATION)?;
    }
    for migration in &schema.postgres[applied.unwrap_or(0)..] {
        session.send_script(migration)?;
    }
    session.send_script(NO_COLUMN_STATISTICS)?;
    session
        .send_script(&format!("UPDATE format SET version = {}; COMMIT", schema.postgres.len()))?;
    session.wait()
}

/// `None` if the store has not been created. Fails if the server cannot hold one.
fn version(session: &mut Session, address: &Address, schema: &Schema) -> Result<Option<usize>> {
    let survey = "SELECT current_setting('server_version_num')::int / 10000,
        current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII'),
        EXISTS (SELECT 1 FROM pg_tables WHERE schemaname = ?1 AND tablename = 'format')";
    let survey = session.send_once(Statement::new(survey, &values![schema.name]))?;
    let Some(row) = session.reply(survey)?.pop() else { return Ok(None) };
    if let Ok(server @ ..OLDEST_SERVER) = row.try_get(0) {
        return Err(address.refused(format!("it is PostgreSQL {server}"), "use 15 or later"));
    }
    if !row.try_get(1).unwrap_or(false) {
        let remedy = "use a database that was created with ENCODING 'UTF8'";
        return Err(address.refused("its encoding cannot hold every text", remedy));
    }
    if !row.try_get(2).unwrap_or(false) {
        return Ok(None);
    }
    let version = format!("SELECT version FROM {}.format", schema.name);
    let version = session.send_once(Statement::new(&version, &[]))?;
    let found = session.reply(version)?.pop().and_then(|row| row.try_get(0).ok());
    check_version(schema, found.unwrap_or(0)).map(Some)
}
