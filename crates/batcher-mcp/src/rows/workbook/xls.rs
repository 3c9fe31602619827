//! The number formats and hidden rows of an `.xls`, which the library does not give. The records are those of [MS-XLS].

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use llm_batcher_base::files;

use super::marks::Marks;
use super::values::Look;

const FORMAT: u16 = 0x041e;
const STYLE: u16 = 0x00e0;
const SHEET: u16 = 0x0085;
const ROW: u16 = 0x0208;
/// Each starts with its row, its column and its style.
const NUMBERS: [u16; 3] = [0x0006, 0x0203, 0x027e];
const RUN_OF_NUMBERS: u16 = 0x00bd;
const END: u16 = 0x000a;

/// Adds those of the sheet at this `place` to its `marks`. Files from before Excel 97 have none to give.
pub fn add_marks(marks: &mut Marks, path: &Path, place: usize) -> io::Result<()> {
    let (mut file, mut stream) = (cfb::CompoundFile::open(files::open(path)?)?, Vec::new());
    let Ok(mut workbook) = file.open_stream("Workbook") else { return Ok(()) };
    workbook.read_to_end(&mut stream)?;

    let (mut codes, mut styles, mut starts) = (HashMap::new(), Vec::new(), Vec::new());
    for (kind, body) in records(&stream) {
        match kind {
            FORMAT => drop(codes.insert(word(body, 0), text(body.get(4..).unwrap_or_default()))),
            STYLE => styles.push(word(body, 2)),
            SHEET => starts.push(usize::from(word(body, 0)) | usize::from(word(body, 2)) << 16),
            _ => {}
        }
    }
    let look = |id: &u16| {
        let code =
            codes.get(id).map(String::as_str).or(ssfmt::format_code_from_id((*id).into()))?;
        (!code.eq_ignore_ascii_case("General")).then(|| Look::Format(Rc::from(code)))
    };
    let looks: Vec<Option<Look>> = styles.iter().map(look).collect();
    let sheet = starts.get(place).and_then(|start| stream.get(*start..)).unwrap_or_default();
    for (kind, body) in records(sheet) {
        let (row, first) = (u32::from(word(body, 0)), u32::from(word(body, 2)));
        let count = match kind {
            RUN_OF_NUMBERS => body.len().saturating_sub(6) / 6,
            _ => NUMBERS.contains(&kind).into(),
        };
        for at in 0..count {
            let look = looks.get(usize::from(word(body, 4 + 6 * at))).cloned().flatten();
            marks.looks.extend(look.map(|look| ((row, first + at as u32), look)));
        }
        marks
            .hidden_lines
            .extend((kind == ROW && word(body, 12) & 0x20 != 0).then_some(row as usize + 1));
    }
    Ok(())
}

/// The kind and the body of each, up to the end of their part.
fn records(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let kind = Some(word(rest, 0)).filter(|kind| *kind != END)?;
        let (body, after) = rest.get(4..)?.split_at_checked(word(rest, 2).into())?;
        rest = after;
        Some((kind, body))
    })
}

/// 0 past the end.
fn word(bytes: &[u8], at: usize) -> u16 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |it| u16::from_le_bytes(*it))
}

/// A flag tells whether the characters have one byte or two.
fn text(bytes: &[u8]) -> String {
    match bytes.split_first() {
        Some((flags, wide)) if flags & 1 != 0 => {
            String::from_utf16_lossy(&wide.chunks(2).map(|it| word(it, 0)).collect::<Vec<_>>())
        }
        _ => bytes.iter().skip(1).map(|byte| char::from(*byte)).collect(),
    }
}
