//! A PDF as the lines that a person sees; or as itself, if its text would not be all of it.

use std::collections::HashSet;
use std::io;

use flate2::read::DeflateDecoder;
use llm_batcher_core::internal::{Content, Media};
use lopdf::{Document, Object, Stream, decode_text_string, dictionary};
use pdf_inspector::extractor::ItemType;
use pdf_inspector::{
    DetectionConfig, PdfError, PdfOptions, PdfProcessResult, ScanStrategy, TextItem,
};

use super::layout;

pub fn read(bytes: &[u8]) -> Result<Content, String> {
    // By default it looks at only eight pages.
    let detection = DetectionConfig { strategy: ScanStrategy::Full, ..DetectionConfig::default() };
    let options = PdfOptions { detection, ..PdfOptions::default() };
    let pdf = pdf_inspector::process_pdf_mem_with_options(bytes, options).map_err(explain)?;
    if pdf.page_count == 0 {
        return Err(super::damaged("it has no pages"));
    }
    let mut items = pdf_inspector::extract_text_with_positions_mem(bytes).map_err(explain)?;
    let is_whole = !pdf.has_encoding_issues && !has_scan(bytes, &pdf, &items).map_err(explain)?;
    items.retain(is_text);
    let document = Document::load_mem(bytes).unwrap_or_default();
    check_pages(&document)?;
    Ok(match layout::text(items) {
        text if is_whole && !text.is_empty() => Content::Text(text + &notes(&document)),
        _ => Content::Media(Media::Pdf { pages: pdf.page_count }),
    })
}

/// Whether a page shows something, but has no text to give. A first look also suspects short and blank pages.
fn has_scan(bytes: &[u8], pdf: &PdfProcessResult, items: &[TextItem]) -> Result<bool, PdfError> {
    let pages_with = |is: fn(&TextItem) -> bool| {
        items.iter().filter(|item| is(item)).map(|item| item.page).collect::<HashSet<u32>>()
    };
    let mut shows = pages_with(|item| matches!(item.item_type, ItemType::Image));
    if !shows.is_subset(&pages_with(is_text)) {
        return Ok(true);
    }
    shows.extend(pdf.ocr_reasons_by_page.iter().map(|it| it.page));
    // These count from 0.
    let suspects: Vec<u32> = pdf
        .pages_needing_ocr
        .iter()
        .filter(|page| shows.contains(page))
        .map(|page| page - 1)
        .collect();
    Ok(!suspects.is_empty()
        && !pdf_inspector::extract_pages_markdown_mem(bytes, Some(&suspects))?
            .pages_needing_ocr
            .is_empty())
}

fn is_text(item: &TextItem) -> bool {
    matches!(item.item_type, ItemType::Text | ItemType::FormField) && !item.text.trim().is_empty()
}

/// Refuses a file with a page whose content is corrupt, which the libraries take for a shorter page.
fn check_pages(document: &Document) -> Result<(), String> {
    for (number, page) in document.get_pages() {
        let streams = document.get_page_contents(page).into_iter();
        if streams
            .filter_map(|id| document.get_object(id).and_then(Object::as_stream).ok())
            .any(is_corrupt)
        {
            return Err(super::damaged(format!("page {number} cannot be unpacked")));
        }
    }
    Ok(())
}

fn is_corrupt(stream: &Stream) -> bool {
    let filters = stream.filters().unwrap_or_default();
    let Some((&b"FlateDecode", outer)) = filters.split_last() else { return false };
    let outer: Vec<Object> = outer.iter().map(|name| Object::Name(name.to_vec())).collect();
    let packed =
        Stream::new(dictionary! {"Filter" => outer}, stream.content.clone()).get_plain_content();
    // Viewers forgive a wrong header, checksum or end, so those are not looked at.
    let packed = packed.unwrap_or_default();
    let unpacked =
        io::copy(&mut DeflateDecoder::new(packed.get(2..).unwrap_or_default()), &mut io::sink());
    unpacked.is_err_and(|error| error.kind() != io::ErrorKind::UnexpectedEof)
}

/// A line for each text that was typed onto a page afterwards.
fn notes(document: &Document) -> String {
    let mut notes = String::new();
    for (number, page) in document.get_pages() {
        for note in document.get_page_annotations(page).unwrap_or_default() {
            if note.get(b"Subtype").and_then(Object::as_name).is_ok_and(|kind| kind == b"FreeText")
                && let Ok(text) = note.get_deref(b"Contents", document).and_then(decode_text_string)
            {
                notes += &format!("\nAdded to page {number}: {text}");
            }
        }
    }
    notes
}

fn explain(error: PdfError) -> String {
    match error {
        PdfError::Encrypted => super::PASSWORD.into(),
        error => super::damaged(error),
    }
}
