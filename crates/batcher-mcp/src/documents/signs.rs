//! Spells out the signs of a Word file that `anydoc` drops. Without them `-250` reads as `250`, and `120¹` as `1201`.

use std::error::Error;
use std::io::{Cursor, Read, Write};

use quick_xml::events::{BytesStart, BytesText, Event};
use quick_xml::{Reader, Writer};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::raised;
use crate::rows::attribute;

/// Of one part's XML. A larger part stays as it is, for `anydoc` to read or refuse.
const MOST_BYTES: u64 = 64 << 20;
const PARTS: [&str; 4] = ["word/document", "word/header", "word/foot", "word/endnotes"];
const SIGNS: [&str; 3] = [":noBreakHyphen", ":sym ", "superscript"];

/// The same file with its signs as text.
pub fn spelt_out(docx: &[u8]) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut archive = ZipArchive::new(Cursor::new(docx))?;
    let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for index in 0..archive.len() {
        let (name, mut xml) = (archive.by_index_raw(index)?.name()?.into_owned(), String::new());
        if PARTS.iter().any(|it| name.starts_with(it)) {
            archive.by_index(index)?.take(MOST_BYTES).read_to_string(&mut xml)?;
        }
        let has_signs =
            (xml.len() as u64) < MOST_BYTES && SIGNS.iter().any(|sign| xml.contains(sign));
        if has_signs {
            copy.start_file(name, stored)?;
            rewrite(&xml, &mut copy)?;
        } else {
            copy.raw_copy_file(archive.by_index_raw(index)?)?;
        }
    }
    Ok(copy.finish()?.into_inner())
}

fn rewrite(xml: &str, out: impl Write) -> Result<(), Box<dyn Error>> {
    let (mut reader, mut writer) = (Reader::from_str(xml), Writer::new(out));
    reader.config_mut().expand_empty_elements = true;
    let (mut is_raised, mut is_in_text) = (false, false);
    loop {
        let mut event = reader.read_event()?;
        match &event {
            Event::Eof => return Ok(()),
            Event::Start(tag) => match tag.local_name().as_ref() {
                "r" => is_raised = false,
                "t" => is_in_text = true,
                // It holds the style from before a tracked change.
                "rPrChange" => {
                    reader.read_to_end(tag.name())?;
                    continue;
                }
                "vertAlign" => {
                    is_raised = attribute(tag, "val").is_some_and(|it| it == "superscript")
                }
                name @ ("noBreakHyphen" | "sym") => {
                    let sign = if name == "sym" { symbol(tag) } else { '-' };
                    let text = format!("{}t", tag.name().as_ref().trim_end_matches(name));
                    writer
                        .create_element(text)
                        .write_text_content(BytesText::new(&sign.to_string()))?;
                }
                _ => {}
            },
            Event::End(_) => is_in_text = false,
            Event::Text(text) if is_raised && is_in_text => {
                event = Event::Text(BytesText::from_escaped(raised(text)))
            }
            _ => {}
        }
        writer.write_event(event)?;
    }
}

/// What a character of a font of symbols shows. Only ticks, boxes and the minus are known.
fn symbol(tag: &BytesStart<'_>) -> char {
    let [font, code] = ["font", "char"].map(|name| attribute(tag, name).unwrap_or_default());
    match (font.as_str(), u32::from_str_radix(&code, 16).unwrap_or_default() & 0xff) {
        ("Wingdings", 0xfe) | ("Wingdings 2", 0x52) => '☑',
        ("Wingdings", 0x78 | 0xfd) | ("Wingdings 2", 0x53 | 0x54) => '☒',
        ("Wingdings", 0x6f | 0x71 | 0xa8) | ("Wingdings 2", 0xa3) => '☐',
        ("Wingdings", 0xfc) | ("Wingdings 2", 0x50) => '✓',
        ("Wingdings", 0xfb) | ("Wingdings 2", 0x4f) => '✗',
        ("Symbol", 0x2d) => '-',
        _ => char::REPLACEMENT_CHARACTER,
    }
}
