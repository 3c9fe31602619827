//! Statements in a form that either database can take, and the usual ways to run one.

use std::marker::PhantomData;

use crate::{Column, Database, Row, StoreError, Value};

/// As many as the largest batch. With the widest row, this stays within what SQLite binds.
pub const MOST_ROWS: usize = 1_000;

/// SQL in which `?1`, `?2`… are `params`, and `$rows` is a `VALUES` list of `rows`.
#[derive(Debug, Clone, Copy)]
pub struct Statement<'a> {
    pub sql: &'a str,
    pub params: &'a [Value<'a>],
    /// One row after another, each of `width` values.
    pub rows: &'a [Value<'a>],
    pub width: usize,
}

impl<'a> Statement<'a> {
    pub fn new(sql: &'a str, params: &'a [Value<'a>]) -> Self {
        Self { sql, params, rows: &[], width: 0 }
    }
}

/// A set of IDs, for `IN ($rows)`.
pub fn ids(ids: impl IntoIterator<Item = i64>) -> impl Iterator<Item = [Value<'static>; 1]> {
    ids.into_iter().map(|id| [Value::Int(id)])
}

/// A connection inside a transaction, which fails with its user's own kind of error.
pub struct Sql<'a, E = StoreError>(&'a dyn Database, PhantomData<fn() -> E>);

impl<E> Clone for Sql<'_, E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<E> Copy for Sql<'_, E> {}

impl<'a, E: From<StoreError>> Sql<'a, E> {
    pub fn new(db: &'a dyn Database) -> Self {
        Self(db, PhantomData)
    }

    /// See [`Database::prefetch`].
    pub fn prefetch(self, reads: impl Fn(Sql<'_, E>) -> Result<(), E>) {
        self.0.prefetch(&|db| drop(reads(Sql::new(db))));
    }

    pub fn execute(self, sql: &str, params: &[Value<'_>]) -> Result<(), E> {
        Ok(self.0.execute(Statement::new(sql, params))?)
    }

    pub fn rows<T>(
        self,
        statement: Statement<'_>,
        mut decode: impl FnMut(&mut Row<'_>) -> T,
    ) -> Result<Vec<T>, E> {
        let mut found = Vec::new();
        self.0.query(statement, &mut |row| {
            found.push(decode(row));
            true
        })?;
        Ok(found)
    }

    pub fn query<T>(
        self,
        sql: &str,
        params: &[Value<'_>],
        decode: impl FnMut(&mut Row<'_>) -> T,
    ) -> Result<Vec<T>, E> {
        self.rows(Statement::new(sql, params), decode)
    }

    /// Gives `visit` the rows of a query that may have any number, until it returns false.
    pub fn scan(
        self,
        statement: Statement<'_>,
        mut visit: impl FnMut(&mut Row<'_>) -> Result<bool, E>,
    ) -> Result<(), E> {
        let mut failure = None;
        self.0
            .scan(statement, &mut |row| visit(row).map_err(|it| failure = Some(it)) == Ok(true))?;
        failure.map_or(Ok(()), Err)
    }

    /// How many rows a statement returns.
    pub fn count(self, sql: &str, params: &[Value<'_>]) -> Result<usize, E> {
        Ok(self.query(sql, params, |_| ())?.len())
    }

    /// The row of a query that has at most one.
    pub fn one<T>(
        self,
        sql: &str,
        params: &[Value<'_>],
        decode: impl FnMut(&mut Row<'_>) -> T,
    ) -> Result<Option<T>, E> {
        Ok(self.query(sql, params, decode)?.pop())
    }

    /// The one value of a query, unless it has no row or is null.
    pub fn value<T: Column>(self, sql: &str, params: &[Value<'_>]) -> Result<Option<T>, E> {
        Ok(self.one(sql, params, |row| row.take::<Option<T>>())?.flatten())
    }

    pub fn column<T: Column + Default>(self, sql: &str, params: &[Value<'_>]) -> Result<Vec<T>, E> {
        self.query(sql, params, |row| row.take())
    }

    /// Runs `sql` once for every [`MOST_ROWS`] of `rows`, and so not at all for none.
    pub fn query_set<'v, T, const WIDTH: usize>(
        self,
        sql: &str,
        params: &[Value<'_>],
        rows: impl IntoIterator<Item = [Value<'v>; WIDTH]>,
        mut decode: impl FnMut(&mut Row<'_>) -> T,
    ) -> Result<Vec<T>, E> {
        let mut found = Vec::new();
        for chunk in chunks(rows) {
            let statement = Statement { sql, params, rows: chunk.as_flattened(), width: WIDTH };
            found.append(&mut self.rows(statement, &mut decode)?);
        }
        Ok(found)
    }

    /// The same for a statement that returns nothing.
    pub fn execute_with<'v, const WIDTH: usize>(
        self,
        sql: &str,
        params: &[Value<'_>],
        rows: impl IntoIterator<Item = [Value<'v>; WIDTH]>,
    ) -> Result<(), E> {
        Ok(chunks(rows).try_for_each(|chunk| {
            self.0.execute(Statement { sql, params, rows: chunk.as_flattened(), width: WIDTH })
        })?)
    }

    pub fn execute_set<'v, const WIDTH: usize>(
        self,
        sql: &str,
        rows: impl IntoIterator<Item = [Value<'v>; WIDTH]>,
    ) -> Result<(), E> {
        self.execute_with(sql, &[], rows)
    }
}

fn chunks<T>(rows: impl IntoIterator<Item = T>) -> impl Iterator<Item = Vec<T>> {
    let mut rows = rows.into_iter().fuse();
    std::iter::from_fn(move || {
        Some(rows.by_ref().take(MOST_ROWS).collect()).filter(|chunk: &Vec<T>| !chunk.is_empty())
    })
}
