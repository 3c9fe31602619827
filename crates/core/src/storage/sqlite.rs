//! The store as an SQLite file in the data directory.

use std::borrow::Cow;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::database::{self, BUSY_STEP, StoreError, private_file};
use llm_batcher_base::time::Millis;
use rusqlite::ErrorCode;
use rusqlite::types::{ToSqlOutput, ValueRef};

use super::sql::Value;
use super::{Access, Clock, Database, Moment, Result, Row, Sql, Statement, peers};
use crate::queue::ProcessId;
use crate::task::Error;

const MIGRATIONS: [&str; 3] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
];
/// How often a writer asks for the lock before it reports that it is blocked.
const BUSY_STEPS: i32 = 200;
/// How long a reader waits to open the store, which a peer may be migrating.
const READER_PATIENCE: Duration = Duration::from_secs(3);
/// A statement takes about 150 bytes a value, and there is one for each number of rows.
const MOST_CACHED_VALUES: usize = 4_000;
/// Pages given back at a time: 8 MB, which holds the lock for some milliseconds.
const SHRINK_STEP: u32 = 2_000;

pub struct Sqlite {
    db: database::Database,
    clock: Arc<Clock>,
    /// The `data_version` when `peers_wrote`, and when `begin`, last looked.
    polled_version: i64,
    checked_version: i64,
    /// Its lock says that this process is alive, and the system frees it at its death.
    presence: Option<File>,
    #[cfg(test)]
    pub effort: std::cell::Cell<Effort>,
}

/// The statements run so far, and the steps of SQLite's machine that they took.
#[cfg(test)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Effort {
    pub statements: u32,
    pub steps: u64,
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Store(error.to_string())
    }
}

impl Sqlite {
    pub fn open(data_dir: &Path, access: Access, clock: Arc<Clock>) -> Result<Self, StoreError> {
        let file = data_dir.join("batcher.db");
        let patience =
            if access == Access::Write { BUSY_STEP * BUSY_STEPS as u32 } else { READER_PATIENCE };
        let mut db = database::Database::open_within(&file, &MIGRATIONS, patience)?;
        if access == Access::Write {
            let wait_briefly = |steps| {
                std::thread::sleep(BUSY_STEP);
                steps < BUSY_STEPS
            };
            db.busy_handler(Some(wait_briefly))
                .map_err(|error| StoreError::explain(&file, &error))?;
        }
        Ok(Self::new(db, clock))
    }

    #[cfg(test)]
    pub fn in_memory() -> Self {
        Self::new(database::Database::in_memory(&MIGRATIONS).unwrap(), Arc::new(Clock::new()))
    }

    fn new(db: database::Database, clock: Arc<Clock>) -> Self {
        Self {
            db,
            clock,
            polled_version: 0,
            checked_version: 0,
            presence: None,
            #[cfg(test)]
            effort: Default::default(),
        }
    }

    fn explain(&self, error: rusqlite::Error) -> Error {
        StoreError::explain(self.db.file(), &error).into()
    }

    fn pragma(&self, sql: &str) -> Result<i64> {
        Ok(Sql(self).value(sql, &[])?.unwrap_or(0))
    }

    fn presence_file(&self, process: ProcessId) -> PathBuf {
        self.db.file().with_file_name("processes").join(format!("{process:x}"))
    }

    #[cfg(test)]
    fn note_effort(&self, steps: i32) {
        let before = self.effort.get();
        let steps = before.steps + u64::from(steps.unsigned_abs());
        self.effort.set(Effort { statements: before.statements + 1, steps });
    }
}

impl Database for Sqlite {
    fn begin(&mut self, access: Access) -> Result<Option<Moment>> {
        let begin = if access == Access::Write { "BEGIN IMMEDIATE" } else { "BEGIN" };
        match self.db.prepare_cached(begin).and_then(|mut begin| begin.execute([])) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
                return Ok(None);
            }
            begun => begun.map_err(|error| self.explain(error))?,
        };
        #[cfg(test)]
        self.note_effort(0);
        let (version, mut latest) = (self.pragma("PRAGMA data_version")?, None);
        if version != self.checked_version {
            self.db.check_version()?;
            latest = peers::latest_sighting(Sql(self))?;
            self.checked_version = version;
        }
        Ok(Some(self.clock.read(latest)))
    }

    fn run(
        &self,
        statement: Statement<'_>,
        visit: &mut dyn FnMut(&mut Row<'_>) -> Result<bool>,
    ) -> Result<usize> {
        let explain = |error| self.explain(error);
        let mut prepared = self.db.prepare_cached(&spell_out(&statement)).map_err(explain)?;
        for (value, number) in statement.params.iter().chain(statement.rows).zip(1usize..) {
            prepared.raw_bind_parameter(number, to_sqlite(value)).map_err(explain)?;
        }
        let mut rows = prepared.raw_query();
        while let Some(row) = rows.next().map_err(explain)? {
            if !visit(&mut Row::new(&|at| from_sqlite(row.get_ref(at).ok()?)))? {
                break;
            }
        }
        drop(rows);
        #[cfg(test)]
        self.note_effort(prepared.reset_status(rusqlite::StatementStatus::VmStep));
        if statement.rows.len() > MOST_CACHED_VALUES {
            prepared.discard();
        }
        Ok(self.db.changes() as usize)
    }

    fn commit(&mut self) -> Result<()> {
        Sql(self).execute("COMMIT", &[])?;
        // Or a task could be acknowledged into a file that has just been deleted.
        self.check_in_place()
    }

    fn rollback(&mut self) {
        // After a full disk, SQLite has done so itself.
        if !self.db.is_autocommit() {
            let _ = Sql(self).execute("ROLLBACK", &[]);
        }
    }

    fn now(&self) -> Millis {
        self.clock.read(None).now
    }

    fn peers_wrote(&mut self) -> bool {
        let version = self.pragma("PRAGMA data_version").unwrap_or(self.polled_version);
        std::mem::replace(&mut self.polled_version, version) != version
    }

    fn check_in_place(&self) -> Result<()> {
        Ok(self.db.check_in_place()?)
    }

    fn blocker(&self) -> Error {
        StoreError::busy(self.db.file()).into()
    }

    fn announce(&mut self, process: ProcessId) -> Result<()> {
        let locked =
            private_file(&self.presence_file(process)).and_then(|file| file.lock().map(|()| file));
        self.presence =
            Some(locked.map_err(|error| StoreError::unwritable(self.db.file(), error))?);
        Ok(())
    }

    fn exists(&self, process: ProcessId) -> Option<bool> {
        // Shared, so that two processes which look at once do not take each other for it.
        File::open(self.presence_file(process)).ok().map(|file| file.try_lock_shared().is_err())
    }

    fn forget(&self, process: ProcessId) {
        let _ = std::fs::remove_file(self.presence_file(process));
    }

    fn shrink(&mut self) -> Result<bool> {
        if self.pragma("PRAGMA auto_vacuum")? == 0 {
            // A store of format 1 cannot shrink until it has been rebuilt, on disk and not in memory.
            let rebuild = "PRAGMA temp_store = FILE; PRAGMA auto_vacuum = INCREMENTAL; VACUUM";
            let rebuilt = self.db.execute_batch(rebuild);
            let restored = self.db.execute_batch("PRAGMA temp_store = MEMORY");
            rebuilt.and(restored).map_err(|error| self.explain(error))?;
        }
        Sql(self).execute(&format!("PRAGMA incremental_vacuum({SHRINK_STEP})"), &[])?;
        let has_more = self.pragma("PRAGMA freelist_count")? > 0;
        // The file shrinks at a checkpoint, and until one the log still holds what was deleted.
        Ok(has_more || self.pragma("PRAGMA wal_checkpoint(TRUNCATE)")? != 0)
    }
}

/// The SQL with a placeholder for each value of `$rows`. Only the first has a number, since SQLite
/// looks numbered ones up in a list.
fn spell_out<'a>(statement: &Statement<'a>) -> Cow<'a, str> {
    let Statement { sql, params, rows, width } = *statement;
    if rows.is_empty() {
        return sql.into();
    }
    let rest_of_row = ",?".repeat(width - 1);
    let more_rows = format!(",(?{rest_of_row})").repeat(rows.len() / width - 1);
    let values = format!("VALUES (?{}{rest_of_row}){more_rows}", params.len() + 1);
    sql.replacen("$rows", &values, 1).into()
}

fn to_sqlite<'a>(value: &'a Value<'_>) -> ToSqlOutput<'a> {
    ToSqlOutput::Borrowed(match value {
        Value::Null => ValueRef::Null,
        Value::Bool(truth) => ValueRef::Integer((*truth).into()),
        Value::Int(number) => ValueRef::Integer(*number),
        Value::Real(number) => ValueRef::Real(*number),
        Value::Text(text) => ValueRef::Text(text.as_bytes()),
        Value::Blob(bytes) => ValueRef::Blob(bytes),
    })
}

fn from_sqlite(value: ValueRef<'_>) -> Option<Value<'_>> {
    Some(match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Int(number),
        ValueRef::Real(number) => Value::Real(number),
        ValueRef::Text(bytes) => Value::Text(str::from_utf8(bytes).ok()?.into()),
        ValueRef::Blob(bytes) => Value::Blob(bytes.into()),
    })
}
