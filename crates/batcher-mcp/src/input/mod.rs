//! Turns the sources that people have, such as rows and files, into a job's entries.

mod fields;
pub mod folder;
pub mod glob;
pub mod misspelling;
pub mod options;
pub mod recipe;
pub mod selection;
pub mod sheet;
mod walk;

use std::collections::HashSet;
use std::sync::Arc;

use llm_batcher_base::config::JobSettings;
use llm_batcher_core::internal::{DEFAULT_COMPANY, Engine, Entry, PromptSource, Template};
use serde_json::{Value, json};

use crate::failure::Failure;

/// The template of a document that has none. Without its path, a file that is moved or renamed keeps its answer.
pub const TEXT_ALONE: &str = "{{ item.text }}";

pub fn company(given: Option<&str>) -> String {
    given.unwrap_or(DEFAULT_COMPANY).into()
}

pub fn vars(given: Option<Value>) -> Value {
    given.unwrap_or_else(|| json!({}))
}

/// Entries labelled with their numbers, from 1.
pub fn numbered(inputs: impl IntoIterator<Item = String>) -> Vec<Entry> {
    inputs.into_iter().enumerate().map(|(index, input)| entry(index, Some(input))).collect()
}

/// The entry of the row at `index`. Without an `input`, it is skipped.
pub fn entry(index: usize, input: Option<String>) -> Entry {
    let label = Some((index + 1).to_string());
    // A copy has no spare capacity, which would double the memory of a large job.
    Entry {
        is_skipped: input.is_none(),
        label,
        ..Entry::new(input.as_deref().unwrap_or_default().into())
    }
}

/// Whether each of `entries` has the same prompt as an earlier one.
pub fn repeats(entries: &[Entry]) -> Vec<bool> {
    let mut seen = HashSet::new();
    entries
        .iter()
        .map(|entry| !entry.is_skipped && !seen.insert((&entry.input, &entry.attachments)))
        .collect()
}

/// Whether a job says what is wanted without a template.
pub fn has_question(engine: &Engine, settings: &JobSettings) -> bool {
    let JobSettings { system, choices, schema, group, .. } = settings;
    let usual_system = engine.setup.config.batching_for(group.as_deref()).system;
    choices.is_some()
        || schema.is_some()
        || system.iter().chain(&usual_system).any(|it| !it.trim().is_empty())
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
