//! Turns the sources that people have, such as rows and files, into a job's entries.

use std::path::Path;
use std::sync::Arc;

use llm_batcher_core::internal::{DEFAULT_COMPANY, Engine, Entry, PromptSource, Template};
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

/// Runs `work`, which reads files or renders templates, where it holds up no other call.
pub async fn blocking<T: Send + 'static>(
    engine: &Arc<Engine>,
    work: impl FnOnce(&Engine) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let engine = Arc::clone(engine);
    tokio::task::spawn_blocking(move || work(&engine)).await?
}

/// The template of `form`, if it has one.
pub fn compile(
    engine: &Engine,
    company: Option<&str>,
    form: &PromptSource,
) -> Result<Option<Template>, Failure> {
    let (PromptSource::Template { source, vars } | PromptSource::Files { source, vars }) = form
    else {
        return Ok(None);
    };
    let template = engine.template(&engine.company(company.map(String::from))?, source, vars);
    Ok(Some(template.map_err(|problem| format!("`template` is broken: {problem}"))?))
}

/// A file of rows, and the columns that are wanted of it.
pub struct Sheet {
    pub table: Table,
    name: String,
    wanted: Vec<String>,
}

impl Sheet {
    pub fn read(
        engine: &Engine,
        file: &Path,
        template: Option<&Template>,
    ) -> Result<Self, Failure> {
        let wanted = template.map_or_else(|| vec!["prompt".into()], Template::item_fields);
        let table = rows::read(file, &wanted, &engine.setup.config.limits)?;
        Ok(Self { table, name: file.display().to_string(), wanted })
    }

    /// Each row as the `item` of a template.
    pub fn items(&self) -> Vec<Entry> {
        numbered(self.table.rows.iter().map(|row| self.item(row).to_string()))
    }

    /// Each row's prompt: what `template` makes of it, or else its `prompt` column.
    pub fn prompts(&self, template: Option<&Template>) -> Result<Vec<Entry>, Failure> {
        let prompts: Result<Vec<String>, Failure> =
            self.table.rows.iter().map(|row| self.prompt(row, template)).collect();
        Ok(numbered(prompts?))
    }

    /// Refuses a sheet with a row that `template` cannot render.
    pub fn check(&self, template: &Template) -> Result<(), Failure> {
        self.table.rows.iter().try_for_each(|row| self.prompt(row, Some(template)).map(drop))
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

    fn item(&self, row: &Row) -> Value {
        self.table.item(row, &self.wanted).into()
    }

    fn prompt(&self, row: &Row, template: Option<&Template>) -> Result<String, Failure> {
        let prompt = match template {
            Some(template) => template.render(Some(&self.item(row))),
            None => match row.cells.get(self.table.column("prompt")?) {
                Some(Value::String(text)) if !text.trim().is_empty() => Ok(text.clone()),
                Some(Value::Number(number)) => Ok(number.to_string()),
                _ => Err("its `prompt` is blank or not text; fill it in, or remove the row".into()),
            },
        };
        prompt.map_err(|problem| {
            match self.wanted.iter().find_map(|name| self.table.column(name).err()) {
                Some(missing) => {
                    format!("the template fails at line {} of {missing}", row.line).into()
                }
                None => format!("{}, line {}: {problem}", self.name, row.line).into(),
            }
        })
    }
}
