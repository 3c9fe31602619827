//! The text of a web page, with a line for each paragraph and each row of a table.

use html5gum::{DefaultEmitter, StartTag, Token, Tokenizer};
use llm_batcher_base::text::Encoding;

use super::raised;

const UNSEEN: &str = "script style template svg";
const BLOCKS: &str = "address article aside blockquote br caption dd div dl dt figcaption footer form h1 h2 h3 h4 h5 h6 header \
    hr li main nav ol option p pre section table title tr ul";

#[derive(Default)]
struct Page {
    text: String,
    /// How many elements are open whose text is not shown, and how many that keep their spacing.
    unseen: usize,
    preformatted: usize,
    /// A superscript is open, and a span that is styled as a block.
    is_raised: bool,
    is_in_block_span: bool,
    /// How many cells of the open row have begun.
    cells: usize,
}

/// The older encoding that a page names in its head. Unicode needs no naming, and is often named wrongly.
pub fn charset(html: &[u8]) -> Option<&'static Encoding> {
    let head = String::from_utf8_lossy(&html[..html.len().min(1_024)]).to_lowercase();
    let name = head.split_once("charset=")?.1.trim_start_matches(['"', '\'']);
    let name = name.split(['"', '\'', ' ', '>', '/', ';']).next()?;
    Encoding::for_label_no_replacement(name.as_bytes()).filter(|it| !it.name().starts_with("UTF"))
}

pub fn text(html: &str) -> String {
    let (mut page, mut emitter) = (Page::default(), DefaultEmitter::default());
    // So that what scripts and styles hold is not taken for tags.
    emitter.naively_switch_states(true);
    for token in Tokenizer::new_with_emitter(html, emitter).flatten() {
        match token {
            Token::StartTag(tag) => {
                page.open(&tag);
                if tag.self_closing {
                    page.pass(&String::from_utf8_lossy(&tag.name), false);
                }
            }
            Token::EndTag(tag) => page.pass(&String::from_utf8_lossy(&tag.name), false),
            Token::String(text) if page.is_raised => {
                page.write(&raised(&String::from_utf8_lossy(&text)))
            }
            Token::String(text) => page.write(&String::from_utf8_lossy(&text)),
            _ => {}
        }
    }
    page.text.trim().into()
}

fn is_among(name: &str, names: &str) -> bool {
    names.split(' ').any(|it| it == name)
}

impl Page {
    fn open(&mut self, tag: &StartTag<()>) {
        let attribute =
            |name: &str| tag.attributes.get(name.as_bytes()).map(|it| String::from_utf8_lossy(it));
        let name = String::from_utf8_lossy(&tag.name);
        if name == "input" {
            let shown = match attribute("type").unwrap_or_default().to_lowercase().as_str() {
                "hidden" | "password" => "".into(),
                "checkbox" | "radio" => {
                    if attribute("checked").is_some() { "☑" } else { "☐" }.into()
                }
                _ => attribute("value").unwrap_or_default(),
            };
            return self.write(&format!(" {shown} "));
        }
        let style = attribute("style").unwrap_or_default().to_lowercase().replace(' ', "");
        let is_block_span = name == "span" && style.contains("display:block");
        self.is_in_block_span |= is_block_span;
        self.pass(if is_block_span { "div" } else { &name }, true);
    }

    /// Takes in a tag that `opens` or closes an element.
    fn pass(&mut self, name: &str, opens: bool) {
        let step = |depth: usize| if opens { depth + 1 } else { depth.saturating_sub(1) };
        match name {
            "td" | "th" if opens => {
                self.write(if self.cells > 0 { " | " } else { "" });
                self.cells += 1;
            }
            "tr" | "table" => self.cells = 0,
            "pre" => self.preformatted = step(self.preformatted),
            "sup" => self.is_raised = opens,
            "span" if !opens && std::mem::take(&mut self.is_in_block_span) => {
                return self.pass("div", false);
            }
            "del" | "s" | "strike" => self.write("~~"),
            _ if is_among(name, UNSEEN) => self.unseen = step(self.unseen),
            _ => {}
        }
        // One that was left open ends with its line or its cell.
        self.is_raised &= !is_among(name, BLOCKS) && !is_among(name, "td th");
        if is_among(name, BLOCKS) && self.cells > 0 {
            self.write(" ");
        } else if is_among(name, BLOCKS) {
            self.text.truncate(self.text.trim_end().len());
            self.text.push('\n');
        }
    }

    fn write(&mut self, text: &str) {
        for c in text.chars().take_while(|_| self.unseen == 0) {
            if !c.is_whitespace() || self.preformatted > 0 {
                self.text.push(c);
            } else if !self.text.ends_with(char::is_whitespace) {
                self.text.push(' ');
            }
        }
    }
}
