//! The worker's side: it does as its parent says until the pipe closes.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use llm_batcher_base::text::{self, Encoding};

use super::jinja::{Compiled, State};
use super::limits::{self, Limits};
use super::measure::Measure;
use super::wire::{self, Fault, Form, Kind, Wanted};
use crate::attachment::Media;

/// The same on every system, and whatever `ulimit -s` says.
const STACK: usize = 2 << 20;
/// After this long it begins no further prompt, so that the parent can let others have a turn.
pub(super) const SLICE: Duration = Duration::from_millis(250);

/// What a model is given of a file.
#[derive(Debug, PartialEq)]
pub enum Content {
    Text(String),
    /// The file itself.
    Media(Media),
}

/// Reads the bytes of the file at a path. An error completes a sentence that starts with the path.
pub type ReadDocument = fn(&str, &[u8], Option<&'static Encoding>) -> Result<Content, String>;

/// The whole of a worker process.
pub fn run_worker(read_document: ReadDocument) -> ExitCode {
    limits::step_back();
    match std::thread::Builder::new()
        .stack_size(STACK)
        .spawn(move || serve(read_document))
        .map(|it| it.join())
    {
        Ok(Ok(Err(error))) if error.kind() == io::ErrorKind::UnexpectedEof => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

fn serve(read_document: ReadDocument) -> io::Result<()> {
    let (mut limits, mut state) = (Limits::default(), State::new(ask));
    let (mut template, mut inputs) = (None, Vec::new());
    say(Kind::Ready, wire::VERSION)?;
    loop {
        let (kind, body) = wire::read(&mut io::stdin())?;
        let text = String::from_utf8(body).map_err(io::Error::other)?;
        match (kind, &template) {
            (Kind::Begin, _) => {
                (limits, state, template) = (serde_json::from_str(&text)?, State::new(ask), None);
                limits::allow_memory(limits.memory);
                if limits.yields {
                    limits::lower_priority();
                }
            }
            (Kind::Compile, _) => {
                limits::allow_seconds(limits.seconds);
                let form: Form<'_> = serde_json::from_str(&text)?;
                let encoding = form.source.encoding();
                let read = Arc::new(move |path: &str, is_raw| {
                    read_file(path, if is_raw { read_raw } else { read_document }, encoding)
                });
                let compiled = Compiled::new(&form, limits, state.clone(), read);
                let uses = compiled.as_ref().map(|it| wire::json(&it.item_use()));
                reply(uses.map_err(|problem| Fault::Template(problem.clone())))?;
                template = compiled.ok();
            }
            (Kind::Input, _) => inputs.push(text),
            (Kind::Render, Some(template)) => {
                let wanted = serde_json::from_str(&text)?;
                render(template, &std::mem::take(&mut inputs), &wanted, limits)?;
            }
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

fn render(
    template: &Compiled,
    inputs: &[String],
    wanted: &Wanted,
    limits: Limits,
) -> io::Result<()> {
    let started = Instant::now();
    for (at, input) in inputs.iter().enumerate() {
        limits::allow_seconds(limits.seconds);
        // Each leaves at once: if this process ends, the first that is missing is to blame.
        reply(template.render(input).map(|prompt| match wanted {
            Wanted::Prompts => prompt,
            Wanted::Verdicts => String::new(),
            Wanted::Measures { question } => wire::json(&Measure::of(&prompt, question, at == 0)),
        }))?;
        if started.elapsed() > SLICE {
            break;
        }
    }
    say(Kind::End, "")
}

/// What a template sees of the file at `path`.
fn read_file(
    path: &str,
    read: ReadDocument,
    encoding: Option<&'static Encoding>,
) -> Result<String, Fault> {
    let bytes = ask(Kind::File, path).map_err(|fault| Fault::parse(&fault))?;
    let content = read(path, &bytes, encoding);
    let media = if let Ok(Content::Media(media)) = &content { Some(media) } else { None };
    let _ = say(Kind::Read, &wire::json(&media));
    match content {
        Ok(Content::Text(text)) => Ok(text),
        Ok(Content::Media(Media::Image { .. })) => Ok("(See the attached image.)".into()),
        Ok(Content::Media(Media::Pdf { .. })) => Ok("(See the attached PDF.)".into()),
        Err(problem) => Err(Fault::File(format!("`{path}` {problem}"))),
    }
}

fn read_raw(_: &str, bytes: &[u8], _: Option<&'static Encoding>) -> Result<Content, String> {
    let text = text::decode(bytes).map_err(|error| format!("is not text: {error}"))?;
    Ok(Content::Text(text.into()))
}

fn ask(kind: Kind, about: &str) -> Result<Vec<u8>, Vec<u8>> {
    match say(kind, about).and_then(|()| wire::read(&mut io::stdin())) {
        Ok((Kind::Done, body)) => Ok(body),
        Ok((_, problem)) => Err(problem),
        // The parent has gone.
        Err(_) => std::process::exit(0),
    }
}

fn reply(outcome: Result<String, Fault>) -> io::Result<()> {
    match outcome {
        Ok(text) => say(Kind::Done, &text),
        Err(fault) => say(Kind::Failed, &wire::json(&fault)),
    }
}

fn say(kind: Kind, text: &str) -> io::Result<()> {
    let (mut frame, mut pipe) = (Vec::new(), io::stdout().lock());
    wire::put(&mut frame, kind, text.as_bytes());
    pipe.write_all(&frame).and_then(|()| pipe.flush())
}
