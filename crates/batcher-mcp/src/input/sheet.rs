//! A file of rows as the source of a job: which rows are asked, and what each gives the template.

use std::path::Path;

use llm_batcher_base::text::Encoding;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Code, Engine, Entry, Flaw, ItemUse, PromptSource};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::options::non_empty;
use super::selection::{Selection, taken};
use crate::failure::Failure;
use crate::input;
use crate::rows::{self, Cell, Columns, PROMPT, Reading, Row, RowsError, Table, snake_case};

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema, clap::Args)]
pub struct SheetOptions {
    /// A workbook's sheet, by name or number
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// How many rows the header has, as in a survey's export
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=20))]
    #[schemars(range(min = 1, max = 20))]
    header_rows: Option<u8>,
    /// A text's encoding, such as windows-1251
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
}

impl SheetOptions {
    /// How a template reads documents, whose texts may have the `encoding` too.
    pub fn files(&self, source: String, vars: Value) -> Result<PromptSource, Error> {
        Ok(PromptSource::Files {
            source,
            vars,
            encoding: self.encoding()?.map(|it| it.name().into()),
        })
    }

    fn encoding(&self) -> Result<Option<&'static Encoding>, Error> {
        let problem =
            "is not known; give a name such as utf-8, utf-16le, windows-1251 or shift_jis";
        let find = |name: String| Encoding::for_label_no_replacement(name.as_bytes());
        let found = non_empty(&self.encoding).map(find);
        found.map(|it| it.ok_or_else(|| Error::argument("encoding", problem))).transpose()
    }
}

pub struct Sheet {
    pub table: Table,
    /// `None` without a template.
    uses: Option<ItemUse>,
    /// The columns that the prompts are made of, and the names that they go by there.
    used: Vec<(String, usize)>,
    /// For each row, whether the job has it.
    taken: Vec<bool>,
    /// For each row of the job, where it starts.
    lines: Vec<usize>,
    /// Each row is the path of a file.
    is_folder: bool,
}

impl Sheet {
    /// Reads `file` for a template that `uses` its rows so, or else for its `prompt` column.
    pub fn read(
        engine: &Engine,
        file: &Path,
        uses: Option<ItemUse>,
        options: &SheetOptions,
    ) -> Result<Self, Failure> {
        let reading = Reading {
            wanted: uses.as_ref().map_or_else(|| vec![PROMPT.into()], |uses| uses.fields.clone()),
            sheet: non_empty(&options.sheet),
            header_rows: options.header_rows.map(usize::from),
            encoding: options.encoding()?,
            is_foreign: engine.tenant().is_some(),
        };
        let table = rows::read(file, &reading, &engine.setup.config.limits)?;
        let mut used = Vec::new();
        for name in reading.wanted {
            let column = if name == "text" && is_texts(&table.columns) { PROMPT } else { &name };
            // A template may have a default for one that is missing.
            if uses.is_none() || table.columns.has(column) {
                let position = table.column(column)?;
                used.push((name, position));
            }
        }
        Ok(Self { table, uses, used, taken: Vec::new(), lines: Vec::new(), is_folder: false })
    }

    /// `table` has a path in each row.
    pub fn of_files(table: Table) -> Self {
        let used = vec![(table.columns.names[0].clone(), 0)];
        Self { table, uses: None, used, taken: Vec::new(), lines: Vec::new(), is_folder: true }
    }

    /// An entry for each row that `selection` takes. A sample is of rows that are not blank, and that
    /// have something in one of the `required` columns, if there are any.
    pub fn entries(
        &mut self,
        selection: Selection,
        required: &[usize],
    ) -> Result<Vec<Entry>, Failure> {
        let columns = self.table.columns.clone();
        let maker = InputMaker { columns: &columns, uses: self.uses.as_ref(), used: &self.used };
        let has_required =
            |row: &Row| required.is_empty() || required.iter().any(|at| !row.cell(*at).is_blank());
        let eligible = match selection.is_sample() {
            true => self
                .table
                .rows()
                .map(|row| row.map(|it| has_required(&it) && !maker.is_blank(&as_seen(it))))
                .collect::<Result<_, _>>()?,
            false => vec![true; self.table.row_count()],
        };
        self.taken = selection.of(&eligible)?;
        let (name, mut entries) = (self.table.path.display().to_string(), Vec::new());
        let sent: Vec<usize> = (0..columns.names.len()).filter(|at| self.may_send(*at)).collect();
        let broken = std::mem::take(&mut self.table.broken);
        let unreadable =
            |why: &String| Code::RenderFailed.because("its row cannot be read").quote(why);
        let is_damaged = self.table.is_damaged;
        let (mut with_errors, mut with_gaps) = (Vec::new(), Vec::new());
        for (index, row) in taken(self.table.rows().enumerate(), &self.taken) {
            let row = row?;
            with_errors
                .extend(sent.iter().filter(|at| row.cell(**at).is_error()).map(|_| row.line));
            let row = as_seen(row);
            with_gaps.extend(maker.gaps(&row).filter(|_| !maker.is_blank(&row)).map(|_| row.line));
            let input = maker
                .input(&row)
                .map_err(|problem| format!("{name}, line {}: {problem}", row.line))?;
            entries.push(match input {
                Some(path) if self.is_folder => {
                    Entry { label: Some(path.clone()), ..Entry::new(path) }
                }
                Some(text) if is_damaged && text.contains(char::REPLACEMENT_CHARACTER) => {
                    let why = format!(
                        "line {} has bytes that are no text in the file's encoding",
                        row.line
                    );
                    Entry { fault: Some(unreadable(&why)), ..input::entry(index, None) }
                }
                input => Entry {
                    fault: broken.get(&index).map(unreadable),
                    ..input::entry(index, input)
                },
            });
            self.lines.push(row.line);
        }
        for (lines, what) in [(with_errors, "an error such as #N/A"), (with_gaps, "a missing key")]
        {
            self.table.warnings.extend(lines.first().map(|first| {
                let cells = if lines.len() == 1 { "cell" } else { "cells" };
                format!("{what} reads as empty, in {} {cells} from row {first} on", lines.len())
            }));
        }
        Ok(entries)
    }

    /// Whether the prompts may hold the column at this `position`.
    pub fn may_send(&self, position: usize) -> bool {
        self.uses.as_ref().is_some_and(|uses| uses.is_whole)
            || self.used.iter().any(|(_, at)| *at == position)
    }

    /// The rows that [`Self::entries`] has taken.
    pub fn rows(&mut self) -> impl Iterator<Item = Result<Row, RowsError>> {
        taken(self.table.rows(), &self.taken)
    }

    /// Names the row that a template has failed on.
    pub fn locate(&self, Flaw { index, problem }: Flaw) -> Failure {
        let line = self.lines[index];
        let fields = self.uses.iter().flat_map(|uses| &uses.fields);
        let mut unfound = fields.filter(|name| self.used.iter().all(|(used, _)| used != *name));
        match unfound.find_map(|name| self.table.column(name).err()) {
            _ if self.is_folder => {
                format!("with file number {line}, whose `item` has `path` and `text`: {problem}")
                    .into()
            }
            Some(missing) => format!("the template fails at line {line} of {missing}").into(),
            None => format!("{}, line {line}: {problem}", self.table.path.display()).into(),
        }
    }
}

/// Whether the rows are bare texts. A template reads one as `item`, or like a document as `item.text`.
fn is_texts(columns: &Columns) -> bool {
    columns.names == [PROMPT]
}

fn as_seen(row: Row) -> Row {
    Row { cells: row.cells.into_iter().map(Cell::into_seen).collect(), ..row }
}

/// Turns rows into inputs.
struct InputMaker<'a> {
    columns: &'a Columns,
    uses: Option<&'a ItemUse>,
    used: &'a [(String, usize)],
}

impl InputMaker<'_> {
    /// `None` if the row has nothing to ask about.
    fn input(&self, row: &Row) -> Result<Option<String>, &'static str> {
        match self.uses {
            _ if self.is_blank(row) => Ok(None),
            Some(uses) if is_texts(self.columns) && uses.shows_only_the_whole() => {
                Ok(row.cell(0).value().map(|text| text.to_string()))
            }
            Some(uses) => Ok(Some(Value::from(self.item(row, uses)).to_string())),
            None => match row.cell(self.used[0].1) {
                Cell::Json(value) if !value.is_number() => Err(
                    "its `prompt` is not text; make it a string, or build the prompt with a template",
                ),
                cell => Ok(Some(cell.text().into())),
            },
        }
    }

    fn is_blank(&self, row: &Row) -> bool {
        match self.uses {
            Some(uses) if uses.is_whole || self.used.is_empty() => {
                row.cells.iter().all(Cell::is_blank)
            }
            _ => self.used.iter().all(|(_, at)| row.cell(*at).is_blank()),
        }
    }

    /// The keys that the template needs, and that other rows have but this one lacks.
    fn gaps(&self, row: &Row) -> impl Iterator<Item = &String> {
        let is_needed = |name| self.uses.is_some_and(|uses| !uses.optional.contains(name));
        let absent = self.used.iter().filter(|(_, at)| *row.cell(*at) == Cell::Absent);
        absent.map(|(name, _)| name).filter(move |name| is_needed(name))
    }

    /// What the template sees: the cells that it names, as it spells them. If it may read any, it sees
    /// each under its column's name as written; and if it looks them up, in `lower_snake_case` too.
    fn item(&self, row: &Row, uses: &ItemUse) -> Map<String, Value> {
        let sees_all = uses.is_whole || self.used.len() < uses.fields.len();
        let mut item = if sees_all { self.columns.fields(row) } else { Map::new() };
        let aliased = item.iter().filter(|_| !uses.is_only_shown);
        let snake: Vec<_> = aliased.map(|(name, cell)| (snake_case(name), cell.clone())).collect();
        let named =
            self.used.iter().filter_map(|(name, at)| Some((name.clone(), row.cell(*at).value()?)));
        let gaps = self.gaps(row).map(|name| (name.clone(), Value::Null));
        for (name, cell) in snake.into_iter().chain(named).chain(gaps) {
            item.entry(name).or_insert(cell);
        }
        item
    }
}
