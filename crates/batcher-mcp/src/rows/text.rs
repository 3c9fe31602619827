//! Files of text: a prompt on each line, or a table whose cells a delimiter separates.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use llm_batcher_base::files;
use llm_batcher_base::text::{Encoding, decode_lossily};

use super::records::{Quoting, Records};
use super::{Cell, Fault, Found, PROMPT, Reading, Row, Spool, grid, header, snake_case};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One line in so many may be damaged. A file with more is in another encoding, or is no text.
const LINES_TO_A_DAMAGED_ONE: usize = 10;

pub struct Text {
    /// With `\n` for every line break.
    pub content: String,
    /// Of an encoding that is a guess, and of damage.
    pub warnings: Vec<String>,
    /// A few lines have U+FFFD in place of bytes that are no text.
    pub is_damaged: bool,
}

pub(super) fn read(
    path: &Path,
    stated: Option<&'static Encoding>,
    max_bytes: usize,
) -> Result<Text, Fault> {
    let file = files::open(path)?;
    let size = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    if size > max_bytes {
        return Err(Fault::TooLarge { max_bytes });
    }
    // The size on record is not enough: a pipe has none, and a file can grow.
    let mut bytes = Vec::with_capacity(size + 1);
    file.take((max_bytes as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() > max_bytes {
        return Err(Fault::TooLarge { max_bytes });
    }
    let (text, encoding, damage) = decode_lossily(&bytes, stated);
    let damage = match damage {
        Some(damage) if !has_few_damaged_lines(&text) => return Err(damage.into()),
        damage => damage.map(|it| it.to_string()),
    };
    let guess = (stated.is_none() && !encoding.name().starts_with("UTF")).then(|| {
        format!(
            "the file is not Unicode, and is read as {}; if its letters come out wrong, state its \
             encoding with --encoding (`encoding`)",
            encoding.name()
        )
    });
    if let Cow::Owned(text) = text {
        bytes = text.into_bytes();
    }
    tidy(&mut bytes);
    let text =
        String::from_utf8(bytes).unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into());
    Ok(Text {
        content: inside_fence(&text).map(String::from).unwrap_or(text),
        is_damaged: damage.is_some(),
        warnings: guess.into_iter().chain(damage).collect(),
    })
}

fn has_few_damaged_lines(text: &str) -> bool {
    let lines = text.lines().count();
    let damaged = text.lines().filter(|line| line.contains(char::REPLACEMENT_CHARACTER)).count();
    lines > 2 && damaged <= lines.div_ceil(LINES_TO_A_DAMAGED_ONE)
}

/// Makes line breaks alike, and drops what joining files leaves: byte order marks inside, and on
/// Windows a Ctrl-Z at the end. In place, as the text may be a large part of our memory.
fn tidy(text: &mut Vec<u8>) {
    let (mut from, mut to) = (0, 0);
    while from < text.len() {
        let (rest, starts_line) = (&text[from..], to == 0 || text[to - 1] == b'\n');
        let (length, byte) = match rest {
            // Python's `csv` writes the first on Windows.
            [b'\r', b'\r', b'\n', ..] => (3, Some(b'\n')),
            [b'\r', b'\n', ..] => (2, Some(b'\n')),
            [b'\r', ..] => (1, Some(b'\n')),
            _ if starts_line && rest.starts_with(BYTE_ORDER_MARK) => (BYTE_ORDER_MARK.len(), None),
            _ => (1, Some(rest[0])),
        };
        if let Some(byte) = byte {
            (text[to], to) = (byte, to + 1);
        }
        from += length;
    }
    text.truncate(text[..to].iter().rposition(|byte| *byte != 0x1a).map_or(0, |last| last + 1));
}

/// What a code fence holds, where one was copied from a chat with the rows. Lines keep their numbers.
fn inside_fence(text: &str) -> Option<&str> {
    let fenced = text.strip_prefix("```")?.trim_end().strip_suffix("\n```")?;
    Some(&fenced[fenced.find('\n')?..])
}

/// A prompt on each line, unless the first names the columns that are wanted, as in Excel's "Unicode Text".
pub(super) fn parse_lines(
    text: &str,
    reading: &Reading,
    spool: &mut Spool,
) -> Result<Found, Fault> {
    let first: Vec<String> =
        text.lines().take(1).flat_map(|line| line.split('\t')).map(snake_case).collect();
    if reading.wanted.iter().any(|name| name != PROMPT && first.contains(&snake_case(name))) {
        return parse_delimited(text, reading, spool);
    }
    for (line, prompt) in (1..).zip(text.lines().map(str::trim)).filter(|(_, it)| !it.is_empty()) {
        spool.push(&Row { line, cells: vec![Cell::Text(prompt.into())] }, 0)?;
    }
    Ok(Found { columns: vec![PROMPT.into()], ..Found::default() })
}

pub(super) fn parse_delimited(
    text: &str,
    reading: &Reading,
    spool: &mut Spool,
) -> Result<Found, Fault> {
    let layout = header::locate(text, &reading.wanted)?;
    let quoting = Quoting::of(text, layout);
    grid::build(Records::quoted(text, layout.delimiter, quoting), layout, reading, spool)
}
