//! A transaction, and the plumbing that every operation shares.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use llm_batcher_base::database::StoreError;
use llm_batcher_base::time::Millis;
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ToSqlOutput, ValueRef};
use rusqlite::{Connection, Params, Row, ToSql};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::settle::Ended;
use super::{Spec, TaskId};
use crate::digest::random;
use crate::policy::savings::Bill;
use crate::setup::Setup;
use crate::task::Error;

/// Why an operation was undone.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Sql(#[from] rusqlite::Error),
    #[error(transparent)]
    Refused(#[from] Error),
}

pub(super) type Result<T, E = Fault> = std::result::Result<T, E>;

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Store(error.to_string())
    }
}

/// This process, as one of the store's peers.
pub(super) struct Process {
    pub id: i64,
    pub setup: Arc<Setup>,
    pub specs: RefCell<HashMap<String, Arc<Spec>>>,
    /// For each pool with work that cannot go, why not.
    pub waits: RefCell<HashMap<String, String>>,
}

impl Process {
    pub fn new(setup: Arc<Setup>) -> Self {
        Self { id: new_id(), setup, specs: RefCell::default(), waits: RefCell::default() }
    }

    pub fn file(&self) -> PathBuf {
        self.setup.data_dir.join("batcher.db")
    }

    fn explain(&self, fault: Fault) -> Error {
        match fault {
            Fault::Sql(error) => StoreError::explain(&self.file(), &error).into(),
            Fault::Refused(error) => error,
        }
    }
}

/// An ID that is never used again, as a row's own would be once it is deleted.
pub(super) fn new_id() -> i64 {
    (random() >> 1) as i64 | 1
}

/// What is to happen once a transaction has committed.
#[derive(Default)]
pub(super) struct Effects {
    pub ended: Vec<TaskId>,
    pub watchers: Vec<(TaskId, oneshot::Sender<()>)>,
    pub after_commit: Vec<Box<dyn FnOnce()>>,
    pub events: bool,
    pub cancellations: bool,
}

pub struct Tx<'a> {
    db: &'a Connection,
    pub(super) me: &'a Process,
    pub now: Millis,
    pub(super) effects: RefCell<Effects>,
    /// Tasks that the current operation has ended, whose jobs are yet to hear of it.
    pub(super) ended: RefCell<Vec<Ended>>,
    /// A full disk makes SQLite roll back the whole transaction, not just the operation.
    lost: RefCell<Option<Error>>,
}

impl<'a> Tx<'a> {
    /// Reads the `clock` once the lock is held, which can take a while.
    pub(super) fn begin(
        db: &'a Connection,
        me: &'a Process,
        begin: &str,
        clock: impl FnOnce() -> Millis,
    ) -> Result<Self, Error> {
        let begun = db.prepare_cached(begin).and_then(|mut begin| begin.execute([]));
        begun.map_err(|error| me.explain(error.into()))?;
        let (effects, ended, lost) = Default::default();
        Ok(Self { db, me, now: clock(), effects, ended, lost })
    }

    /// Runs `op` wholly or not at all.
    pub(super) fn attempt<T>(&self, op: impl FnOnce(&Self) -> Result<T>) -> Result<T, Error> {
        self.lost.borrow().clone().map_or(Ok(()), Err)?;
        let actions = self.effects.borrow().after_commit.len();
        let result = self.run("SAVEPOINT op", []).and_then(|_| {
            let value = op(self)?;
            self.tell_jobs()?;
            self.run("RELEASE op", [])?;
            Ok(value)
        });
        result.map_err(|fault| {
            let error = self.me.explain(fault);
            self.ended.borrow_mut().clear();
            self.effects.borrow_mut().after_commit.truncate(actions);
            if self.db.execute_batch("ROLLBACK TO op; RELEASE op").is_err() {
                self.lost.replace(Some(error.clone()));
            }
            error
        })
    }

    pub(super) fn commit(self) -> Result<Effects, Error> {
        self.lost.take().map_or(Ok(()), Err)?;
        self.run("COMMIT", []).map_err(|fault| self.me.explain(fault))?;
        Ok(self.effects.take())
    }

    /// Runs `action` if this operation commits, and before anyone hears that it has.
    pub fn after_commit(&self, action: impl FnOnce() + 'static) {
        self.effects.borrow_mut().after_commit.push(Box::new(action));
    }

    pub(super) fn run(&self, sql: &str, params: impl Params) -> Result<usize> {
        Ok(self.db.prepare_cached(sql)?.execute(params)?)
    }

    pub(super) fn insert(&self, sql: &str, params: impl Params) -> Result<i64> {
        self.run(sql, params).map(|_| self.db.last_insert_rowid())
    }

    /// Gives `visit` each row, until it returns false.
    pub(super) fn each(
        &self,
        sql: &str,
        params: impl Params,
        mut visit: impl FnMut(&Row<'_>) -> Result<bool>,
    ) -> Result<()> {
        let mut statement = self.db.prepare_cached(sql)?;
        let mut rows = statement.query(params)?;
        while rows.next()?.map_or(Ok(false), &mut visit)? {}
        Ok(())
    }

    pub(super) fn all<T: FromRow>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        let mut statement = self.db.prepare_cached(sql)?;
        Ok(statement.query_map(params, |row| T::try_from(row))?.collect::<Result<_, _>>()?)
    }

    pub(super) fn first<T: FromRow>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        let mut statement = self.db.prepare_cached(sql)?;
        Ok(statement.query(params)?.next()?.map(T::try_from).transpose()?)
    }

    pub(super) fn one<T: FromRow>(&self, sql: &str, params: impl Params) -> Result<T> {
        self.first(sql, params)?.ok_or(rusqlite::Error::QueryReturnedNoRows.into())
    }

    /// The first column of the first row, if there is one.
    pub(super) fn value<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        Ok(self.first::<(Option<T>,)>(sql, params)?.and_then(|(value,)| value))
    }

    pub(super) fn column<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        Ok(self.all::<(T,)>(sql, params)?.into_iter().map(|(value,)| value).collect())
    }
}

impl Drop for Tx<'_> {
    fn drop(&mut self) {
        if !self.db.is_autocommit() {
            let _ = self.db.execute_batch("ROLLBACK");
        }
    }
}

pub(super) trait FromRow: for<'r> TryFrom<&'r Row<'r>, Error = rusqlite::Error> {}

impl<T: for<'r> TryFrom<&'r Row<'r>, Error = rusqlite::Error>> FromRow for T {}

/// A value that is stored as JSON.
pub(super) struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        let text = serde_json::to_string(&self.0);
        text.map(Into::into).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A bill is stored as its figures, each a little-endian double. Null is an empty bill.
impl ToSql for Bill {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(<[f64; 7]>::from(*self).map(f64::to_le_bytes).concat().into())
    }
}

impl FromSql for Bill {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let (figures, _) = value.as_blob_or_null()?.unwrap_or_default().as_chunks();
        Ok(Self::from(std::array::from_fn(|at| {
            figures.get(at).copied().map_or(0.0, f64::from_le_bytes)
        })))
    }
}
