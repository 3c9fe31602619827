//! A store as an SQLite file in the data directory.

pub mod backup;
mod file;

use std::borrow::Cow;
use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use file::StoreFile;
pub use file::{check_integrity, flush};
use rusqlite::StatementStatus;
use rusqlite::types::{ToSqlOutput, ValueRef};

use crate::schemas::Schema;
use crate::{
    Access, Database, Effort, Kind, Reads, Result, Row, Sql, Statement, StoreError, Value, Visit,
};

/// A statement takes about 150 bytes a value, and there is one for each number of rows.
const MOST_CACHED_VALUES: usize = 4_000;
/// Pages given back at a time: 8 MB, which holds the lock for some milliseconds.
const SHRINK_STEP: u32 = 2_000;

pub struct Sqlite {
    db: StoreFile,
    /// The `data_version` when `peers_wrote`, and when `begin`, last looked.
    polled_version: i64,
    checked_version: i64,
    effort: Cell<Effort>,
}

impl Sqlite {
    pub fn open(data_dir: &Path, schema: &Schema, patience: Duration) -> Result<Self> {
        StoreFile::open(&data_dir.join(schema.file), schema.sqlite, patience).map(Self::new)
    }

    #[cfg(feature = "scratch")]
    pub fn in_memory(schema: &Schema) -> rusqlite::Result<Self> {
        StoreFile::in_memory(schema.sqlite).map(Self::new)
    }

    fn new(db: StoreFile) -> Self {
        Self { db, polled_version: 0, checked_version: 0, effort: Cell::default() }
    }

    fn explain(&self, error: rusqlite::Error) -> StoreError {
        file::explain(self.db.file(), &error)
    }

    fn run(&self, sql: &str) -> Result<()> {
        self.execute(Statement::new(sql, &[]))
    }

    fn pragma(&self, sql: &str) -> Result<i64> {
        <Sql<'_>>::new(self).value(sql, &[]).map(Option::unwrap_or_default)
    }
}

impl Database for Sqlite {
    fn begin(&mut self, access: Access, _: Reads<'_>) -> Result<bool> {
        self.run(if access == Access::Write { "BEGIN IMMEDIATE" } else { "BEGIN" })?;
        let version = self.pragma("PRAGMA data_version")?;
        if version != self.checked_version {
            self.db.check_version()?;
        }
        Ok(std::mem::replace(&mut self.checked_version, version) != version)
    }

    fn query(&self, statement: Statement<'_>, visit: Visit<'_>) -> Result<()> {
        let explain = |error| self.explain(error);
        let mut prepared = self.db.prepare_cached(&spell_out(&statement)).map_err(explain)?;
        for (value, number) in statement.params.iter().chain(statement.rows).zip(1usize..) {
            prepared.raw_bind_parameter(number, to_sqlite(value)).map_err(explain)?;
        }
        let mut rows = prepared.raw_query();
        while let Some(row) = rows.next().map_err(explain)? {
            if !visit(&mut Row::new(&|at| from_sqlite(row.get_ref(at).ok()?))) {
                break;
            }
        }
        drop(rows);
        let steps = u64::from(prepared.reset_status(StatementStatus::VmStep).unsigned_abs());
        self.effort.update(|it| Effort {
            statements: it.statements.wrapping_add(1),
            steps: it.steps + steps,
            ..it
        });
        if statement.rows.len() > MOST_CACHED_VALUES {
            prepared.discard();
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        self.run("COMMIT")?;
        // Or a task could be acknowledged into a file that has just been deleted.
        self.check_in_place()
    }

    fn rollback(&mut self) {
        // After a full disk, SQLite has done so itself.
        if !self.db.is_autocommit() {
            let _ = self.run("ROLLBACK");
        }
    }

    fn peers_wrote(&mut self) -> bool {
        let version = self.pragma("PRAGMA data_version").unwrap_or(self.polled_version);
        std::mem::replace(&mut self.polled_version, version) != version
    }

    fn check_in_place(&self) -> Result<()> {
        self.db.check_in_place()
    }

    fn shrink(&mut self) -> Result<bool> {
        if self.pragma("PRAGMA auto_vacuum")? == 0 {
            // A store of format 1 cannot shrink until it has been rebuilt, on disk and not in memory.
            let rebuild = "PRAGMA temp_store = FILE; PRAGMA auto_vacuum = INCREMENTAL; VACUUM";
            let rebuilt = self.db.execute_batch(rebuild);
            let restored = self.db.execute_batch("PRAGMA temp_store = MEMORY");
            rebuilt.and(restored).map_err(|error| self.explain(error))?;
        }
        self.run(&format!("PRAGMA incremental_vacuum({SHRINK_STEP})"))?;
        let has_more = self.pragma("PRAGMA freelist_count")? > 0;
        // The file shrinks at a checkpoint, and until one the log still holds what was deleted.
        Ok(has_more || self.pragma("PRAGMA wal_checkpoint(TRUNCATE)")? != 0)
    }

    fn effort(&self) -> Effort {
        self.effort.get()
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
        Value::Null(_) => ValueRef::Null,
        Value::Bool(truth) => ValueRef::Integer((*truth).into()),
        Value::Int(number) => ValueRef::Integer(*number),
        Value::Real(number) => ValueRef::Real(*number),
        Value::Text(text) => ValueRef::Text(text.as_bytes()),
        Value::Blob(bytes) => ValueRef::Blob(bytes),
    })
}

fn from_sqlite(value: ValueRef<'_>) -> Option<Value<'_>> {
    Some(match value {
        ValueRef::Null => Value::Null(Kind::Blob),
        ValueRef::Integer(number) => Value::Int(number),
        ValueRef::Real(number) => Value::Real(number),
        ValueRef::Text(bytes) => Value::Text(str::from_utf8(bytes).ok()?.into()),
        ValueRef::Blob(bytes) => Value::Blob(bytes.into()),
    })
}
