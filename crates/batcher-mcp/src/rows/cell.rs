//! One value of a table.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Cell {
    /// A JSON row lacks the key.
    Absent,
    Text(String),
    /// Any other JSON value.
    Json(Value),
    /// A workbook's truth value.
    Bool(bool),
    /// A workbook's number, date or time: as text, and as it is to be written back. The bits are
    /// those of a float, which JSON would not always give back exactly.
    Number {
        text: String,
        /// As it is shown, such as `12.5%`. That may be rounded, so it is only for the model.
        with_unit: Option<String>,
        bits: u64,
        format: Option<String>,
    },
    /// A workbook's cell with a hyperlink.
    Link {
        shown: Box<Cell>,
        address: String,
    },
}

impl Cell {
    pub const EMPTY: Self = Self::Text(String::new());

    /// A day that is written as YYYY-MM-DD. It stays text if it is before Excel's calendar begins.
    pub fn date(text: &str) -> Self {
        match rust_xlsxwriter::ExcelDateTime::parse_from_str(text) {
            Ok(day) => Self::Number {
                text: text.into(),
                with_unit: None,
                bits: day.to_excel().to_bits(),
                format: Some("yyyy-mm-dd".into()),
            },
            Err(_) => Self::Text(text.into()),
        }
    }

    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Json(value) if !value.is_null() => value.to_string().into(),
            _ => self.as_str().into(),
        }
    }

    /// The same for a cell of a sheet, which is never JSON.
    pub(super) fn as_str(&self) -> &str {
        match self {
            Self::Text(text) | Self::Number { text, .. } => text,
            Self::Link { shown, .. } => shown.as_str(),
            Self::Bool(true) => "TRUE",
            Self::Bool(false) => "FALSE",
            Self::Absent | Self::Json(_) => "",
        }
    }

    /// What a template sees. A workbook's cells are text, as they would be in a CSV.
    pub fn value(&self) -> Option<Value> {
        match self {
            Self::Absent => None,
            Self::Json(value) => Some(value.clone()),
            _ => Some(self.as_str().into()),
        }
    }

    /// Whether it is what a formula gives when it fails, such as `#N/A`.
    pub fn is_error(&self) -> bool {
        self.as_str().starts_with('#') && self.as_str().parse::<calamine::CellErrorType>().is_ok()
    }

    /// What the model is to read: a number with its unit, and nothing for an error.
    pub fn into_seen(self) -> Self {
        match self {
            Self::Link { shown, .. } => shown.into_seen(),
            Self::Number { with_unit: Some(shown), .. } => Self::Text(shown),
            _ if self.is_error() => Self::EMPTY,
            _ => self,
        }
    }

    pub fn is_blank(&self) -> bool {
        match self {
            Self::Json(Value::Array(items)) => items.is_empty(),
            Self::Json(value) => value.is_null(),
            _ => self.as_str().trim().is_empty(),
        }
    }
}

impl From<Value> for Cell {
    fn from(value: Value) -> Self {
        match value {
            Value::String(text) => Self::Text(text),
            other => Self::Json(other),
        }
    }
}
