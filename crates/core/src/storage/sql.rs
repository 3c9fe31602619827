//! Statements, their values and their rows, in a form that any database can take.

use std::borrow::Cow;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Database, Result};
use crate::policy::savings::Bill;

/// As many as the largest batch. With the widest row, this stays within what databases bind.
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

#[derive(Debug, Clone, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
}

/// An array of [`Value`]s, from anything that converts.
macro_rules! values {
    ($($value:expr),* $(,)?) => {
        [$($crate::storage::sql::Value::from($value)),*]
    };
}
pub(super) use values;

/// A connection inside a transaction.
#[derive(Clone, Copy)]
pub struct Sql<'a>(pub &'a dyn Database);

impl Sql<'_> {
    pub(super) fn execute(self, sql: &str, params: &[Value<'_>]) -> Result<usize> {
        self.0.run(Statement { sql, params, rows: &[], width: 0 }, &mut |_| Ok(true))
    }

    pub(super) fn query<T>(
        self,
        sql: &str,
        params: &[Value<'_>],
        mut decode: impl FnMut(&mut Row<'_>) -> T,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        self.0.run(Statement { sql, params, rows: &[], width: 0 }, &mut |row| {
            found.push(decode(row));
            Ok(true)
        })?;
        Ok(found)
    }

    /// The row of a query that has at most one.
    pub(super) fn one<T>(
        self,
        sql: &str,
        params: &[Value<'_>],
        decode: impl FnMut(&mut Row<'_>) -> T,
    ) -> Result<Option<T>> {
        Ok(self.query(sql, params, decode)?.pop())
    }

    /// The one value of a query, unless it has no row or is null.
    pub(super) fn value<T: Column>(self, sql: &str, params: &[Value<'_>]) -> Result<Option<T>> {
        Ok(self.one(sql, params, |row| row.take::<Option<T>>())?.flatten())
    }

    pub(super) fn column<T: Column + Default>(
        self,
        sql: &str,
        params: &[Value<'_>],
    ) -> Result<Vec<T>> {
        self.query(sql, params, |row| row.take())
    }

    /// Runs `sql` once for every [`MOST_ROWS`] of `rows`, and so not at all for none.
    pub(super) fn query_set<'v, T, const WIDTH: usize>(
        self,
        sql: &str,
        params: &[Value<'_>],
        rows: impl IntoIterator<Item = [Value<'v>; WIDTH]>,
        mut decode: impl FnMut(&mut Row<'_>) -> T,
    ) -> Result<Vec<T>> {
        let (mut rows, mut found) = (rows.into_iter().fuse(), Vec::new());
        loop {
            let chunk: Vec<_> = rows.by_ref().take(MOST_ROWS).collect();
            if chunk.is_empty() {
                return Ok(found);
            }
            let statement = Statement { sql, params, rows: chunk.as_flattened(), width: WIDTH };
            self.0.run(statement, &mut |row| {
                found.push(decode(row));
                Ok(true)
            })?;
        }
    }

    pub(super) fn execute_set<'v, const WIDTH: usize>(
        self,
        sql: &str,
        rows: impl IntoIterator<Item = [Value<'v>; WIDTH]>,
    ) -> Result<()> {
        self.query_set(sql, &[], rows, |_| ()).map(drop)
    }
}

/// A set of IDs, for `IN ($rows)`.
pub(super) fn ids(ids: impl IntoIterator<Item = i64>) -> impl Iterator<Item = [Value<'static>; 1]> {
    ids.into_iter().map(|id| [Value::Int(id)])
}

/// A row, read from left to right.
///
/// What cannot be decoded reads as its type's default and marks the row, so that one bad row never
/// fails the query that all the others need.
pub struct Row<'a> {
    /// `None` for text that is not UTF-8.
    cells: &'a dyn Fn(usize) -> Option<Value<'a>>,
    next: usize,
    pub damaged: bool,
}

impl<'a> Row<'a> {
    pub fn new(cells: &'a dyn Fn(usize) -> Option<Value<'a>>) -> Self {
        Self { cells, next: 0, damaged: false }
    }

    pub fn take<T: Column + Default>(&mut self) -> T {
        let value = (self.cells)(self.next).and_then(T::decode);
        self.next += 1;
        self.damaged |= value.is_none();
        value.unwrap_or_default()
    }

    /// A value that is stored as JSON, unless it is null or damaged.
    pub fn json<T: DeserializeOwned>(&mut self) -> Option<T> {
        self.take::<Option<Json<T>>>().map(|json| json.0)
    }
}

pub trait Column: Sized {
    fn decode(value: Value<'_>) -> Option<Self>;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Value<'_> {
            fn from(number: $integer) -> Self {
                Self::Int(number as i64)
            }
        }

        impl Column for $integer {
            fn decode(value: Value<'_>) -> Option<Self> {
                if let Value::Int(number) = value { Self::try_from(number).ok() } else { None }
            }
        }
    )*};
}
integers!(u8, u32, u64, usize, i64);

impl From<bool> for Value<'_> {
    fn from(truth: bool) -> Self {
        Self::Bool(truth)
    }
}

impl Column for bool {
    fn decode(value: Value<'_>) -> Option<Self> {
        match value {
            Value::Bool(truth) => Some(truth),
            other => i64::decode(other).map(|number| number != 0),
        }
    }
}

impl From<f64> for Value<'_> {
    fn from(number: f64) -> Self {
        Self::Real(number)
    }
}

impl Column for f64 {
    fn decode(value: Value<'_>) -> Option<Self> {
        match value {
            Value::Real(number) => Some(number),
            other => i64::decode(other).map(|number| number as f64),
        }
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.into())
    }
}

impl<'a> From<&'a String> for Value<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text.into())
    }
}

impl Column for String {
    fn decode(value: Value<'_>) -> Option<Self> {
        if let Value::Text(text) = value { Some(text.into()) } else { None }
    }
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Column> Column for Option<T> {
    fn decode(value: Value<'_>) -> Option<Self> {
        if value == Value::Null { Some(None) } else { T::decode(value).map(Some) }
    }
}

/// A value that is stored as JSON.
pub struct Json<T>(pub T);

impl<T: Serialize> From<Json<T>> for Value<'_> {
    fn from(json: Json<T>) -> Self {
        serde_json::to_string(&json.0).map_or(Self::Null, |text| Self::Text(text.into()))
    }
}

impl<T: DeserializeOwned> Column for Json<T> {
    fn decode(value: Value<'_>) -> Option<Self> {
        let Value::Text(text) = value else { return None };
        serde_json::from_str(&text).ok().map(Self)
    }
}

/// A bill is stored as its figures, each a little-endian double, up to the last that is not zero.
impl From<Bill> for Value<'_> {
    fn from(bill: Bill) -> Self {
        let figures = bill.figures();
        let Some(last) = figures.iter().rposition(|figure| *figure != 0.0) else {
            return Self::Null;
        };
        Self::Blob(figures.map(f64::to_le_bytes)[..=last].concat().into())
    }
}

impl Column for Bill {
    fn decode(value: Value<'_>) -> Option<Self> {
        let bytes = match value {
            Value::Null => Cow::default(),
            Value::Blob(bytes) => bytes,
            _ => return None,
        };
        let (figures, _) = bytes.as_chunks();
        Some(Self::from_figures(std::array::from_fn(|at| {
            figures.get(at).copied().map_or(0.0, f64::from_le_bytes)
        })))
    }
}
