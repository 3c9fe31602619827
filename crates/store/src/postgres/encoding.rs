//! The shared SQL and its values, as PostgreSQL takes and gives them.

use std::borrow::Cow;

use tokio_postgres::types::{ToSql, Type};

use crate::{Column, Kind, Statement, Value};

/// PostgreSQL's text cannot hold a NUL. So that is written as this character and 1, and this
/// character as itself and 2, which keeps the order of texts.
const ESCAPE: char = '\u{1}';
/// What a value takes on the wire, besides any text or bytes.
const VALUE_BYTES: usize = 12;

pub type Argument = Box<dyn ToSql + Send + Sync>;

/// What tells prepared statements apart.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    sql: String,
    params: Vec<Kind>,
    /// Those of `$rows`. Each goes as one array, so that any number of rows is the same statement.
    columns: Vec<Kind>,
}

impl Shape {
    pub fn of(statement: &Statement<'_>) -> Self {
        Self {
            sql: statement.sql.into(),
            params: statement.params.iter().map(Value::kind).collect(),
            columns: statement.rows.iter().take(statement.width).map(Value::kind).collect(),
        }
    }

    pub fn sql(&self) -> String {
        let sql = self.sql.replace('?', "$");
        let numbers = (1..=self.columns.len()).map(|at| format!("${}", self.params.len() + at));
        let arrays = numbers.collect::<Vec<_>>().join(", ");
        // An index is searched for the members of an array, whereas a join may walk it.
        sql.replace("NOT IN ($rows)", &format!("<> ALL ({arrays})"))
            .replace("IN ($rows)", &format!("= ANY ({arrays})"))
            .replace("$rows", &format!("SELECT * FROM unnest({arrays})"))
    }

    pub fn types(&self) -> Vec<Type> {
        let params = self.params.iter().map(|kind| types_of(*kind).0);
        params.chain(self.columns.iter().map(|kind| types_of(*kind).1)).collect()
    }
}

/// The type of one value, and of an array of them.
fn types_of(kind: Kind) -> (Type, Type) {
    match kind {
        Kind::Bool => (Type::BOOL, Type::BOOL_ARRAY),
        Kind::Int => (Type::INT8, Type::INT8_ARRAY),
        Kind::Real => (Type::FLOAT8, Type::FLOAT8_ARRAY),
        Kind::Text => (Type::TEXT, Type::TEXT_ARRAY),
        Kind::Blob => (Type::BYTEA, Type::BYTEA_ARRAY),
    }
}

pub fn arguments(statement: &Statement<'_>) -> Vec<Argument> {
    let Statement { params, rows, width, .. } = *statement;
    let columns = (0..width.min(rows.len())).map(|at| argument(&rows[at..], Some(width)));
    params.chunks(1).map(|param| argument(param, None)).chain(columns).collect()
}

/// The first of `values`; or with a `stride`, an array of them.
fn argument(values: &[Value<'_>], stride: Option<usize>) -> Argument {
    fn of<T: ToSql + Send + Sync + 'static>(
        values: &[Value<'_>],
        stride: Option<usize>,
        convert: fn(&Value<'_>) -> Option<T>,
    ) -> Argument {
        match stride {
            None => Box::new(convert(&values[0])),
            Some(stride) => {
                Box::new(values.iter().step_by(stride).map(convert).collect::<Vec<_>>())
            }
        }
    }
    match values[0].kind() {
        Kind::Bool => of(values, stride, |it| bool::decode(it.clone())),
        Kind::Int => of(values, stride, |it| i64::decode(it.clone())),
        Kind::Real => of(values, stride, |it| f64::decode(it.clone())),
        Kind::Text => of(values, stride, |it| match it {
            Value::Text(text) => Some(escape(text)),
            _ => None,
        }),
        Kind::Blob => of(values, stride, |it| match it {
            Value::Blob(bytes) => Some(bytes.to_vec()),
            _ => None,
        }),
    }
}

pub fn bytes(values: &[Value<'_>]) -> usize {
    let length = |value: &Value<'_>| match value {
        Value::Text(text) => text.len(),
        Value::Blob(bytes) => bytes.len(),
        _ => 0,
    };
    values.iter().map(|value| VALUE_BYTES + length(value)).sum()
}

pub fn cell(row: &tokio_postgres::Row, at: usize) -> Option<Value<'_>> {
    Some(match *row.columns().get(at)?.type_() {
        Type::BOOL => row.try_get::<_, Option<bool>>(at).ok()?.into(),
        Type::INT4 => row.try_get::<_, Option<i32>>(at).ok()?.map(i64::from).into(),
        Type::INT8 => row.try_get::<_, Option<i64>>(at).ok()?.into(),
        Type::FLOAT8 => row.try_get::<_, Option<f64>>(at).ok()?.into(),
        Type::BYTEA => (row.try_get::<_, Option<&[u8]>>(at).ok()?)
            .map_or(Value::Null(Kind::Blob), |bytes| Value::Blob(bytes.into())),
        _ => (row.try_get::<_, Option<&str>>(at).ok()?)
            .map_or(Value::Null(Kind::Text), |text| Value::Text(unescape(text))),
    })
}

fn escape(text: &str) -> String {
    text.replace(ESCAPE, "\u{1}\u{2}").replace('\0', "\u{1}\u{1}")
}

fn unescape(text: &str) -> Cow<'_, str> {
    match text.contains(ESCAPE) {
        true => text.replace("\u{1}\u{1}", "\0").replace("\u{1}\u{2}", "\u{1}").into(),
        false => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_text_comes_back_and_keeps_its_order(a in "[\\x00-\\x03aé]{0,8}", b in "[\\x00-\\x03aé]{0,8}") {
            let stored = escape(&a);
            prop_assert!(!stored.contains('\0'));
            prop_assert_eq!(unescape(&stored), a.as_str());
            prop_assert_eq!(stored.cmp(&escape(&b)), a.cmp(&b));
        }
    }
}
