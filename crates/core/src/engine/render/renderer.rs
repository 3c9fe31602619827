//! Has one company's templates rendered: borrows a worker, answers its questions, and replaces it
//! when it is lost. Dropping a future of this module kills the worker that it was waiting for.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::child::{Child, Loss};
use super::files::Files;
use super::limits::Limits;
use super::pool::{Pool, Turn};
use super::wire::{self, Fault, Form, Frame, ItemUse, Kind, Wanted};
use crate::attachment::Attachment;
use crate::queue::job::PromptSource;
use crate::roots::Roots;
use crate::runtime::Store;
use crate::setup::Setup;
use crate::storage::state;

/// A worker is sent this many inputs at once, or as many as first reach these bytes.
const MOST_INPUTS: usize = 500;
const MOST_INPUT_BYTES: usize = 256 << 10;
/// What a frame may hold beyond a prompt.
const SLACK: usize = 16 << 20;

pub type Outcome = Result<Made, Fault>;

/// What is [`Wanted`] of one input, and the files that go with its prompt.
#[derive(Debug, Clone, Default)]
pub struct Made {
    pub text: String,
    pub attachments: Vec<Attachment>,
}

pub struct Renderer {
    pool: Arc<Pool>,
    setup: Arc<Setup>,
    store: Store,
    company: String,
    pub roots: Arc<Roots>,
    limits: Limits,
    /// How long one prompt may take.
    patience: Duration,
    /// Between exchanges only. Whoever talks to the worker owns it.
    seat: Option<Seat>,
}

struct Seat {
    child: Child,
    turn: Turn,
}

/// Why a template has not been compiled.
enum Trouble {
    Broken(String),
    Lost(Loss),
}

impl Renderer {
    pub fn new(pool: &Arc<Pool>, setup: &Arc<Setup>, store: &Store, company: &str) -> Self {
        let limits = Limits::new(setup);
        Self {
            pool: Arc::clone(pool),
            setup: Arc::clone(setup),
            store: store.clone(),
            company: company.into(),
            roots: setup.roots.clone().into(),
            patience: limits.patience(),
            limits,
            seat: None,
        }
    }

    pub fn wait_at_most(&mut self, timeout: Duration) {
        self.patience = self.patience.min(timeout);
    }

    /// Compiles `source`, and says what it reads of `item`.
    pub async fn compile(&mut self, source: &PromptSource) -> Result<ItemUse, String> {
        let uses = self.load(&self.form(source), false).await?;
        Ok(serde_json::from_str(&uses).unwrap_or_default())
    }

    /// Gives `take` the outcome of each input in order, until it breaks.
    pub async fn render(
        &mut self,
        source: &PromptSource,
        mut inputs: &[&str],
        wanted: &Wanted,
        mut take: impl FnMut(Outcome) -> ControlFlow<()>,
    ) {
        // Only prompts that may be sent need their attachments.
        let data_dir = matches!(wanted, Wanted::Prompts).then(|| self.setup.data_dir.clone());
        let (form, wanted) = (self.form(source), wire::json(wanted));
        let (mut is_loaded, mut is_retry) = (false, false);
        while !inputs.is_empty() {
            if self.seat.as_ref().is_some_and(|seat| seat.turn.is_over()) {
                self.give_back();
            }
            if (!is_loaded || self.seat.is_none())
                && let Err(problem) = self.load(&form, is_retry).await
            {
                let _ = inputs.iter().try_for_each(|_| take(Err(Fault::Template(problem.clone()))));
                return;
            }
            is_loaded = true;
            let Some(mut seat) = self.seat.take() else { continue };
            order(&mut seat.child, inputs, &wanted);
            let mut is_lost = false;
            while !is_lost {
                let mut files = Files::default();
                let outcome = match self.next(&mut seat.child, &mut files, &data_dir).await {
                    Ok((Kind::End, _)) => {
                        self.seat = Some(seat);
                        break;
                    }
                    _ if inputs.is_empty() => return,
                    Ok((Kind::Done, text)) => {
                        files.into_attachments().map(|attachments| Made { text, attachments })
                    }
                    Ok((_, fault)) => Err(Fault::parse(fault.as_bytes())),
                    Err(loss) if !is_retry && is_excused(&loss, &seat.child) => {
                        is_retry = true;
                        break;
                    }
                    Err(loss) => {
                        is_lost = true;
                        Err(match files.being_read() {
                            Some(path) => Fault::File(self.blame(path, &loss)),
                            None => Fault::Template(self.explain(&loss)),
                        })
                    }
                };
                (inputs, is_retry, seat.child.is_used) = (&inputs[1..], false, true);
                if take(outcome).is_break() {
                    return;
                }
            }
        }
    }

    fn form(&self, source: &PromptSource) -> String {
        wire::json(&Form { source: Cow::Borrowed(source), confined: self.setup.tenant.is_some() })
    }

    /// Takes a seat, and has its worker compile `form`.
    async fn load(&mut self, form: &str, needs_new: bool) -> Result<String, String> {
        let loaded = match self.try_load(form, needs_new).await {
            // An idle worker may have been killed long ago.
            Err(Trouble::Lost(loss)) if loss != Loss::OutOfTime => self.try_load(form, true).await,
            loaded => loaded,
        };
        loaded.map_err(|trouble| match trouble {
            Trouble::Broken(problem) => problem,
            Trouble::Lost(loss) => self.explain(&loss),
        })
    }

    async fn try_load(&mut self, form: &str, needs_new: bool) -> Result<String, Trouble> {
        let mut seat = match self.seat.take() {
            Some(seat) => seat,
            None => self.take_seat(needs_new).await.map_err(Trouble::Lost)?,
        };
        seat.child.tell(Kind::Compile, form);
        let (kind, text) = self
            .next(&mut seat.child, &mut Files::default(), &None)
            .await
            .map_err(Trouble::Lost)?;
        self.seat = Some(seat);
        match kind {
            Kind::Done => Ok(text),
            _ => Err(Trouble::Broken(Fault::parse(text.as_bytes()).to_string())),
        }
    }

    async fn take_seat(&self, needs_new: bool) -> Result<Seat, Loss> {
        let program = self.setup.render_worker.as_deref();
        let program = program.ok_or(Loss::Unstarted("its program was not found".into()))?;
        let turn = self.pool.turn(&self.company).await;
        let mut child = match (!needs_new).then(|| self.pool.take_idle()).flatten() {
            Some(child) => child,
            None => Child::start(program).await.map_err(|it| Loss::Unstarted(it.to_string()))?,
        };
        child.tell(Kind::Begin, wire::json(&self.limits));
        Ok(Seat { child, turn })
    }

    fn give_back(&mut self) {
        if let Some(seat) = self.seat.take() {
            self.pool.keep(seat.child);
        }
    }

    /// The worker's next frame that is no question. Attachments are stored if a `data_dir` is given.
    async fn next(
        &self,
        child: &mut Child,
        files: &mut Files,
        data_dir: &Option<PathBuf>,
    ) -> Result<Frame, Loss> {
        let listen = async {
            loop {
                match child.hear(self.limits.prompt_bytes.saturating_add(SLACK)).await? {
                    (kind @ (Kind::State | Kind::Keys), key) => {
                        match self.state((kind == Kind::State).then_some(key)).await {
                            Some(json) => child.tell(Kind::Done, json),
                            None => child.tell(Kind::Failed, ""),
                        }
                    }
                    (Kind::File, path) => match files.open(&self.roots, path).await {
                        Ok(bytes) => child.tell(Kind::Done, bytes),
                        Err(fault) => child.tell(Kind::Failed, wire::json(&fault)),
                    },
                    (Kind::Read, media) => {
                        files.close(serde_json::from_str(&media).ok(), data_dir.clone()).await
                    }
                    frame => return Ok(frame),
                }
            }
        };
        tokio::time::timeout(self.patience, listen).await.unwrap_or(Err(Loss::OutOfTime))
    }

    /// The value of `key` as JSON, or without one the list of keys.
    async fn state(&self, key: Option<String>) -> Option<String> {
        let company = self.company.clone();
        let read = self.store.read(move |tx| match key {
            Some(key) => state::get(tx.sql, &company, &key),
            None => Ok(Some(wire::json(&state::keys(tx.sql, &company)?))),
        });
        read.await.ok()?
    }

    /// For a `loss` while the file at `path` was being read.
    fn blame(&self, path: &str, loss: &Loss) -> String {
        let Limits { seconds, memory, .. } = self.limits;
        let problem = match loss {
            Loss::OutOfTime => format!("took over {seconds} s to read"),
            _ => format!("stopped its reader, or took over {} MiB to read", memory >> 20),
        };
        format!("`{path}` {problem}, so it is damaged or too large; save it again, or split it")
    }

    fn explain(&self, loss: &Loss) -> String {
        let Limits { seconds, memory, .. } = self.limits;
        match loss {
            Loss::OutOfTime => format!(
                "the template ran for over {seconds} s, or past the provider's `timeoutMs`; \
                 simplify it"
            ),
            Loss::Crashed => format!(
                "the template ran out of stack, or of memory ({} MiB at most); nest its values \
                 less deeply, and build smaller ones",
                memory >> 20
            ),
            Loss::Killed => "the process that rendered the template was killed twice, perhaps for \
                want of memory; free some or build smaller values, and submit again"
                .into(),
            Loss::Unstarted(why) => format!(
                "no process could be started to render the template ({why}); check the limits on \
                 processes and open files, or restart the batcher"
            ),
        }
    }
}

impl Drop for Renderer {
    fn drop(&mut self) {
        self.give_back();
    }
}

/// Asks for the first of `inputs`.
fn order(child: &mut Child, inputs: &[&str], wanted: &str) {
    let mut bytes = 0;
    for input in inputs.iter().take(MOST_INPUTS) {
        child.tell(Kind::Input, input);
        bytes += input.len();
        if bytes >= MOST_INPUT_BYTES {
            break;
        }
    }
    child.tell(Kind::Render, wanted);
}

/// Whether the prompt in hand may not be to blame, and so gets another try in a new worker.
fn is_excused(loss: &Loss, child: &Child) -> bool {
    // A value that holds itself is never freed, so earlier prompts can use up the memory.
    *loss == Loss::Killed || (*loss == Loss::Crashed && child.is_used)
}
