//! Reads a file as a person would: a document as its text, and a picture or a scan as itself.
//!
//! A damaged file can make a parser spin or panic, so only a template's worker may call [`read`].

mod html;
mod layout;
mod letterhead;
mod pdf;
mod signs;

use std::io::Read;
use std::path::Path;

use anydoc::{ConvertError, Format};
use llm_batcher_base::files;
use llm_batcher_base::text::{self, Encoding};
use llm_batcher_core::internal::{Content, Media};

const IMAGES: [&str; 5] = ["png", "jpg", "jpeg", "webp", "gif"];
const WEB_PAGES: [&str; 3] = ["html", "htm", "xhtml"];
/// Names that promise such a file. The older formats share theirs with text, and go by their content alone.
const OFFICE: [&str; 4] = ["docx", "odt", "pptx", "xlsx"];
const OTHERS: [&str; 10] = ["pdf", "md", "doc", "docm", "rtf", "ppt", "odp", "epub", "xls", "ods"];
/// How much of a text is looked at, to warn of its encoding.
const SNIFFED_BYTES: u64 = 1 << 20;

const PASSWORD: &str = "is encrypted; save a copy without its password";
const NO_TEXT: &str = "holds no text; if it has only pictures, save it as a PDF";

/// Whether the name of `file` is that of a document or a picture.
pub fn is_document(file: &Path) -> bool {
    [&IMAGES[..], &WEB_PAGES, &OFFICE, &OTHERS].concat().contains(&extension(file).as_str())
}

/// A warning, if the encoding of some of these `texts` will be guessed.
pub fn guessed_encodings<'a>(texts: impl Iterator<Item = &'a Path>) -> Option<String> {
    let guess = |file: &Path| {
        let mut head = Vec::new();
        files::open(file).and_then(|it| it.take(SNIFFED_BYTES).read_to_end(&mut head)).ok()?;
        let (_, encoding) =
            text::decode_as(&head, None).ok().filter(|_| own_encoding(file, &head).is_none())?;
        Some(encoding.name()).filter(|name| !name.starts_with("UTF"))
    };
    let is_text =
        |file: &&Path| !is_document(file) || WEB_PAGES.contains(&extension(file).as_str());
    let mut guesses =
        texts.filter(is_text).filter_map(|file| Some((file.file_name()?, guess(file)?)));
    let (file, encoding) = guesses.next()?;
    let others = match guesses.count() {
        0 => String::new(),
        more => format!(", and {more} more are guessed too"),
    };
    Some(format!(
        "{} is not Unicode, and is read as {encoding}{others}; if letters come out wrong, state the encoding with \
         --encoding (`encoding`)",
        file.display()
    ))
}

/// `encoding` is that of texts that are not Unicode. An error completes a sentence that starts with the file's `path`.
pub fn read(
    path: &str,
    bytes: &[u8],
    encoding: Option<&'static Encoding>,
) -> Result<Content, String> {
    let extension = extension(path.as_ref());
    let is_named = |extensions: &[&str]| extensions.contains(&extension.as_str());
    if let Some(image) = Media::of_image(bytes) {
        return Ok(Content::Media(image));
    }
    if bytes.starts_with(b"%PDF-") || is_named(&["pdf"]) {
        return pdf::read(bytes);
    }
    // Any text that mentions a PDF's signature passes for one there.
    let found = Format::from_bytes(bytes).filter(|format| *format != Format::Pdf);
    if let Some(format) = found.or(Format::from_extension(&extension).filter(|_| is_named(&OFFICE)))
    {
        return read_office(bytes, format).map(Content::Text);
    }
    if is_named(&IMAGES) {
        return Err(damaged("it is no PNG, JPEG, WebP or GIF"));
    }
    // A folder may have texts in UTF-8 beside the others.
    let is_needed =
        |it: &&'static Encoding| !it.is_ascii_compatible() || str::from_utf8(bytes).is_err();
    let stated = encoding.or(own_encoding(path.as_ref(), bytes)).filter(is_needed);
    let (text, _) = text::decode_as(bytes, stated)
        .map_err(|error| format!("is no document or picture of a known kind, and its {error}"))?;
    Ok(Content::Text(if is_named(&WEB_PAGES) { html::text(&text) } else { text.into() }))
}

fn own_encoding(file: &Path, bytes: &[u8]) -> Option<&'static Encoding> {
    html::charset(bytes).filter(|_| WEB_PAGES.contains(&extension(file).as_str()))
}

fn read_office(bytes: &[u8], format: Format) -> Result<String, String> {
    // If it is damaged, `anydoc` says how.
    let spelt_out = (format == Format::Docx).then(|| signs::spelt_out(bytes).ok()).flatten();
    let bytes = spelt_out.as_deref().unwrap_or(bytes);
    let body = anydoc::to_markdown_bytes(bytes, format).map_err(|error| match error {
        ConvertError::Encrypted => PASSWORD.into(),
        ConvertError::ResourceLimit { detail, .. } => {
            format!("is too large once it is unpacked ({detail}); split it")
        }
        error => damaged(error),
    })?;
    if body.trim().is_empty() {
        return Err(NO_TEXT.into());
    }
    let margin =
        |kind| if format == Format::Docx { letterhead::text(bytes, kind) } else { String::new() };
    Ok([margin("header"), body, margin("footer")].join("\n").trim().into())
}

/// A superscript's text, with digits that cannot be taken for part of the number before them.
fn raised(text: &str) -> String {
    let raise = |c: char| c.to_digit(10).and_then(|digit| "⁰¹²³⁴⁵⁶⁷⁸⁹".chars().nth(digit as usize));
    text.chars().map(|c| raise(c).unwrap_or(c)).collect()
}

fn damaged(cause: impl ToString) -> String {
    format!("is damaged ({}); save it again", text::excerpt(&cause.to_string(), 200))
}

fn extension(file: &Path) -> String {
    file.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
