//! The zip file that an `.xlsx` or an `.ods` is, and the XML parts inside it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};

use quick_xml::XmlVersion;
use quick_xml::events::{BytesStart, Event};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::damaged;
use crate::rows::Fault;

pub(super) struct Archive(ZipArchive<BufReader<File>>);

impl Archive {
    /// Unpacks `file` into a nameless one, of which it returns a second handle. That has headers which
    /// agree, as some programs' do not, and is quicker to read several times.
    pub fn unpack(
        file: BufReader<File>,
        max_bytes: usize,
    ) -> Result<(Self, BufReader<File>), Fault> {
        let mut packed = ZipArchive::new(file).map_err(damaged)?;
        if packed.decompressed_size() > Some(max_bytes as u128) {
            return Err(Fault::UnpacksTooLarge { max_bytes });
        }
        let unwritten = |error: ZipError| Fault::Spool(error.into());
        let mut file = tempfile::tempfile().map_err(Fault::Spool)?;
        let (mut copy, mut left) = (ZipWriter::new(&mut file), max_bytes as u64);
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        for index in 0..packed.len() {
            let part = packed.by_index(index).map_err(damaged)?;
            copy.start_file(part.name().map_err(damaged)?, stored).map_err(unwritten)?;
            // The size that it states may be a lie.
            let size = io::copy(&mut part.take(left.saturating_add(1)), &mut copy);
            let size = size.map_err(|error| match error.kind() {
                io::ErrorKind::StorageFull => Fault::Spool(error),
                _ => damaged(error),
            })?;
            left = left.checked_sub(size).ok_or(Fault::UnpacksTooLarge { max_bytes })?;
        }
        copy.finish().map_err(unwritten)?;
        let archive = ZipArchive::new(BufReader::new(file.try_clone()?)).map_err(damaged)?;
        Ok((Self(archive), BufReader::new(file)))
    }

    pub fn is_open_document(&self) -> bool {
        self.0.index_for_name("content.xml").is_some()
    }

    /// Gives `visit` each event of a `part`, if there is one.
    pub fn events(&mut self, part: &str, mut visit: impl FnMut(Event<'_>)) -> Result<(), Fault> {
        let Ok(part) = self.0.by_name(part) else { return Ok(()) };
        let (mut reader, mut buffer) =
            (quick_xml::Reader::from_reader(BufReader::new(part)), Vec::new());
        reader.config_mut().expand_empty_elements = true;
        reader.config_mut().check_end_names = false;
        loop {
            match reader.read_event_into(&mut buffer).map_err(damaged)? {
                Event::Eof => return Ok(()),
                event => visit(event),
            }
            buffer.clear();
        }
    }

    /// The same for the opening tags that have this `name`.
    pub fn tags(
        &mut self,
        part: &str,
        name: &str,
        mut visit: impl FnMut(&BytesStart<'_>),
    ) -> Result<(), Fault> {
        self.events(part, |event| match event {
            Event::Start(tag) if tag.local_name().as_ref() == name => visit(&tag),
            _ => {}
        })
    }

    /// The parts and addresses that a `part` refers to, by their IDs.
    pub fn targets(&mut self, part: &str) -> Result<HashMap<String, String>, Fault> {
        let ((folder, name), mut targets) =
            (part.rsplit_once('/').unwrap_or_default(), HashMap::new());
        self.tags(&format!("{folder}/_rels/{name}.rels"), "Relationship", |tag| {
            let is_address = attribute(tag, "TargetMode").is_some_and(|it| it == "External");
            let target = attribute(tag, "Target");
            let target = target.map(|it| if is_address { it } else { resolve(folder, &it) });
            targets.extend(attribute(tag, "Id").zip(target));
        })?;
        Ok(targets)
    }
}

/// The value of the attribute with this `name`, in any namespace.
pub fn attribute(tag: &BytesStart<'_>, name: &str) -> Option<String> {
    let mut attributes = tag.attributes();
    let found =
        attributes.with_checks(false).flatten().find(|it| it.key.local_name().as_ref() == name);
    found?.normalized_value(XmlVersion::Implicit1_0).ok().map(Into::into)
}

/// The name in the archive of a `path` that starts in `folder`.
fn resolve(folder: &str, path: &str) -> String {
    let mut steps: Vec<&str> = folder.split('/').collect();
    for step in path.split('/') {
        match step {
            "" => steps.clear(),
            ".." => drop(steps.pop()),
            "." => {}
            step => steps.push(step),
        }
    }
    steps.join("/")
}
