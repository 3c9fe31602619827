//! Where the tasks of `submit_prompts` come from: a list, items, a file of rows, or a glob.

use std::sync::Arc;

use llm_batcher_base::config::JobSettings;
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Entry, ItemUse, PromptSource, Submission};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::origin::{Origin, digest_of};
use super::report::{self, Wishes};

use crate::documents;
use crate::failure::Failure;
use crate::input::options::{RowOptions, tidied};
use crate::input::recipe::Recipe;
use crate::input::selection::taken;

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
    /// A glob under the roots, such as src/**/*.rs, of text, PDF, Word or pictures; gives item.path and item.text, or without a template both
    files: Option<String>,
    vars: Option<Value>,
    /// A .toml file under the roots, of these arguments
    recipe: Option<String>,
}

/// Finds the entries of one call.
struct Gathering<'a> {
    engine: &'a Arc<Engine>,
    settings: &'a JobSettings,
    rows: &'a RowOptions,
    warnings: Vec<String>,
    origin: Option<Origin>,
}

impl Sources {
    /// What is asked: by it, by `settings`, and for the rest by any recipe.
    pub fn follow_recipe(
        &mut self,
        engine: &Engine,
        settings: JobSettings,
    ) -> Result<Recipe, Error> {
        let given = Recipe {
            template: self.template.take(),
            vars: self.vars.take(),
            model: None,
            settings,
        };
        let Some(path) = &self.recipe else { return Ok(given) };
        let file =
            engine.setup.roots.file(path).map_err(|problem| {
                Error::argument("recipe", format!("cannot be used: {problem}"))
            })?;
        let has_template = given.template.is_some();
        let mut recipe = given.or_file(&file)?.on_configured_model(&engine.setup)?;
        // Whole prompts need none.
        recipe.template.take_if(|_| !has_template && self.prompts.is_some());
        Ok(recipe)
    }

    /// The job, and what its caller should know of how it was read. This may read files.
    pub async fn submission(
        self,
        engine: &Arc<Engine>,
        asked: &Recipe,
        rows: &RowOptions,
        wishes: &Wishes,
    ) -> Result<(Submission, Vec<String>), Failure> {
        if wishes.expect.is_some() && self.items_file.is_none() {
            return Err(report::needs_rows().into());
        }
        let (template, vars, settings) = (
            asked.template.clone(),
            input::vars(asked.vars.clone()),
            tidied(asked.settings.clone())?,
        );
        let mut gathering =
            Gathering { engine, settings: &settings, rows, warnings: Vec::new(), origin: None };
        let (argument, form, entries) = match (
            template,
            self.prompts,
            self.items,
            self.items_file,
            self.files,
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
                ("items_file", form.clone(), gathering.rows(&form, path, asked, wishes).await?)
            }
            (template, None, None, None, Some(glob)) => {
                let source = template.map_or_else(|| gathering.path_and_text(), Ok)?;
                let form = gathering.rows.sheet.files(source, vars)?;
                ("files", form.clone(), gathering.files(&form, glob).await?)
            }
            _ => {
                let advice = "must be given by itself; or else give `template` with exactly one of `items`, `items_file` and `files`";
                return Err(Error::argument("prompts", advice).into());
            }
        };
        let (warnings, origin) = (gathering.warnings, gathering.origin.map(|origin| json!(origin)));
        Ok((Submission { origin, ..Submission::new(settings, form, argument, entries) }, warnings))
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
    async fn rows(
        &mut self,
        form: &PromptSource,
        file: String,
        asked: &Recipe,
        wishes: &Wishes,
    ) -> Result<Vec<Entry>, Failure> {
        let template = input::compile(self.engine, self.settings.company.as_deref(), form).await?;
        let origin = Origin {
            file,
            options: self.rows.clone(),
            uses: template.as_ref().map(|template| template.uses.clone()),
            asked: Recipe { settings: self.settings.clone(), ..asked.clone() },
            wishes: Wishes { output_file: None, ..wishes.clone() },
            digest: String::new(),
        };
        let read = move |engine: &Engine| {
            let (sheet, entries) = origin.read(engine)?;
            Ok((Origin { digest: digest_of(&entries), ..origin }, entries, sheet))
        };
        let unusable =
            |problem| Error::argument("items_file", format!("cannot be used: {problem}"));
        let (origin, entries, mut sheet) =
            input::blocking(self.engine, read).await.map_err(unusable)?;
        self.origin = Some(origin);
        if let Some(template) = template {
            template.check(&entries).await.map_err(|flaw| unusable(sheet.locate(flaw)))?;
            self.warn_of_spelling(form, &template.uses, &sheet.table.columns.names);
        }
        self.warnings.append(&mut sheet.table.warnings);
        Ok(entries)
    }

    fn path_and_text(&self) -> Result<String, Error> {
        match input::has_question(self.engine, self.settings) {
            true => Ok(PATH_AND_TEXT.into()),
            false => Err(Error::argument(
                "files",
                "needs a question; give it as `system`, or in a `template`",
            )),
        }
    }

    async fn files(&mut self, form: &PromptSource, glob: String) -> Result<Vec<Entry>, Failure> {
        let most = self.engine.setup.config.limits.max_job_tasks.get().saturating_add(1);
        let guesses = form.encoding().is_none();
        let search = move |engine: &Engine| {
            let roots = &engine.setup.roots;
            let mut found = glob::matching(roots, &glob, most)
                .map_err(|problem| Error::argument("files", problem))?;
            let files: Vec<_> =
                found.paths.iter().filter(|_| guesses).flat_map(|it| roots.file(it)).collect();
            found
                .warnings
                .extend(documents::guessed_encodings(files.iter().map(|it| it.as_path())));
            Ok(found)
        };
        let found = input::blocking(self.engine, search).await?;
        self.uses(form, &["text".into(), "path".into()]).await;
        self.warnings.extend(found.warnings);
        let entry = |path: String| Entry { label: Some(path.clone()), ..Entry::new(path) };
        self.select(found.paths.into_iter().map(entry).collect())
    }
}
