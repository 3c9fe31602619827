//! Rows as JSON objects or bare strings, in an array or one after another.

use std::collections::{BTreeMap, HashMap};

use llm_batcher_base::text::excerpt;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use super::lenient::mend;
use super::{Cell, Fault, Found, PROMPT, Reading, Row, Spool, snake_case};

/// A file with more broken rows than this is something else.
const MOST_BROKEN: usize = 100;
/// How far down in objects a list is looked for.
const DEEPEST_LIST: usize = 3;

/// The rows of a list, which may be wrapped in an object, as an API returns it.
pub(super) fn parse_document(
    text: &str,
    reading: &Reading,
    spool: &mut Spool,
) -> Result<Found, Fault> {
    let text = mend(text);
    let mut rows = Rows::new(&text, spool);
    let (top, mut lists) = (fields_of(&text), lists_in(&text, DEEPEST_LIST));
    let is_wanted =
        |key: &String| reading.wanted.iter().any(|it| snake_case(it) == snake_case(key));
    let has_objects = |list: &str| list[1..].trim_start().starts_with('{');
    if lists.iter().any(|(_, list)| has_objects(list)) {
        lists.retain(|(_, list)| has_objects(list));
    } else if !top.is_empty()
        && top.values().all(|value| value.get().starts_with(['{', '[']))
        && top.keys().any(is_wanted)
        && (top.len() > 1 || lists.is_empty())
    {
        return Err(Fault::ByColumn);
    } else if top.iter().any(|(key, value)| is_wanted(key) && !value.get().starts_with('[')) {
        // The object is a single row.
        lists.clear();
    }
    match lists.as_slice() {
        [] => rows.add_all()?,
        [(_, list)] => rows.add_list(list)?,
        _ => {
            let names: Vec<String> = lists.into_iter().map(|(name, _)| name).collect();
            return Err(Fault::SeveralLists { lists: Fault::list(&names) });
        }
    }
    rows.finish()
}

pub(super) fn parse_lines(text: &str, _: &Reading, spool: &mut Spool) -> Result<Found, Fault> {
    let text = mend(text);
    let mut rows = Rows::new(&text, spool);
    rows.add_all()?;
    rows.finish()
}

/// None, unless `json` is one object.
fn fields_of(json: &str) -> BTreeMap<String, &RawValue> {
    serde_json::from_str(json).unwrap_or_default()
}

/// The lists that are not empty, each with its key, if `json` is one object.
fn lists_in(json: &str, depth: usize) -> Vec<(String, &str)> {
    let lists =
        fields_of(json).into_iter().map(|(key, value)| match value.get().strip_prefix('[') {
            Some(items) if items.trim_start() != "]" => vec![(key, value.get())],
            _ if depth > 1 => lists_in(value.get(), depth - 1),
            _ => Vec::new(),
        });
    lists.flatten().collect()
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
    /// The place of each row that is left blank, and why it could not be read.
    broken: Vec<(usize, Fault)>,
}

impl<'a> Rows<'a> {
    fn new(text: &'a str, spool: &'a mut Spool) -> Self {
        let (positions, columns, broken) = Default::default();
        Self { text, spool, counted: 0, breaks: 0, positions, columns, broken }
    }

    /// Reads the text as a list, or as one value after another. A value may run over several lines,
    /// as `jq` prints it.
    fn add_all(&mut self) -> Result<(), Fault> {
        let mut rest = self.text.trim_start();
        if rest.starts_with('[') {
            return self.add_list(self.text);
        }
        while !rest.is_empty() {
            let mut values = Deserializer::from_str(rest).into_iter();
            rest = match values.next() {
                Some(Ok(value)) => self.add(value).map(|()| &rest[values.byte_offset()..])?,
                Some(Err(error)) => {
                    let line = self.line_of(rest);
                    self.leave_blank(line, bad_json(line, &error))?;
                    next_row(rest)
                }
                None => "",
            }
            .trim_start();
        }
        Ok(())
    }

    fn add_list(&mut self, list: &'a str) -> Result<(), Fault> {
        let bad = |error: serde_json::Error| bad_json(error.line(), &error);
        // Counting takes no memory.
        if serde_json::from_str::<Vec<IgnoredAny>>(list).map_err(bad)?.len() > self.spool.most_rows
        {
            return Err(Fault::TooManyRows { most: self.spool.most_rows });
        }
        let values: Vec<&RawValue> = serde_json::from_str(list).map_err(bad)?;
        values.into_iter().try_for_each(|value| self.add(value))
    }

    fn add(&mut self, raw: &'a RawValue) -> Result<(), Fault> {
        let (raw, line) = (raw.get(), self.line_of(raw.get()));
        let object = match serde_json::from_str(raw) {
            Ok(Value::Object(object)) => object,
            Ok(Value::Null) => Map::new(),
            Ok(prompt @ Value::String(_)) => Map::from_iter([(PROMPT.into(), prompt)]),
            Ok(_) => {
                return self
                    .leave_blank(line, Fault::NotARow { line, found: excerpt(raw, 40).into() });
            }
            Err(error) => return self.leave_blank(line, bad_json(line, &error)),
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

    /// Keeps the place of a row that cannot be read.
    fn leave_blank(&mut self, line: usize, fault: Fault) -> Result<(), Fault> {
        self.broken.push((self.spool.rows, fault));
        if self.broken.len() > MOST_BROKEN {
            return Err(self.broken.swap_remove(0).1);
        }
        self.spool.push(&Row { line, cells: Vec::new() }, 0)
    }

    fn finish(mut self) -> Result<Found, Fault> {
        if self.columns.is_empty() && !self.broken.is_empty() {
            return Err(self.broken.swap_remove(0).1);
        }
        let broken = self.broken.iter().map(|(at, fault)| (*at, fault.to_string())).collect();
        Ok(Found { columns: self.columns, broken, ..Found::default() })
    }

    /// `part` is borrowed from the text, so its address gives its place.
    fn line_of(&mut self, part: &str) -> usize {
        let offset = part.as_ptr().addr() - self.text.as_ptr().addr();
        self.breaks += self.text[self.counted..offset].matches('\n').count();
        self.counted = offset;
        self.breaks + 1
    }
}

/// What follows the broken row that starts `text`, from the next line that opens one.
fn next_row(text: &str) -> &str {
    let opens_row = |rest: &&str| {
        let line = rest.lines().next().unwrap_or_default();
        line.starts_with('{')
            || serde_json::from_str::<IgnoredAny>(line).is_ok()
                && (line.starts_with('"') || line.trim_start().starts_with('{'))
    };
    text.match_indices('\n').map(|(at, _)| &text[at + 1..]).find(opens_row).unwrap_or_default()
}
