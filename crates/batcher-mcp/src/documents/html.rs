//! The text of a web page, with a line for each paragraph and each row of a table.

use html5gum::{DefaultEmitter, Token, Tokenizer};

const UNSEEN: &str = "script style template svg";
const BLOCKS: &str = "address article aside blockquote br caption dd div dl dt figcaption footer form h1 h2 h3 h4 h5 h6 header \
    hr li main nav ol option p pre section table title tr ul";

#[derive(Default)]
struct Page {
    text: String,
    /// How many elements are open whose text is not shown, and how many that keep their spacing.
    unseen: usize,
    preformatted: usize,
    /// How many cells of the open row have begun.
    cells: usize,
}

pub fn text(html: &str) -> String {
    let (mut page, mut emitter) = (Page::default(), DefaultEmitter::default());
    // So that what scripts and styles hold is not taken for tags.
    emitter.naively_switch_states(true);
    for token in Tokenizer::new_with_emitter(html, emitter).flatten() {
        match token {
            Token::StartTag(tag) => {
                let name = String::from_utf8_lossy(&tag.name);
                page.pass(&name, true);
                if tag.self_closing {
                    page.pass(&name, false);
                }
            }
            Token::EndTag(tag) => page.pass(&String::from_utf8_lossy(&tag.name), false),
            Token::String(text) if page.unseen == 0 => page.write(&String::from_utf8_lossy(&text)),
            _ => {}
        }
    }
    page.text.trim().into()
}

impl Page {
    /// Takes in a tag that `opens` or closes an element.
    fn pass(&mut self, name: &str, opens: bool) {
        let is_among = |names: &str| names.split(' ').any(|it| it == name);
        let step = |depth: usize| if opens { depth + 1 } else { depth.saturating_sub(1) };
        match name {
            "td" | "th" if opens => {
                self.write(if self.cells > 0 { " | " } else { "" });
                self.cells += 1;
            }
            "tr" | "table" => self.cells = 0,
            "pre" => self.preformatted = step(self.preformatted),
            _ if is_among(UNSEEN) => self.unseen = step(self.unseen),
            _ => {}
        }
        if is_among(BLOCKS) && self.cells > 0 {
            self.write(" ");
        } else if is_among(BLOCKS) {
            self.text.truncate(self.text.trim_end().len());
            self.text.push('\n');
        }
    }

    fn write(&mut self, text: &str) {
        for c in text.chars() {
            if !c.is_whitespace() || self.preformatted > 0 {
                self.text.push(c);
            } else if !self.text.ends_with(char::is_whitespace) {
                self.text.push(' ');
            }
        }
    }
}
