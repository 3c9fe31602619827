//! Recognises the few tags that mean something in a reply. All else is text.

use quick_xml::events::attributes::Attributes;

/// Longer than any tag of ours. It bounds what is held back, which keeps scanning linear.
const LONGEST: usize = 256;

pub const REASONING: [&str; 3] = ["think", "thinking", "thought"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Name {
    Response,
    Task,
    Reasoning,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tag<'a> {
    pub name: Name,
    pub closing: bool,
    attributes: &'a str,
    pub length: usize,
}

#[derive(Debug, PartialEq)]
pub enum Sight<'a> {
    Tag(Tag<'a>),
    /// Only more text can tell.
    Partial,
    Text,
}

impl Tag<'_> {
    pub fn is_empty_element(&self) -> bool {
        self.attributes.ends_with('/')
    }

    pub fn id(&self) -> Option<String> {
        let mut attributes = Attributes::html(self.attributes.trim_end_matches('/'), 0);
        let id = attributes
            .find_map(|found| found.ok().filter(|a| a.key.0.eq_ignore_ascii_case("id")))?;
        Some(id.value.trim_matches(|c: char| !c.is_alphanumeric()).to_ascii_lowercase())
    }
}

/// What `text`, which starts with `<`, begins with.
pub fn sight(text: &str) -> Sight<'_> {
    let closing = text[1..].starts_with('/');
    let start = 1 + usize::from(closing);
    let bytes = &text.as_bytes()[..text.len().min(LONGEST)];
    let letters = bytes[start..].iter().take_while(|b| b.is_ascii_alphabetic()).count();
    let word = &text[start..start + letters];

    let reasoning = REASONING.map(|spelling| (spelling, Name::Reasoning));
    let mut names =
        [("response", Name::Response), ("task", Name::Task)].into_iter().chain(reasoning);
    let Some(next) = bytes.get(start + letters) else {
        let begins =
            |name: &str| name.get(..letters).is_some_and(|head| head.eq_ignore_ascii_case(word));
        return if names.any(|(name, _)| begins(name)) { Sight::Partial } else { Sight::Text };
    };
    let Some((_, name)) = names.find(|(name, _)| name.eq_ignore_ascii_case(word)) else {
        return Sight::Text;
    };
    if !(next.is_ascii_whitespace() || matches!(next, b'>' | b'/')) {
        return Sight::Text;
    }
    let rest = start + letters;
    match memchr::memchr2(b'>', b'<', &bytes[rest..]).map(|at| rest + at) {
        Some(end) if bytes[end] == b'>' => {
            Sight::Tag(Tag { name, closing, attributes: text[rest..end].trim(), length: end + 1 })
        }
        None if bytes.len() < LONGEST => Sight::Partial,
        _ => Sight::Text,
    }
}

/// Whether `text` holds even the start of one of the envelope's tags.
pub fn mentions_envelope(text: &str) -> bool {
    text.split('<').skip(1).any(|after| {
        let after = after.strip_prefix('/').unwrap_or(after);
        let word = after.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-').next();
        word.is_some_and(|word| {
            ["task", "response"].iter().any(|name| name.eq_ignore_ascii_case(word))
        })
    })
}
