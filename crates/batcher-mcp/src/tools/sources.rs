//! Where the tasks of `submit_prompts` come from: a list, items, a file of rows, or a glob.

use std::sync::Arc;

use llm_batcher_base::config::JobSettings;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Entry, ItemUse, PromptSource, Submission};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::failure::Failure;
use crate::input::options::{RowOptions, non_empty};
use crate::input::selection::taken;
use crate::input::sheet::Sheet;
use crate::input::{self, glob, misspelling};
use crate::rows::Cell;

/// For `files` without a template.
const PATH_AND_TEXT: &str = "{{ item.path }}\n\n{{ item.text }}";

#[derive(Deserialize, JsonSchema)]
pub struct Sources {
    prompts: Option<Vec<String>>,
    /// Jinja, rendered for each `item`, such as "Classify: {{ item.text }}"
    template: Option<String>,
    items: Option<Vec<Value>>,
    /// A .csv, .tsv, .xlsx, .jsonl, .json or .txt file under the roots; each row is an `item`
    items_file: Option<String>,
    /// A glob under the roots, such as src/**/*.rs; gives item.path and item.text, or without a template both
    files: Option<String>,
    vars: Option<Value>,
}

/// Finds the entries of one call.
struct Gathering<'a> {
    engine: &'a Arc<Engine>,
    settings: &'a JobSettings,
    rows: &'a RowOptions,
    warnings: Vec<String>,
}

impl Sources {
    /// The job, and what its caller should know of how it was read. This may read files.
    pub async fn submission(
        self,
        engine: &Arc<Engine>,
        settings: JobSettings,
        rows: &RowOptions,
    ) -> Result<(Submission, Vec<String>), Failure> {
        let (template, vars) = (non_empty(&self.template), input::vars(self.vars));
        let mut gathering = Gathering { engine, settings: &settings, rows, warnings: Vec::new() };
        let (argument, form, entries) = match (
            template,
            self.prompts,
            self.items,
            non_empty(&self.items_file),
            non_empty(&self.files),
        ) {
            (None, Some(prompts), None, None, None) => {
                ("prompts", PromptSource::Prompts, gathering.select(input::numbered(prompts))?)
            }
            (Some(source), None, Some(items), None, None) => {
                let form = PromptSource::Template { source, vars };
                ("items", form.clone(), gathering.items(&form, items).await?)
            }
            (template, None, None, Some(path), None) => {
                let form = template.map_or(PromptSource::Prompts, |source| {
                    PromptSource::Template { source, vars }
                });
                ("items_file", form.clone(), gathering.rows(&form, path).await?)
            }
            (template, None, None, None, Some(glob)) => {
                let source = template.map_or_else(|| gathering.path_and_text(), Ok)?;
                let form = PromptSource::Files { source, vars };
                ("files", form.clone(), gathering.files(&form, glob).await?)
            }
            _ => {
                let advice = "must be given by itself; or else give `template` with exactly one of `items`, `items_file` and `files`";
                return Err(Error::argument("prompts", advice).into());
            }
        };
        let warnings = gathering.warnings;
        Ok((Submission::new(settings, form, argument, entries), warnings))
    }
}

impl Gathering<'_> {
    fn select(&self, entries: Vec<Entry>) -> Result<Vec<Entry>, Failure> {
        let eligible: Vec<bool> = entries.iter().map(|entry| !entry.is_skipped).collect();
        Ok(taken(entries, &self.rows.selection.of(&eligible)?).collect())
    }

    /// What the template of `form` reads of its item, with a warning if it was meant to read more of
    /// these `columns`. `None` if it is broken, which its tasks will say.
    async fn uses(&mut self, form: &PromptSource, columns: &[String]) -> Option<ItemUse> {
        let uses =
            input::compile(self.engine, self.settings.company.as_deref(), form).await.ok()??.uses;
        self.warn_of_spelling(form, &uses, columns);
        Some(uses)
    }

    fn warn_of_spelling(&mut self, form: &PromptSource, uses: &ItemUse, columns: &[String]) {
        if let PromptSource::Template { source, .. } | PromptSource::Files { source, .. } = form {
            let unused = misspelling::unused_item(source, uses, columns);
            self.warnings.extend(unused.or_else(|| misspelling::single_braces(source, columns)));
        }
    }

    async fn items(
        &mut self,
        form: &PromptSource,
        items: Vec<Value>,
    ) -> Result<Vec<Entry>, Failure> {
        let columns: Vec<String> = items
            .first()
            .and_then(Value::as_object)
            .iter()
            .flat_map(|it| it.keys().cloned())
            .collect();
        let used = self
            .uses(form, &columns)
            .await
            .filter(|uses| !uses.is_whole)
            .unwrap_or_default()
            .fields;
        let spell = move |_: &Engine| {
            // A field that is missing is a slip, which its task is left to tell.
            let is_empty = |item: &Value, field: &String| {
                item.get(field).is_some_and(|it| Cell::from(it.clone()).is_blank())
            };
            let is_blank =
                |item: &Value| !used.is_empty() && used.iter().all(|field| is_empty(item, field));
            let entry = |(index, item)| {
                input::entry(
                    index,
                    Some(item).filter(|it| !is_blank(it)).map(|it: Value| it.to_string()),
                )
            };
            Ok(items.into_iter().enumerate().map(entry).collect())
        };
        self.select(input::blocking(self.engine, spell).await?)
    }

    /// The file is refused if the template cannot render one of its rows.
    async fn rows(&mut self, form: &PromptSource, path: String) -> Result<Vec<Entry>, Failure> {
        let template = input::compile(self.engine, self.settings.company.as_deref(), form).await?;
        let uses = template.as_ref().map(|template| template.uses.clone());
        let (settings, selection) = (self.rows.sheet.clone(), self.rows.selection);
        let read = move |engine: &Engine| {
            let mut sheet = Sheet::read(engine, &engine.setup.roots.file(&path)?, uses, &settings)?;
            Ok((sheet.entries(selection, &[])?, sheet))
        };
        let unusable =
            |problem| Error::argument("items_file", format!("cannot be used: {problem}"));
        let (entries, mut sheet) = input::blocking(self.engine, read).await.map_err(unusable)?;
        if let Some(template) = template {
            template.check(&entries).await.map_err(|flaw| unusable(sheet.locate(flaw)))?;
            self.warn_of_spelling(form, &template.uses, &sheet.table.columns.names);
        }
        self.warnings.append(&mut sheet.table.warnings);
        Ok(entries)
    }

    fn path_and_text(&self) -> Result<String, Error> {
        let JobSettings { system, choices, schema, group, .. } = self.settings;
        let usual_system = self.engine.setup.config.batching_for(group.as_deref()).system;
        let has_question = system.iter().chain(&usual_system).any(|it| !it.trim().is_empty());
        match has_question || choices.is_some() || schema.is_some() {
            true => Ok(PATH_AND_TEXT.into()),
            false => Err(Error::argument(
                "files",
                "needs a question; give it as `system`, or in a `template`",
            )),
        }
    }

    async fn files(&mut self, form: &PromptSource, glob: String) -> Result<Vec<Entry>, Failure> {
        let most = self.engine.setup.config.limits.max_job_tasks.get().saturating_add(1);
        let search = move |engine: &Engine| {
            let found = glob::matching(&engine.setup.roots, &glob, most);
            Ok(found.map_err(|problem| Error::argument("files", problem))?)
        };
        let found = input::blocking(self.engine, search).await?;
        self.uses(form, &["text".into(), "path".into()]).await;
        self.warnings.extend(found.warning());
        let entry = |path: String| Entry { label: Some(path.clone()), ..Entry::new(path) };
        self.select(found.texts.into_iter().map(entry).collect())
    }
}
