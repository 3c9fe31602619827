//! The headers and footers of a Word file. `anydoc` leaves them out, but they often hold the only name of the sender.

use std::io::{BufReader, Cursor, Read};

use quick_xml::escape::unescape;
use quick_xml::events::Event;
use zip::ZipArchive;

/// Of the XML of one of them.
const MOST_BYTES: u64 = 8 << 20;

/// The paragraphs of the parts of this `kind`, each once.
pub fn text(docx: &[u8], kind: &str) -> String {
    let Ok(mut archive) = ZipArchive::new(Cursor::new(docx)) else { return String::new() };
    let (start, mut lines) = (format!("word/{kind}"), Vec::new());
    for index in 0..archive.len() {
        let Ok(part) = archive.by_index(index) else { continue };
        if !part.name().is_ok_and(|name| name.starts_with(&start)) {
            continue;
        }
        for line in
            paragraphs(part.take(MOST_BYTES)).lines().map(|line| format!("{}\n", line.trim()))
        {
            if line != "\n" && !lines.contains(&line) {
                lines.push(line);
            }
        }
    }
    lines.concat()
}

fn paragraphs(part: impl Read) -> String {
    let (mut reader, mut buffer) =
        (quick_xml::Reader::from_reader(BufReader::new(part)), Vec::new());
    reader.config_mut().expand_empty_elements = true;
    let (mut text, mut is_in_text) = (String::new(), false);
    loop {
        match reader.read_event_into(&mut buffer) {
            Ok(Event::Start(tag)) => is_in_text = tag.local_name().as_ref() == "t",
            Ok(Event::End(tag)) => {
                is_in_text = false;
                text += match tag.local_name().as_ref() {
                    "p" | "br" => "\n",
                    "tab" => " ",
                    _ => "",
                };
            }
            Ok(Event::Text(more)) if is_in_text => text += &more,
            Ok(Event::GeneralRef(name)) if is_in_text => {
                text += &unescape(&format!("&{};", &*name)).unwrap_or_default()
            }
            Ok(Event::Eof) | Err(_) => return text,
            Ok(_) => {}
        }
        buffer.clear();
    }
}
