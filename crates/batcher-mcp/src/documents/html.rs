//! The text of a web page, with a line for each paragraph and each row of a table.

use html5gum::{DefaultEmitter, StartTag, Token, Tokenizer};
use llm_batcher_base::text::Encoding;

use super::raised;

const UNSEEN: &str = "script style template svg";
const BLOCKS: &str = "address article aside blockquote br caption dd div dl dt figcaption footer form h1 h2 h3 h4 h5 h6 header \
    hr li main nav ol option p pre section table title tr ul";
/// Elements that a style often hides or makes a block. Unlike many others, they cannot be left unclosed.
const BOXES: &str = "div span";

#[derive(Default)]
struct Page {
    text: String,
    /// How many elements are open whose text is not shown, that keep their spacing, and that are superscripts.
    unseen: usize,
    preformatted: usize,
    raised: usize,
    /// For each open box, the element that it behaves as.
    boxes: Vec<&'static str>,
    /// How many cells of the open row have begun.
    cells: usize,
}

/// The encoding that a page names in its head.
pub fn charset(html: &[u8]) -> Option<&'static Encoding> {
    let head = String::from_utf8_lossy(&html[..html.len().min(1_024)]).to_lowercase();
    let name = head.split_once("charset=")?.1.trim_start_matches(['"', '\'']);
    Encoding::for_label_no_replacement(
        name.split(['"', '\'', ' ', '>', '/', ';']).next()?.as_bytes(),
    )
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
                    page.close(&String::from_utf8_lossy(&tag.name));
                }
            }
            Token::EndTag(tag) => page.close(&String::from_utf8_lossy(&tag.name)),
            Token::String(text) if page.raised > 0 => {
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
        if !is_among(&name, BOXES) {
            return self.pass(&name, true);
        }
        let style = attribute("style").unwrap_or_default().to_lowercase().replace(' ', "");
        let behaves_as = if attribute("hidden").is_some() || style.contains("display:none") {
            "template"
        } else if name == "div" || style.contains("display:block") {
            "div"
        } else {
            "span"
        };
        self.boxes.push(behaves_as);
        self.pass(behaves_as, true);
    }

    fn close(&mut self, name: &str) {
        let behaved_as = is_among(name, BOXES).then(|| self.boxes.pop()).flatten();
        self.pass(behaved_as.unwrap_or(name), false);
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
            "sup" => self.raised = step(self.raised),
            "del" | "s" | "strike" => self.write("~~"),
            _ if is_among(name, UNSEEN) => self.unseen = step(self.unseen),
            _ => {}
        }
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
