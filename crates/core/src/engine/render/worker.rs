//! The worker's side: it does as its parent says until the pipe closes.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::jinja::{Compiled, State};
use super::limits::{self, Limits};
use super::measure::Measure;
use super::wire::{self, Kind, Wanted};

/// The same on every system, and whatever `ulimit -s` says.
const STACK: usize = 2 << 20;
/// After this long it begins no further prompt, so that the parent can let others have a turn.
pub(super) const SLICE: Duration = Duration::from_millis(250);

/// The whole of a worker process.
pub fn run_worker() -> ExitCode {
    limits::step_back();
    match std::thread::Builder::new().stack_size(STACK).spawn(serve).map(|it| it.join()) {
        Ok(Ok(Err(error))) if error.kind() == io::ErrorKind::UnexpectedEof => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

fn serve() -> io::Result<()> {
    let (mut limits, mut state) = (Limits::default(), State::new(ask));
    let (mut template, mut inputs) = (None, Vec::new());
    say(Kind::Ready, wire::VERSION)?;
    loop {
        let (kind, text) = wire::read(&mut io::stdin())?;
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
                let compiled = Compiled::new(&serde_json::from_str(&text)?, limits, state.clone());
                let uses = compiled.as_ref().map(|it| wire::json(&it.item_use()));
                reply(uses.map_err(Clone::clone))?;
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

fn ask(kind: Kind, about: &str) -> Result<String, String> {
    match say(kind, about).and_then(|()| wire::read(&mut io::stdin())) {
        Ok((Kind::Done, text)) => Ok(text),
        Ok((_, problem)) => Err(problem),
        // The parent has gone.
        Err(_) => std::process::exit(0),
    }
}

fn reply(outcome: Result<String, String>) -> io::Result<()> {
    match outcome {
        Ok(text) => say(Kind::Done, &text),
        Err(problem) => say(Kind::Failed, &problem),
    }
}

fn say(kind: Kind, text: &str) -> io::Result<()> {
    let (mut frame, mut pipe) = (Vec::new(), io::stdout().lock());
    wire::put(&mut frame, kind, text);
    pipe.write_all(&frame).and_then(|()| pipe.flush())
}
