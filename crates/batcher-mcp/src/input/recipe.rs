//! What a job asks, whatever its rows: as flags or arguments give it, and as a TOML file keeps it.

use std::io::{Read, Write};
use std::path::Path;

use llm_batcher_base::config::JobSettings;
use llm_batcher_base::{files, text};
use llm_batcher_core::Error;
use llm_batcher_core::internal::{Engine, Setup, form};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use serde_with::skip_serializing_none;

use super::options::non_empty;

/// Each excludes the others.
const FORMS: [&str; 3] = ["choices", "fields", "schema"];
/// These are written as JSON text, since TOML has no null.
const OBJECTS: [&str; 2] = ["schema", "vars"];
const DRAFT: &str = "toml.part";
const MOST_BYTES: u64 = 16 << 20;
const HEADING: &str = "# Ask this of any file with: batcher-mcp run FILE --recipe THIS_FILE\n\n";

#[skip_serializing_none]
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    pub template: Option<String>,
    pub vars: Option<Value>,
    pub model: Option<String>,
    #[serde(flatten)]
    pub settings: JobSettings,
}

impl Recipe {
    /// The same, with what it leaves open taken from the recipe in `file`.
    pub fn or_file(self, file: &Path) -> Result<Self, Error> {
        let refuse = |problem| Error::argument("recipe", format!("{}: {problem}", file.display()));
        let (mut merged, given) = (read(file).map_err(refuse)?, self.entries());
        if FORMS.iter().any(|form| given.contains_key(*form)) {
            merged.retain(|key, _| !FORMS.contains(&key.as_str()));
        }
        // A model belongs to its provider.
        if given.get("provider").is_some_and(|provider| merged.get("provider") != Some(provider)) {
            merged.shift_remove("model");
        }
        merged.extend(given);
        serde_json::from_value(merged.into()).map_err(|error| refuse(error.to_string()))
    }

    /// What it sets, by name. Models fill in optional arguments with empty values, which set nothing.
    pub fn entries(&self) -> Map<String, Value> {
        let Value::Object(mut entries) = json!(self) else { return Map::new() };
        entries.retain(|_, value| ![json!(""), json!([]), json!({})].contains(value));
        entries
    }

    /// For a process that serves others, which cannot give a provider another model: finds one that has it.
    pub fn on_configured_model(mut self, setup: &Setup) -> Result<Self, Error> {
        let Some(model) = self.model.take() else { return Ok(self) };
        let named = self
            .settings
            .provider
            .take()
            .or(setup.config.batching_for(self.settings.group.as_deref()).provider);
        let usual = setup.endpoints.get(named.as_deref()).ok().filter(|it| it.model == model);
        // Text that is meant for one provider goes to no other.
        let other =
            setup.endpoints.usable().find(|it| it.model == model).filter(|_| named.is_none());
        let endpoint = usual.or(other).ok_or_else(|| {
            let problem = format!("asks for model `{model}`, which its provider is not configured with; configure one that has it, or take `model` out of the recipe");
            Error::argument("recipe", problem)
        })?;
        self.settings.provider = Some(endpoint.name.clone());
        Ok(self)
    }

    /// The same with its model named, so that a new default changes no later run.
    pub fn with_its_model(&self, setup: &Setup) -> Result<Self, Error> {
        let usual = setup.config.batching_for(non_empty(&self.settings.group).as_deref()).provider;
        let endpoint =
            setup.endpoints.get(non_empty(&self.settings.provider).or(usual).as_deref())?;
        Ok(Self { model: Some(endpoint.model.clone()), ..self.clone() })
    }

    /// Saves it at a tool's `path`, where no other file may be. A call that is repeated finds its own.
    pub fn save_new(&self, engine: &Engine, path: &str) -> Result<(), Error> {
        let refuse =
            |problem: String| Error::argument("save_recipe", format!("cannot be used: {problem}"));
        let file = engine.setup.roots.new_file(path).map_err(refuse)?;
        let is_free = |file: &Path| file.symlink_metadata().is_err();
        match file.extension().is_some_and(|it| it == "toml")
            && is_free(&file)
            && is_free(&file.with_extension(DRAFT))
        {
            true => {
                self.save(&file).map_err(|error| refuse(format!("{error}; choose another name")))
            }
            false
                if engine
                    .setup
                    .roots
                    .file(path)
                    .is_ok_and(|file| read(&file) == Ok(self.entries())) =>
            {
                Ok(())
            }
            false => {
                Err(refuse("no file is overwritten; choose a new name that ends in .toml".into()))
            }
        }
    }

    /// Replaces `file` once the new one is whole.
    pub fn save(&self, file: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let mut entries = self.entries();
        for (_, value) in entries.iter_mut().filter(|(key, _)| OBJECTS.contains(&key.as_str())) {
            *value = format!("{value:#}").into();
        }
        let draft = file.with_extension(DRAFT);
        let mut out = files::open_with(
            &draft,
            std::fs::File::options().write(true).create(true).truncate(true),
        )?;
        out.write_all([HEADING, &toml::to_string_pretty(&entries)?].concat().as_bytes())?;
        out.sync_all()?;
        drop(out);
        Ok(std::fs::rename(draft, file)?)
    }
}

fn read(file: &Path) -> Result<Map<String, Value>, String> {
    let mut bytes = Vec::new();
    files::open(file)
        .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read it ({error}); check the path"))?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err(format!("it is over {} MiB; name a recipe", MOST_BYTES >> 20));
    }
    let text = text::decode(&bytes).map_err(|error| error.to_string())?.replace("\r\n", "\n");
    let table: toml::Table = toml::from_str(&text).map_err(|error: toml::de::Error| {
        let line = 1 + error
            .span()
            .map_or(0, |span| text.bytes().take(span.start).filter(|it| *it == b'\n').count());
        format!(
            "line {line} is not TOML ({}); put text in straight quotes, and a list in [ ]",
            error.message().trim()
        )
    })?;
    let schema = schemars::schema_for!(Recipe).to_value();
    let known: Vec<&str> = schema["properties"]
        .as_object()
        .into_iter()
        .flat_map(Map::keys)
        .map(String::as_str)
        .collect();
    let mut entries = Map::new();
    for (key, value) in table {
        if !known.contains(&key.as_str()) {
            return Err(match text::closest(&key, known.iter().copied()) {
                Some(meant) => format!("`{key}` is no key of a recipe; did you mean `{meant}`?"),
                None => {
                    format!("`{key}` is no key of a recipe; use one of `{}`", known.join("`, `"))
                }
            });
        }
        let value = read_value(&key, value)
            .map_err(|problem| format!("`{key}` cannot be used ({problem}); correct it"))?;
        entries.insert(key, value);
    }
    Ok(entries)
}

/// Checks one by itself, so that an error can name its key.
fn read_value(key: &str, value: toml::Value) -> Result<Value, Box<dyn std::error::Error>> {
    let mut value = as_json(value)?;
    if OBJECTS.contains(&key) {
        let object = value
            .as_str()
            .map_or_else(|| serde_json::from_value(value.clone()), serde_json::from_str);
        value = Value::Object(object?);
    }
    if key == "schema" {
        value = form::unwrap(&value)?;
    }
    serde_json::from_value::<Recipe>(json!({key: value}))?;
    Ok(value)
}

/// Serde would make a date an object, and `nan` a null that sets nothing.
fn as_json(value: toml::Value) -> Result<Value, &'static str> {
    Ok(match value {
        toml::Value::Datetime(date) => date.to_string().into(),
        toml::Value::Float(number) if !number.is_finite() => return Err("it is no finite number"),
        toml::Value::Array(items) => items.into_iter().map(as_json).collect::<Result<_, _>>()?,
        toml::Value::Table(table) => table
            .into_iter()
            .map(|(key, it)| as_json(it).map(|it| (key, it)))
            .collect::<Result<_, _>>()?,
        plain => json!(plain),
    })
}
