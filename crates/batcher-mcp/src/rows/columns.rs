//! The names of a table's columns, and the spellings that find them.

use std::collections::{HashMap, HashSet};

use llm_batcher_base::text::excerpt;
use serde_json::{Map, Value};

use super::{Fault, Row};

#[derive(Debug, Clone, Default)]
pub struct Columns {
    /// As written, without padding. Some may be the same.
    pub names: Vec<String>,
    /// The same, where a repeated one is numbered, as in `Labels_2`.
    keys: Vec<String>,
    /// By the snake case of their keys.
    positions: HashMap<String, usize>,
    repeated: HashSet<String>,
    /// The last number given to each repeated name.
    numbers: HashMap<String, usize>,
}

/// The form in which two spellings of one column's name are equal.
pub fn snake_case(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join("_").replace('-', "_").to_lowercase()
}

impl Columns {
    pub fn new(names: Vec<String>) -> Self {
        let mut columns = Self::default();
        // First, so that a column which is really called `a_2` keeps that name.
        for (position, name) in names.iter().enumerate() {
            if *columns.positions.entry(snake_case(name)).or_insert(position) != position {
                columns.repeated.insert(snake_case(name));
            }
        }
        for (position, name) in names.iter().enumerate() {
            let is_first = columns.positions[&snake_case(name)] == position;
            let key = if is_first { name.clone() } else { columns.claim(name, position) };
            columns.keys.push(key);
        }
        Self { names, ..columns }
    }

    /// Adds a column at the end. If its name is taken, it is numbered.
    pub fn push(&mut self, name: &str) {
        let key = self.claim(name, self.names.len());
        self.names.push(key.clone());
        self.keys.push(key);
    }

    fn claim(&mut self, name: &str, position: usize) -> String {
        let (mut key, number) =
            (name.to_owned(), self.numbers.entry(snake_case(name)).or_insert(1));
        while self.positions.contains_key(&snake_case(&key)) {
            *number += 1;
            key = format!("{name}_{number}");
        }
        self.positions.insert(snake_case(&key), position);
        key
    }

    pub fn has(&self, name: &str) -> bool {
        self.positions.contains_key(&snake_case(name))
    }

    pub(super) fn find(&self, name: &str) -> Result<usize, Fault> {
        match self.positions.get(&snake_case(name)) {
            _ if self.repeated.contains(&snake_case(name)) => {
                Err(Fault::RepeatedColumn { name: excerpt(name, 40).into() })
            }
            Some(position) => Ok(*position),
            None => Err(Fault::no_column(name, &self.names)),
        }
    }

    /// The cells of `row`, each under its column's name.
    pub fn fields(&self, row: &Row) -> Map<String, Value> {
        let field = |(at, key): (usize, &String)| Some((key.clone(), row.cell(at).value()?));
        self.keys.iter().enumerate().filter_map(field).collect()
    }
}
