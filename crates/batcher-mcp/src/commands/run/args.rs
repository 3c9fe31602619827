//! The flags of `run`.

use std::path::PathBuf;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::{files, text};
use llm_batcher_core::internal::{PromptSource, Setup, form};
use serde_json::Value;

use crate::failure::Failure;
use crate::input::options::{RowOptions, json_object, non_empty, tidied};
use crate::{input, rows};

#[derive(clap::Args)]
pub struct Args {
    /// A workbook (.xlsx, .xls, .ods), or a .csv, .tsv, .jsonl, .json or .txt file (a prompt a line)
    pub file: PathBuf,
    /// Makes each row's prompt, such as "Classify: {{ item.text }}". Default: the `prompt` column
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
    #[command(flatten)]
    settings: JobSettings,
    #[command(flatten)]
    pub rows: RowOptions,
    /// Asks this model, in place of the provider's own
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Scores the answers against your own labels in this column; for one of several fields, FIELD=COLUMN
    #[arg(long, value_name = "COLUMN")]
    pub expect: Vec<String>,
    /// Writes an .xlsx or .csv of the input's columns and the answers; or JSON lines, to a .jsonl
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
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
    /// `setup`, with the model that was asked for.
    pub fn setup(&self, setup: Setup) -> Setup {
        let Some(model) = non_empty(&self.model) else { return setup };
        let usual = setup.config.batching_for(self.settings.group.as_deref()).provider;
        setup.with_model(non_empty(&self.settings.provider).or(usual).as_deref(), &model)
    }

    pub fn settings(&self) -> Result<JobSettings, Failure> {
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
        Ok(tidied(settings)?)
    }

    pub fn prompt_source(&self) -> Result<PromptSource, Failure> {
        let vars =
            input::vars(self.vars.as_ref().map(|given| json_object("--vars", given)).transpose()?);
        let template = self.template.clone().or(read_text(self.template_file.as_ref())?);
        Ok(template.map_or(PromptSource::Prompts, |source| PromptSource::Template { source, vars }))
    }
}

fn read_text(file: Option<&PathBuf>) -> Result<Option<String>, String> {
    let read = |file: &PathBuf| {
        let unreadable =
            |error: &dyn std::error::Error| format!("cannot read {}: {error}", file.display());
        let bytes = files::read(file).map_err(|error| unreadable(&error))?;
        Ok(text::decode(&bytes)
            .map_err(|error| unreadable(&error))?
            .replace("\r\n", "\n")
            .trim_end()
            .to_owned())
    };
    file.map(read).transpose()
}
