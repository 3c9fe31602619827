//! Rows as JSON objects or bare strings, in an array or one after another.

use std::collections::HashMap;

use llm_batcher_base::text::excerpt;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use super::{Contents, Fault, PROMPT, Row, SizeLimit, snake_case};

pub(super) fn parse_array(text: &str, limit: SizeLimit) -> Result<Contents, Fault> {
    match text.trim_start().chars().next() {
        None => return Err(Fault::NoRows),
        Some('[') => {}
        Some(_) => return Err(Fault::NotAnArray),
    }
    let bad = |error: serde_json::Error| bad_json(error.line(), &error);
    // Counting takes no memory.
    if serde_json::from_str::<Vec<IgnoredAny>>(text).map_err(bad)?.len() > limit.most_rows {
        return Err(Fault::TooManyRows { most: limit.most_rows });
    }
    let values: Vec<&RawValue> = serde_json::from_str(text).map_err(bad)?;
    let mut rows = Rows::new(text, limit);
    values.into_iter().try_for_each(|value| rows.add(value))?;
    Ok((rows.columns, rows.rows))
}

/// A value may run over several lines, as `jq` prints it.
pub(super) fn parse_lines(text: &str, limit: SizeLimit) -> Result<Contents, Fault> {
    if text.trim_start().starts_with('[') {
        return parse_array(text, limit);
    }
    let mut rows = Rows::new(text, limit);
    let mut values = Deserializer::from_str(text).into_iter();
    while let Some(value) = values.next() {
        match value {
            Ok(value) => rows.add(value)?,
            // The parser notices a line that was cut short only on the next one.
            Err(error) => return Err(bad_json(rows.line_at(values.byte_offset()), &error)),
        }
    }
    Ok((rows.columns, rows.rows))
}

fn bad_json(line: usize, error: &serde_json::Error) -> Fault {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    Fault::BadJson { line, cause: cause.into() }
}

/// Gathers rows in the order of the text, and their columns as each is first spelled.
struct Rows<'a> {
    text: &'a str,
    limit: SizeLimit,
    /// How far line breaks have been counted, and how many there were.
    counted: usize,
    breaks: usize,
    spellings: HashMap<String, String>,
    columns: Vec<String>,
    rows: Vec<Row>,
}

impl<'a> Rows<'a> {
    fn new(text: &'a str, limit: SizeLimit) -> Self {
        let (spellings, columns, rows) = Default::default();
        Self { text, limit, counted: 0, breaks: 0, spellings, columns, rows }
    }

    /// `raw` is borrowed from the text, so its address gives its place.
    fn add(&mut self, raw: &'a RawValue) -> Result<(), Fault> {
        let raw = raw.get();
        let line = self.line_at(raw.as_ptr().addr() - self.text.as_ptr().addr());
        let object = match serde_json::from_str(raw).map_err(|error| bad_json(line, &error))? {
            Value::Object(object) if !object.is_empty() => object,
            prompt @ Value::String(_) => Map::from_iter([(PROMPT.into(), prompt)]),
            _ => return Err(Fault::NotARow { line, found: excerpt(raw, 40).into() }),
        };
        let mut cells = Map::new();
        for (key, value) in object {
            if cells.insert(self.column(&key), value).is_some() {
                return Err(Fault::DuplicateColumn { line, name: excerpt(&key, 40).into() });
            }
        }
        self.rows.push(self.limit.admit(Row { line, cells })?);
        Ok(())
    }

    fn column(&mut self, key: &str) -> String {
        let spelling = self.spellings.entry(snake_case(key)).or_insert_with(|| {
            self.columns.push(key.trim().into());
            key.trim().into()
        });
        spelling.clone()
    }

    fn line_at(&mut self, offset: usize) -> usize {
        self.breaks += self.text[self.counted..offset].matches('\n').count();
        self.counted = offset;
        self.breaks + 1
    }
}
