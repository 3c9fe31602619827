//! Turns the sources that people have, such as rows and files, into a job's entries.

use std::path::PathBuf;
use std::sync::Arc;

use llm_batcher_core::internal::{DEFAULT_COMPANY, Engine, Entry, Flaw, PromptSource, Template};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::rows::{self, Row, Table};

pub fn company(given: Option<&str>) -> String {
    given.unwrap_or(DEFAULT_COMPANY).into()
}

pub fn vars(given: Option<Value>) -> Value {
    given.unwrap_or_else(|| json!({}))
}

/// Entries labelled with their numbers, from 1.
pub fn numbered(inputs: impl IntoIterator<Item = String>) -> Vec<Entry> {
    inputs
        .into_iter()
        .zip(1u64..)
        .map(|(input, number)| Entry { input, label: Some(number.to_string()) })
        .collect()
}

/// Runs `work`, which reads files, where it holds up no other call.
pub async fn blocking<T: Send + 'static>(
    engine: &Arc<Engine>,
    work: impl FnOnce(&Engine) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let engine = Arc::clone(engine);
    tokio::task::spawn_blocking(move || work(&engine)).await?
}

/// The template of `form`, if it has one.
pub async fn compile(
    engine: &Arc<Engine>,
    company: Option<&str>,
    form: &PromptSource,
) -> Result<Option<Template>, Failure> {
    if *form == PromptSource::Prompts {
        return Ok(None);
    }
    let company = engine.company(company.map(String::from))?;
    let template = engine.template(&company, form.clone()).await;
    Ok(Some(template.map_err(|problem| format!("`template` is broken: {problem}"))?))
}

/// A file of rows, and the columns that are wanted of it.
pub struct Sheet {
    pub table: Table,
    name: String,
    wanted: Vec<String>,
}

impl Sheet {
    /// The sheet, and an entry for each row: the `item` for `template`, or else its `prompt` column.
    pub async fn read(
        engine: &Arc<Engine>,
        file: PathBuf,
        template: Option<&Template>,
    ) -> Result<(Self, Vec<Entry>), Failure> {
        let fields = template.map(|template| template.item_fields.clone());
        blocking(engine, move |engine| {
            let has_template = fields.is_some();
            let wanted = fields.unwrap_or_else(|| vec!["prompt".into()]);
            let table = rows::read(&file, &wanted, &engine.setup.config.limits)?;
            let sheet = Self { table, name: file.display().to_string(), wanted };
            let input = |row| if has_template { Ok(sheet.item(row)) } else { sheet.prompt(row) };
            let inputs: Result<Vec<_>, _> = sheet.table.rows.iter().map(input).collect();
            Ok((sheet, numbered(inputs?)))
        })
        .await
    }

    /// Names the row that a template has failed on.
    pub fn locate(&self, flaw: Flaw) -> Failure {
        self.failure(&self.table.rows[flaw.index], &flaw.problem)
    }

    /// Says so if some rows have nothing in any column that the template names. They may be meant,
    /// or be a line of totals.
    pub fn blank_rows_warning(&self) -> Option<String> {
        let columns: Vec<&str> =
            self.wanted.iter().flat_map(|name| self.table.column(name)).collect();
        let is_blank = |cell: &Value| cell.as_str().is_some_and(|text| text.trim().is_empty());
        let mut blank = self.table.rows.iter().filter(|row| {
            !columns.is_empty()
                && columns.iter().all(|column| row.cells.get(*column).is_none_or(is_blank))
        });
        let first = blank.next()?.line;
        Some(format!(
            "{} of the rows, first at line {first}, have nothing in the columns that the template \
             names. They are sent all the same; remove them if that is not meant",
            1 + blank.count()
        ))
    }

    fn item(&self, row: &Row) -> String {
        Value::from(self.table.item(row, &self.wanted)).to_string()
    }

    fn prompt(&self, row: &Row) -> Result<String, Failure> {
        match row.cells.get(self.table.column("prompt")?) {
            Some(Value::String(text)) if !text.trim().is_empty() => Ok(text.clone()),
            Some(Value::Number(number)) => Ok(number.to_string()),
            _ => Err(self
                .failure(row, "its `prompt` is blank or not text; fill it in, or remove the row")),
        }
    }

    fn failure(&self, row: &Row, problem: &str) -> Failure {
        match self.wanted.iter().find_map(|name| self.table.column(name).err()) {
            Some(missing) => format!("the template fails at line {} of {missing}", row.line).into(),
            None => format!("{}, line {}: {problem}", self.name, row.line).into(),
        }
    }
}
