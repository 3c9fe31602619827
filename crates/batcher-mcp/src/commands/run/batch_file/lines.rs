//! Reads the lines of a batch file. A bad one keeps its place, with the code that OpenAI has for its fault.

use std::collections::{HashMap, HashSet};

use llm_batcher_base::api::Api;
use llm_batcher_core::TaskError;
use llm_batcher_core::internal::Setup;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::commands::run::Args;
use crate::failure::Failure;
use crate::http::v1::{ApiError, Request, models};
use crate::input::recipe::Recipe;
use crate::input::selection::taken;
use crate::rows::{self, Text};

/// A file is a batch file if one of so many first lines is a request.
const TELLING_LINES: usize = 100;

pub struct Line {
    /// In its file, from 1.
    pub number: usize,
    pub custom_id: Value,
    pub call: Result<Call, TaskError>,
}

pub struct Call {
    api: Api,
    body: Box<RawValue>,
    model: String,
}

#[derive(Deserialize)]
struct Written {
    #[serde(default)]
    custom_id: Value,
    #[serde(default)]
    method: Value,
    #[serde(default)]
    url: Value,
    body: Option<Box<RawValue>>,
}

impl Call {
    pub fn request(&self) -> Result<Request, ApiError> {
        Ok(Request::parse(self.api, self.body.get().as_bytes())?)
    }
}

/// The lines that `args` take, if they name a batch file.
pub fn read(args: &Args, recipe: &Recipe, setup: &Setup) -> Result<Option<Vec<Line>>, Failure> {
    let is_json_lines = |file: &&std::path::PathBuf| {
        file.extension().is_some_and(|it| it.eq_ignore_ascii_case("jsonl") || it == "ndjson")
    };
    let file = args
        .files
        .first()
        .filter(is_json_lines)
        .filter(|it| args.files.len() == 1 && recipe.template.is_none() && it.is_file());
    // If it cannot be read, the reader of rows says why.
    let Some(Text { content: text, is_damaged, .. }) =
        file.and_then(|file| rows::read_text(file, &setup.config.limits).ok())
    else {
        return Ok(None);
    };
    let written = || (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let is_request = |line: Written| {
        !line.custom_id.is_null()
            && line.url.as_str().is_some_and(|url| url.starts_with('/'))
            && line.body.is_some_and(|body| body.get().starts_with('{'))
    };
    if !written()
        .take(TELLING_LINES)
        .any(|(_, line)| serde_json::from_str(line).is_ok_and(is_request))
    {
        return Ok(None);
    }
    let (count, most) = (written().count(), setup.config.limits.max_job_tasks);
    if count > most.get() {
        return Err(format!("the file has over {most} lines, the most for a job; split it, or raise `limits.maxJobTasks`").into());
    }
    let (is_taken, mut ids) = (args.rows.selection.of(&vec![true; count])?, HashSet::new());
    Ok(Some(
        taken(written(), &is_taken)
            .map(|(number, line)| parse(number, line, is_damaged, &mut ids))
            .collect(),
    ))
}

fn parse(number: usize, line: &str, may_be_damaged: bool, ids: &mut HashSet<String>) -> Line {
    let refuse =
        |code: &str, problem: &str| Err(TaskError::new(code, format!("line {number} {problem}")));
    let Ok(Written { custom_id, method, url, body }) = serde_json::from_str(line) else {
        return Line {
            number,
            custom_id: Value::Null,
            call: refuse("invalid_json_line", "is not a JSON object; correct it"),
        };
    };
    let api = Api::ALL
        .into_iter()
        .find(|api| url.as_str().is_some_and(|url| url.trim_start_matches("/v1") == api.path()));
    let call = match (custom_id.as_str(), api, body) {
        (None, ..) | (.., None) => refuse(
            "missing_required_parameter",
            "lacks a `custom_id` that is a string, or a `body`; add it",
        ),
        (Some(id), ..) if !ids.insert(id.into()) => {
            refuse("duplicate_custom_id", "repeats a `custom_id`; give it another")
        }
        _ if may_be_damaged && line.contains(char::REPLACEMENT_CHARACTER) => {
            refuse("invalid_json_line", "has bytes that are no text; save it as UTF-8")
        }
        _ if !method.is_null()
            && !method.as_str().is_some_and(|it| it.eq_ignore_ascii_case("POST")) =>
        {
            refuse("invalid_method", "has a `method` other than POST; correct it")
        }
        (_, None, _) => refuse(
            "invalid_url",
            "has a `url` that is not served; write one such as /v1/chat/completions",
        ),
        (_, Some(api), Some(body)) => match Request::parse(api, body.get().as_bytes()) {
            Ok(request) if request.streams => {
                refuse("streaming_unsupported", "asks for a stream; leave out `stream`")
            }
            Ok(request) => Ok(Call { api, body, model: request.model }),
            Err(mistake) => Err(of_line(number, mistake.into())),
        },
    };
    Line { number, custom_id, call }
}

pub fn of_line(number: usize, error: ApiError) -> TaskError {
    let [code, message] =
        ["code", "message"].map(|key| error.body["error"][key].as_str().unwrap_or_default());
    TaskError::new(code, format!("line {number}: {message}"))
}

/// The model that most of the `lines` name, unless the configuration has one that they name.
pub fn unknown_model(lines: &[Line], setup: &Setup) -> Option<String> {
    let mut counts: HashMap<&str, usize> = HashMap::new();
    lines
        .iter()
        .flat_map(|line| &line.call)
        .for_each(|call| *counts.entry(&call.model).or_default() += 1);
    let is_any_known = counts.keys().any(|model| models::find(setup, model).is_ok());
    let (model, _) = counts.into_iter().max_by_key(|(model, count)| (*count, *model))?;
    (!is_any_known).then(|| model.into())
}
