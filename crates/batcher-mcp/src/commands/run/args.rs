//! The flags of `run`.

use std::path::PathBuf;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::{files, text};
use llm_batcher_core::internal::form;
use serde_json::Value;

use crate::commands::tell;
use crate::failure::Failure;
use crate::input::options::{RowOptions, json_object, non_empty};
use crate::input::recipe::Recipe;
use crate::results::output::Destination;
use crate::rows;

#[derive(clap::Args)]
pub struct Args {
    /// A workbook (.xlsx, .xls, .ods), or a .csv, .tsv, .jsonl, .json or .txt file (a prompt a line). Or documents, one
    /// to a row: a folder, a glob, or several files
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Makes each row's prompt, such as "Classify: {{ item.text }}". Default: the `prompt` column, or a document's text
    #[arg(long, allow_hyphen_values = true)]
    template: Option<String>,
    /// Reads the template from a file
    #[arg(long, value_name = "FILE", conflicts_with = "template")]
    template_file: Option<PathBuf>,
    /// A JSON object that the template sees as `vars`
    #[arg(long, value_name = "JSON")]
    vars: Option<String>,
    /// Reads the system text from a file
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    system_file: Option<PathBuf>,
    /// Asks what this file says, unless a flag says otherwise
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// Writes what is asked to a .toml file, for --recipe
    #[arg(long, value_name = "FILE")]
    save_recipe: Option<PathBuf>,
    #[command(flatten)]
    settings: JobSettings,
    #[command(flatten)]
    pub rows: RowOptions,
    /// Asks this model, in place of the provider's own
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// Scores the answers against your own labels in this column; for one of several fields, FIELD=COLUMN
    #[arg(long, value_name = "COLUMN")]
    pub expect: Vec<String>,
    /// Writes an .xlsx or .csv of the input's columns and the answers; or JSON lines, to a .jsonl. May be repeated
    #[arg(long, short, value_name = "FILE")]
    pub output: Vec<PathBuf>,
    /// Marks the N rows that most deserve a person's eye, in a `review` column
    #[arg(long, value_name = "N")]
    pub review: Option<usize>,
    /// Prints the summary as one JSON object. The rows then need --output
    #[arg(long)]
    pub json: bool,
    /// Sends nothing, and prints the requests, tokens and cost to expect
    #[arg(long)]
    pub dry_run: bool,
    /// Asks everything again, even what an earlier run answered
    #[arg(long)]
    pub fresh: bool,
    /// Afterwards asks N batched rows again alone, and shows both answers on stderr
    #[arg(long, value_name = "N", conflicts_with = "max_cost_usd")]
    pub audit: Option<usize>,
}

impl Args {
    /// What is asked, by the flags and by any recipe.
    pub fn recipe(&self) -> Result<Recipe, Failure> {
        let mut settings = self.settings.clone();
        settings.system = settings.system.or(read_text(self.system_file.as_ref())?);
        if let Some(lists) = &self.settings.choices {
            let lists: Result<Vec<_>, _> =
                lists.iter().map(|list| rows::split_list(list)).collect();
            settings.choices =
                Some(lists.map_err(|problem| format!("--choices {problem}"))?.concat());
        }
        if let Some(given) = self.settings.schema.as_ref().and_then(Value::as_str) {
            settings.schema = Some(form::unwrap(&json_object("--schema", given)?)?);
        }
        let given = Recipe {
            template: self.template.clone().or(read_text(self.template_file.as_ref())?),
            vars: self.vars.as_ref().map(|given| json_object("--vars", given)).transpose()?,
            model: non_empty(&self.model),
            settings,
        };
        let Some(file) = &self.recipe else { return Ok(given) };
        let mut recipe = given.or_file(file)?;
        recipe.settings.system = self.settings.system.clone().or(recipe.settings.system);
        if self.audit.is_some() && recipe.settings.max_cost_usd.is_some() {
            return Err(
                "--audit would spend past the recipe's `max_cost_usd`; leave one out".into()
            );
        }
        Ok(recipe)
    }

    pub fn check(&self) -> Result<(), Failure> {
        if self.json && self.output.is_empty() && !self.dry_run {
            return Err(
                "--json takes the place of the rows on stdout; give them a file with --output"
                    .into(),
            );
        }
        let is_toml =
            |file: &&PathBuf| file.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml"));
        if self.save_recipe.iter().any(|file| file.exists() && !is_toml(&file)) {
            return Err(
                "--save-recipe would replace a file that is no recipe; end the name in .toml"
                    .into(),
            );
        }
        Ok(())
    }

    /// Writes `recipe`, if that was asked for.
    pub fn save(&self, recipe: &Recipe) -> Result<(), Failure> {
        let Some(file) = &self.save_recipe else { return Ok(()) };
        let unwritten = |error| {
            format!(
                "cannot write {}: {error}; choose a folder that exists and is writable",
                file.display()
            )
        };
        Ok(recipe.save(file).map_err(unwritten)?)
    }

    /// Opened before any money is spent.
    pub fn destinations(&self) -> Result<Vec<Destination>, Failure> {
        if self.output.is_empty() {
            return Ok(vec![Destination::stdout()]);
        }
        Ok(self
            .output
            .iter()
            .map(|file| Destination::replacing(file, &self.files))
            .collect::<Result<_, _>>()?)
    }
}

fn read_text(file: Option<&PathBuf>) -> Result<Option<String>, String> {
    let read = |file: &PathBuf| {
        let unreadable =
            |error: &dyn std::error::Error| format!("cannot read {}: {error}", file.display());
        let bytes = files::read(file).map_err(|error| unreadable(&error))?;
        let (text, encoding) = text::decode_as(&bytes, None).map_err(|error| unreadable(&error))?;
        if !encoding.name().starts_with("UTF") {
            let (file, name) = (file.display(), encoding.name());
            tell(format_args!(
                "Warning: {file} is read as {name}; if that is wrong, save it as UTF-8"
            ));
        }
        Ok(text.replace("\r\n", "\n").trim_end().to_owned())
    };
    file.map(read).transpose()
}
