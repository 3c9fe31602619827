//! What a worker and its parent say to each other, in frames of a kind, a length and a body.
//!
//! The parent writes only while the worker waits to read, so that neither blocks on a full pipe.

use std::borrow::Cow;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::failure::{Code, TaskFailure};
use crate::queue::job::PromptSource;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// A worker's first word, with its [`VERSION`].
    Ready,
    /// The limits for a new borrower, who must see nothing of the last one's.
    Begin,
    /// A [`Form`]. It is `Done` with the fields of `item` that it names, or has `Failed`.
    Compile,
    /// One more input for the next `Render`.
    Input,
    /// What is [`Wanted`] of the inputs. Each is `Done` or has `Failed` with a [`Fault`], in order, until `End`.
    Render,
    /// The worker has dropped the inputs that it did not get to.
    End,
    /// The worker asks for a value of the state, all its keys, or the bytes of a file.
    State,
    Keys,
    File,
    /// It has read that file, and names the `Media` if the file is to be attached. This needs no reply.
    Read,
    /// Either side's replies.
    Done,
    Failed,
}

const KINDS: [Kind; 12] = {
    use Kind::*;
    [Ready, Begin, Compile, Input, Render, End, State, Keys, File, Read, Done, Failed]
};

#[derive(Serialize, Deserialize)]
pub struct Form<'a> {
    pub source: Cow<'a, PromptSource>,
    /// It comes from a caller with a company's token.
    pub confined: bool,
}

/// Why a task has no prompt, and the remedy.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Template(String),
    /// A file cannot be used. That says nothing of other tasks.
    #[error("{0}")]
    File(String),
}

impl Fault {
    pub fn parse(frame: &[u8]) -> Self {
        serde_json::from_slice(frame).unwrap_or_else(|error| Self::Template(error.to_string()))
    }
}

impl From<Fault> for TaskFailure {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::File(problem) => {
                Code::RenderFailed.because("a file cannot be used").quote(problem)
            }
            Fault::Template(problem) => Code::RenderFailed
                .because("the prompt could not be built")
                .quote(problem)
                .remedy("correct the template or the row"),
        }
    }
}

/// What a template reads of its `item`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ItemUse {
    /// The fields that it names.
    pub fields: Vec<String>,
    /// Those of them that it can do without, by `default` or `is defined`.
    pub optional: Vec<String>,
    /// It also takes the item as a whole, and so may read any field.
    pub is_whole: bool,
    /// It does that only to print it or go through it, never to look up a field.
    pub is_only_shown: bool,
}

impl ItemUse {
    /// Whether it takes the item as one value, and reads no field.
    pub fn shows_only_the_whole(&self) -> bool {
        self.is_whole && self.is_only_shown && self.fields.is_empty()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Wanted {
    Prompts,
    /// Only whether they can be rendered.
    Verdicts,
    /// With their cache keys, which are made from this.
    Measures {
        question: String,
    },
}

pub type Frame = (Kind, String);

pub fn put(buffer: &mut Vec<u8>, kind: Kind, body: &[u8]) {
    buffer.push(kind as u8);
    buffer.extend_from_slice(&(body.len() as u64).to_le_bytes());
    buffer.extend_from_slice(body);
}

pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

/// A frame from the parent, which may hold a file.
pub fn read(pipe: &mut impl Read) -> io::Result<(Kind, Vec<u8>)> {
    let mut head = [0; 9];
    pipe.read_exact(&mut head)?;
    let (kind, mut body) = open(head, usize::MAX)?;
    pipe.read_exact(&mut body)?;
    Ok((kind, body))
}

pub async fn receive(pipe: &mut (impl AsyncRead + Unpin), longest: usize) -> io::Result<Frame> {
    let mut head = [0; 9];
    pipe.read_exact(&mut head).await?;
    let (kind, mut body) = open(head, longest)?;
    pipe.read_exact(&mut body).await?;
    Ok((kind, String::from_utf8(body).map_err(io::Error::other)?))
}

/// A frame's kind, and room for its text.
fn open([kind, length @ ..]: [u8; 9], longest: usize) -> io::Result<(Kind, Vec<u8>)> {
    let length = usize::try_from(u64::from_le_bytes(length)).ok().filter(|it| *it <= longest);
    let opened = KINDS.get(usize::from(kind)).zip(length);
    opened.map(|(kind, length)| (*kind, vec![0; length])).ok_or(io::ErrorKind::InvalidData.into())
}
