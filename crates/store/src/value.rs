//! The values that go into a statement, and the rows that come out.

use std::borrow::Cow;

use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Bool,
    Int,
    Real,
    Text,
    Blob,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Value<'a> {
    /// PostgreSQL must be told the type even of a null.
    Null(Kind),
    Bool(bool),
    Int(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
}

impl Value<'_> {
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null(_))
    }

    pub(crate) fn kind(&self) -> Kind {
        match self {
            Self::Null(kind) => *kind,
            Self::Bool(_) => Kind::Bool,
            Self::Int(_) => Kind::Int,
            Self::Real(_) => Kind::Real,
            Self::Text(_) => Kind::Text,
            Self::Blob(_) => Kind::Blob,
        }
    }

    pub(crate) fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null(kind) => Value::Null(kind),
            Self::Bool(truth) => Value::Bool(truth),
            Self::Int(number) => Value::Int(number),
            Self::Real(number) => Value::Real(number),
            Self::Text(text) => Value::Text(text.into_owned().into()),
            Self::Blob(bytes) => Value::Blob(bytes.into_owned().into()),
        }
    }
}

/// An array of [`Value`]s, from any [`Param`]s.
#[macro_export]
macro_rules! values {
    ($($value:expr),* $(,)?) => {
        [$($crate::Value::from($value)),*]
    };
}

/// What can go into a statement.
pub trait Param<'a> {
    const KIND: Kind;

    fn encode(self) -> Value<'a>;
}

impl<'a, T: Param<'a>> From<T> for Value<'a> {
    fn from(param: T) -> Self {
        param.encode()
    }
}

/// What can come out of one.
pub trait Column: Sized {
    fn decode(value: Value<'_>) -> Option<Self>;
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
    pub(crate) fn new(cells: &'a dyn Fn(usize) -> Option<Value<'a>>) -> Self {
        Self { cells, next: 0, damaged: false }
    }

    pub(crate) fn next_value(&mut self) -> Option<Value<'a>> {
        self.next += 1;
        (self.cells)(self.next - 1)
    }

    pub fn take<T: Column + Default>(&mut self) -> T {
        let value = self.next_value().and_then(T::decode);
        self.damaged |= value.is_none();
        value.unwrap_or_default()
    }

    /// A value that is stored as JSON, unless it is null or damaged.
    pub fn json<T: DeserializeOwned>(&mut self) -> Option<T> {
        self.take::<Option<Json<T>>>().map(|json| json.0)
    }
}

macro_rules! params {
    ($life:lifetime; $($from:ty => $kind:ident($encode:expr),)*) => {$(
        impl<$life> Param<$life> for $from {
            const KIND: Kind = Kind::$kind;

            fn encode(self) -> Value<$life> {
                Value::$kind($encode(self))
            }
        }
    )*};
}

params! { 'a;
    bool => Bool(bool::from),
    u8 => Int(i64::from),
    u32 => Int(i64::from),
    i64 => Int(i64::from),
    u64 => Int(u64::cast_signed),
    usize => Int(|number| number as i64),
    f64 => Real(f64::from),
    &'a str => Text(Cow::from),
    &'a String => Text(Cow::from),
    String => Text(Cow::from),
}

macro_rules! integer_columns {
    ($($integer:ty),*) => {$(
        impl Column for $integer {
            fn decode(value: Value<'_>) -> Option<Self> {
                if let Value::Int(number) = value { Self::try_from(number).ok() } else { None }
            }
        }
    )*};
}
integer_columns!(u8, u32, u64, usize, i64);

impl Column for bool {
    fn decode(value: Value<'_>) -> Option<Self> {
        match value {
            Value::Bool(truth) => Some(truth),
            other => i64::decode(other).map(|number| number != 0),
        }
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

impl Column for String {
    fn decode(value: Value<'_>) -> Option<Self> {
        if let Value::Text(text) = value { Some(text.into()) } else { None }
    }
}

impl<'a, T: Param<'a>> Param<'a> for Option<T> {
    const KIND: Kind = T::KIND;

    fn encode(self) -> Value<'a> {
        self.map_or(Value::Null(T::KIND), T::encode)
    }
}

impl<T: Column> Column for Option<T> {
    fn decode(value: Value<'_>) -> Option<Self> {
        if value.is_null() { Some(None) } else { T::decode(value).map(Some) }
    }
}

/// A value that is stored as JSON.
pub struct Json<T>(pub T);

impl<'a, T: Serialize> Param<'a> for Json<T> {
    const KIND: Kind = Kind::Text;

    fn encode(self) -> Value<'a> {
        serde_json::to_string(&self.0).ok().encode()
    }
}

impl<T: DeserializeOwned> Column for Json<T> {
    fn decode(value: Value<'_>) -> Option<Self> {
        let Value::Text(text) = value else { return None };
        serde_json::from_str(&text).ok().map(Self)
    }
}
