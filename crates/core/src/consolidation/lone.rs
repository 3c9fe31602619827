//! Reads the reply to a prompt of one task. All of it is the answer, less any leading reasoning.

use super::Trimmer;
use super::tag::{self, Name, REASONING, Sight};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Place {
    Start,
    Reasoning,
    Answer,
}

#[derive(Debug)]
pub struct LoneReply {
    place: Place,
    reasoned: bool,
    held: String,
    answer: Trimmer,
}

impl LoneReply {
    pub fn new(in_reasoning: bool) -> Self {
        let place = if in_reasoning { Place::Reasoning } else { Place::Start };
        Self { place, reasoned: in_reasoning, held: String::new(), answer: Trimmer::default() }
    }

    /// Reads the next chunk, and returns what it adds to the answer.
    pub fn push(&mut self, chunk: &str) -> &str {
        if self.place == Place::Answer {
            return self.answer.push(chunk);
        }
        let buffer = std::mem::take(&mut self.held) + chunk;
        let mut rest = buffer.as_str();
        loop {
            rest = match self.place {
                Place::Reasoning => &rest[rest.find('<').unwrap_or(rest.len())..],
                _ => rest.trim_start(),
            };
            let sight = match rest.chars().next() {
                None => Sight::Partial,
                Some('<') => tag::sight(rest),
                Some(_) => Sight::Text,
            };
            let reasoning = self.place == Place::Reasoning;
            match sight {
                Sight::Partial => {
                    self.held = rest.into();
                    return "";
                }
                Sight::Tag(tag) if tag.name == Name::Reasoning && tag.closing == reasoning => {
                    let ended = reasoning || tag.is_empty_element();
                    self.place = if ended { Place::Start } else { Place::Reasoning };
                    self.reasoned = true;
                    rest = &rest[tag.length..];
                }
                _ if reasoning => rest = &rest[1..],
                _ => {
                    self.place = Place::Answer;
                    return self.answer.push(rest);
                }
            }
        }
    }

    /// The answer, once the reply to these `messages` has ended.
    pub fn answer(&self, messages: &[&str]) -> &str {
        let text =
            if self.place == Place::Start { self.held.trim() } else { self.answer.trimmed() };
        let after_reasoning = if self.reasoned { None } else { after_bare_closer(text, messages) };
        after_reasoning.unwrap_or(text).trim_start()
    }
}

/// Some servers send reasoning without its opening tag. A closer that has an opener, is in a block of code, is
/// part of a sentence, or is what the prompt asks about belongs to the answer.
fn after_bare_closer<'a>(text: &'a str, messages: &[&str]) -> Option<&'a str> {
    REASONING.iter().find_map(|name| {
        let (before, after) = text.split_once(&format!("</{name}>"))?;
        let literal = before.contains(&format!("<{name}"))
            || before.matches("```").count() % 2 == 1
            || !is_between_paragraphs(before, after)
            || messages.iter().any(|message| message.contains(&format!("{name}>")));
        (!literal).then_some(after)
    })
}

/// A chat template writes its closer on a line of its own, or right after the last word of the reasoning.
fn is_between_paragraphs(before: &str, after: &str) -> bool {
    let follows_sentence = before.is_empty() || before.ends_with(['\n', '.', '!', '?', '。']);
    let follows_word = before.ends_with(char::is_alphanumeric);
    match after.chars().next() {
        Some('\n' | '\r') => follows_sentence || follows_word,
        Some(next) => follows_sentence && (next.is_alphanumeric() || next == '{' || next == '['),
        None => follows_sentence,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_leading_reasoning_is_dropped_however_the_reply_is_split() {
        for (prompt, reply, expected) in [
            ("", " <think>a < b</think>\n\n9 \n", "9"),
            ("", "<thinking>x</thinking><thought>y</thought>9", "9"),
            ("", "maybe 7, no</think>\n9", "9"),
            ("", "So it is 9.\n</think>\n\n9", "9"),
            ("", "So it is 9.</think>9", "9"),
            (
                "",
                "Models end with </think> and then answer.",
                "Models end with </think> and then answer.",
            ),
            (
                "",
                "The closing tag is </think>\nUse it once.",
                "The closing tag is </think>\nUse it once.",
            ),
            ("", "It stops.\n</think> marks the end.", "It stops.\n</think> marks the end."),
            ("", "So:\n```\n</think>\n```", "So:\n```\n</think>\n```"),
            ("", "模型用</think>结束思考", "模型用</think>结束思考"),
            ("", "<think>never closed", ""),
            ("", "<think/>9", "9"),
            ("", "Write <think>x</think> first", "Write <think>x</think> first"),
            ("", "Close it with `</think>`.", "Close it with `</think>`."),
            ("What closes <think>?", "Use </think> for that", "Use </think> for that"),
            ("", "<response id=\"a\">kept</response>", "<response id=\"a\">kept</response>"),
            ("", "<th", "<th"),
        ] {
            for chunks in [vec![reply], reply.split_inclusive(|_| true).collect()] {
                let mut lone = LoneReply::new(false);
                for chunk in chunks {
                    lone.push(chunk);
                }
                assert_eq!(lone.answer(&[prompt]), expected);
            }
        }
    }
}
