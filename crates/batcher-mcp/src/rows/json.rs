//! Rows as JSON objects or bare strings, in an array or one after another.

use std::collections::HashMap;

use llm_batcher_base::text::excerpt;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use super::{Cell, Fault, Found, PROMPT, Row, Spool, snake_case};

pub(super) fn parse_array(text: &str, spool: &mut Spool) -> Result<Found, Fault> {
    match text.trim_start().chars().next() {
        None => return Err(Fault::NoRows),
        Some('[') => {}
        Some(_) => return Err(Fault::NotAnArray),
    }
    let bad = |error: serde_json::Error| bad_json(error.line(), &error);
    // Counting takes no memory.
    if serde_json::from_str::<Vec<IgnoredAny>>(text).map_err(bad)?.len() > spool.most_rows {
        return Err(Fault::TooManyRows { most: spool.most_rows });
    }
    let values: Vec<&RawValue> = serde_json::from_str(text).map_err(bad)?;
    let mut rows = Rows::new(text, spool);
    values.into_iter().try_for_each(|value| rows.add(value))?;
    Ok(Found { columns: rows.columns, ..Found::default() })
}

/// A value may run over several lines, as `jq` prints it.
pub(super) fn parse_lines(text: &str, spool: &mut Spool) -> Result<Found, Fault> {
    if text.trim_start().starts_with('[') {
        return parse_array(text, spool);
    }
    let mut rows = Rows::new(text, spool);
    let mut values = Deserializer::from_str(text).into_iter();
    while let Some(value) = values.next() {
        match value {
            Ok(value) => rows.add(value)?,
            // The parser notices a line that was cut short only on the next one.
            Err(error) => return Err(bad_json(rows.line_at(values.byte_offset()), &error)),
        }
    }
    Ok(Found { columns: rows.columns, ..Found::default() })
}

fn bad_json(line: usize, error: &serde_json::Error) -> Fault {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    Fault::BadJson { line, cause: cause.into() }
}

/// Gathers rows in the order of the text, and their columns as each is first spelled.
struct Rows<'a> {
    text: &'a str,
    spool: &'a mut Spool,
    /// How far line breaks have been counted, and how many there were.
    counted: usize,
    breaks: usize,
    /// By their snake case. There are several where one row spells a name in several ways.
    positions: HashMap<String, Vec<usize>>,
    columns: Vec<String>,
}

impl<'a> Rows<'a> {
    fn new(text: &'a str, spool: &'a mut Spool) -> Self {
        let (positions, columns) = Default::default();
        Self { text, spool, counted: 0, breaks: 0, positions, columns }
    }

    /// `raw` is borrowed from the text, so its address gives its place.
    fn add(&mut self, raw: &'a RawValue) -> Result<(), Fault> {
        let raw = raw.get();
        let line = self.line_at(raw.as_ptr().addr() - self.text.as_ptr().addr());
        let object = match serde_json::from_str(raw).map_err(|error| bad_json(line, &error))? {
            Value::Object(object) => object,
            Value::Null => Map::new(),
            prompt @ Value::String(_) => Map::from_iter([(PROMPT.into(), prompt)]),
            _ => return Err(Fault::NotARow { line, found: excerpt(raw, 40).into() }),
        };
        let (mut cells, weight) = (Vec::new(), Spool::weight(object.keys().map(String::as_str)));
        for (key, value) in object {
            let position = self.free_position(&key, &cells);
            cells.resize(cells.len().max(position + 1), Cell::Absent);
            cells[position] = value.into();
        }
        self.spool.push(&Row { line, cells }, weight)
    }

    /// The column of this `key` that a row's `cells` have not filled yet.
    fn free_position(&mut self, key: &str, cells: &[Cell]) -> usize {
        let known = self.positions.entry(snake_case(key)).or_default();
        let filled =
            known.partition_point(|at| cells.get(*at).is_some_and(|it| *it != Cell::Absent));
        if filled == known.len() {
            known.push(self.columns.len());
            self.columns.push(key.trim().into());
        }
        known[filled]
    }

    fn line_at(&mut self, offset: usize) -> usize {
        self.breaks += self.text[self.counted..offset].matches('\n').count();
        self.counted = offset;
        self.breaks + 1
    }
}
