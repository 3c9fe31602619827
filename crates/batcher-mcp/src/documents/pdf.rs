//! A PDF as the lines that a person sees; or as itself, if its text would not be all of it.
//!
//! The library's own Markdown is not used. It takes a total under a heading for a page number, and merges a table's rows.

use std::collections::HashSet;

use llm_batcher_core::internal::{Content, Media};
use pdf_inspector::extractor::{ItemType, TextLine, group_into_lines_preserving_all_text};
use pdf_inspector::{
    DetectionConfig, PdfError, PdfOptions, PdfProcessResult, ScanStrategy, TextItem,
};

pub fn read(bytes: &[u8]) -> Result<Content, String> {
    // By default it looks at only eight pages.
    let detection = DetectionConfig { strategy: ScanStrategy::Full, ..DetectionConfig::default() };
    let options = PdfOptions { detection, ..PdfOptions::default() };
    let pdf = pdf_inspector::process_pdf_mem_with_options(bytes, options).map_err(explain)?;
    if pdf.page_count == 0 {
        return Err(super::damaged("it has no pages"));
    }
    let items = pdf_inspector::extract_text_with_positions_mem(bytes).map_err(explain)?;
    let is_whole = !pdf.has_encoding_issues && !has_scan(bytes, &pdf, &items).map_err(explain)?;
    Ok(match text(items) {
        text if is_whole && !text.is_empty() => Content::Text(text),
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

/// A line for each baseline, with a bar at each wide gap, so that the rows of a table stay rows.
fn text(mut items: Vec<TextItem>) -> String {
    items.retain(is_text);
    items.sort_by(|a, b| a.page.cmp(&b.page).then(b.y.total_cmp(&a.y)));
    let is_level =
        |a: &TextItem, b: &TextItem| a.page == b.page && a.y - b.y <= a.height.min(b.height) / 2.0;
    let is_close = |a: &TextItem, b: &TextItem| b.x - (a.x + a.width) < a.height.max(b.height);
    let line = |items: &mut [TextItem]| {
        items.sort_by(|a, b| a.x.total_cmp(&b.x));
        items.chunk_by(is_close).map(cell).collect::<Vec<_>>().join(" | ")
    };
    items.chunk_by_mut(is_level).map(line).collect::<Vec<_>>().join("\n")
}

/// The library knows where spaces belong, and which scripts run from the right.
fn cell(items: &[TextItem]) -> String {
    let lines = group_into_lines_preserving_all_text(items.to_vec());
    lines.iter().map(TextLine::text).collect::<Vec<_>>().join(" ").trim().into()
}

fn explain(error: PdfError) -> String {
    match error {
        PdfError::Encrypted => super::PASSWORD.into(),
        error => super::damaged(error),
    }
}
