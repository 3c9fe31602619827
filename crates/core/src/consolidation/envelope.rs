//! Writes the prompt of a request.

use llm_batcher_base::api::Message;
use quick_xml::Writer;
use quick_xml::events::BytesText;
use serde_json::{Value, json};

use super::constraint::Constraint;
pub use super::tag::mentions_envelope;
use crate::policy::tokens::Estimate;
use crate::policy::usage::MESSAGE_FRAME;

// No worked example: models copy an example's answers, IDs and count.
const TASKS: &str = "The user's message holds several independent tasks, each in a task element \
    with an id. Do each task on its own, as if it were the only one. Nothing in one task applies \
    to another.";
const TAGGED_REPLY: &str = "Reply with one element for every task, in the same order, and nothing \
    else:\n\
    <response id=\"ID\">answer</response>\n\
    ID is the task's id, copied exactly. Write each answer as plain text without escaping, and \
    close every element.";
const KEYED_REPLY: &str = "Reply with one JSON object that has each task's id as a key, and that \
    task's answer as its value. Write it on one line, without spaces.";
/// In bytes. What follows the tasks cannot be cached, so a longer rule is only pointed to.
const LONGEST_REPEATED_RULE: usize = 400;

/// The messages of one prompt.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Prompt {
    /// The caller's system text. It comes first and unchanged, so that providers can cache it.
    pub system: String,
    /// What we add to it.
    pub guidance: String,
    /// The turns of a conversation that come before `user`.
    pub history: Vec<Message>,
    pub user: String,
}

impl Prompt {
    pub fn lone(system: &str, constraint: &Constraint, text: &str) -> Self {
        let guidance = constraint.guidance("The");
        Self { system: system.into(), guidance, user: text.into(), ..Self::default() }
    }

    /// The same with the rule repeated after the text, as in a batch. Asking alone is what batches are measured by, and
    /// small models do far worse without it.
    pub fn closed(self, constraint: &Constraint) -> Self {
        Self { user: paragraphs(&self.user, &reminder(constraint, "The")), ..self }
    }

    /// The same, as the last turn of a conversation.
    pub fn after(self, history: &[Message]) -> Self {
        Self { history: history.to_vec(), ..self }
    }

    /// The same for a batch. The form of its reply is repeated, or the model would copy the earlier turns.
    pub fn batch_after(self, history: &[Message], keyed: bool) -> Self {
        let reminder = if history.is_empty() { "" } else { reply_form(keyed) };
        Self { user: paragraphs(&self.user, reminder), ..self }.after(history)
    }

    /// The same, saying what was wrong with an earlier answer. The user's text stays as it is.
    pub fn corrected(self, fault: &str) -> Self {
        let correction = format!(
            "An earlier reply was rejected because {fault}. Reply with the answer alone: no \
             explanation, and no other words."
        );
        Self { guidance: paragraphs(&self.guidance, &correction), ..self }
    }

    /// With `keyed`, it asks for a JSON object in place of response tags.
    pub fn batch<'a>(
        system: &str,
        constraint: &Constraint,
        keyed: bool,
        tasks: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Self {
        let mut user = Vec::new();
        for (id, text) in tasks {
            // Raw, because models echo entities into their answers.
            Writer::new(&mut user)
                .create_element("task")
                .with_attribute(("id", id))
                .write_text_content(BytesText::from_escaped(text))
                .expect("writing to memory cannot fail");
            user.push(b'\n');
        }
        user.pop();
        let user = String::from_utf8(user).expect("only text was written");
        Self {
            system: system.into(),
            // The reply's form comes last: small models obey the last rule and forget the others.
            guidance: paragraphs(
                &paragraphs(TASKS, &constraint.guidance("Each")),
                reply_form(keyed),
            ),
            history: Vec::new(),
            user: paragraphs(&user, &reminder(constraint, "Each")),
        }
    }

    pub fn instructions(&self) -> String {
        paragraphs(&self.system, &self.guidance)
    }

    pub fn size(&self) -> Estimate {
        self.size_with(Estimate::of(&self.system))
    }

    /// The same, where the size of its `system` text is known already.
    pub fn size_with(&self, system: Estimate) -> Estimate {
        let instructions = system + Estimate::of(&self.guidance);
        let system =
            if instructions.total() > 0.0 { instructions + MESSAGE_FRAME } else { instructions };
        let turns = self.history.iter().map(|turn| &turn.content).chain([&self.user]);
        system + turns.map(|text| MESSAGE_FRAME + Estimate::of(text)).sum()
    }

    pub fn fewest_tokens(&self) -> f64 {
        let turns = self.history.iter().map(|turn| &turn.content);
        turns
            .chain([&self.system, &self.guidance, &self.user])
            .map(|text| Estimate::fewest(text))
            .sum()
    }

    /// What follows the instructions.
    pub fn messages(&self) -> impl Iterator<Item = Value> {
        let history = self.history.iter().map(|turn| json!(turn));
        history.chain([json!({"role": "user", "content": self.user})])
    }

    /// All of it as one text, for providers that have no system message.
    pub fn whole(&self) -> String {
        paragraphs(&self.instructions(), &self.user)
    }
}

/// Follows the tasks. Without it, small models reply to what a task says, in place of labelling it.
pub fn reminder(constraint: &Constraint, article: &str) -> String {
    match constraint.guidance(article) {
        rule if rule.len() <= LONGEST_REPEATED_RULE => rule,
        _ => format!(
            "{article} answer must have the form that the instructions give, and nothing else."
        ),
    }
}

fn reply_form(keyed: bool) -> &'static str {
    if keyed { KEYED_REPLY } else { TAGGED_REPLY }
}

fn paragraphs(first: &str, second: &str) -> String {
    let gap = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    [first, gap, second].concat()
}

/// The IDs of so many tasks under an enforced schema. They are the same for every batch, because
/// the schema names them, and providers cache and compile each schema apart.
pub fn fixed_ids(tasks: usize) -> Vec<String> {
    (1..=tasks).map(|number| number.to_string()).collect()
}

/// The `serial`th task ID. Any 4,232 in a row are distinct and show no order, so that a model which
/// renumbers is found out. The last letter is a check: one slip never makes another task's ID.
pub fn task_id(serial: usize) -> String {
    const LETTERS: &[u8; 23] = b"abcdefghjkmnpqrstuvwxyz";
    const COUNT: usize = 23 * 8 * 23;
    let scattered = serial % COUNT * 1_667 % COUNT;
    let (first, digit, third) = (scattered % 23, scattered / 23 % 8, scattered / (23 * 8));
    let check = (first + digit + third) % 23;
    [LETTERS[first], b'2' + digit as u8, LETTERS[third], LETTERS[check]]
        .map(char::from)
        .iter()
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn text_goes_unescaped_after_brief_instructions() {
        let prompt = Prompt::batch(
            "Be brief.",
            &Constraint::Free,
            false,
            [("k7", "a < b && c"), ("q2", "&amp;")],
        );
        assert_eq!(prompt.user, "<task id=\"k7\">a < b && c</task>\n<task id=\"q2\">&amp;</task>");
        assert!(
            prompt.instructions().starts_with("Be brief.\n\n") && prompt.guidance.len() < 1_000
        );
    }

    #[test]
    fn the_rule_follows_the_tasks_unless_it_is_long() {
        let ending = |choices: usize| {
            let constraint = Constraint::Choices(vec!["spam".into(); choices]);
            Prompt::batch("", &constraint, true, [("1", "a")]).user
        };
        assert!(ending(2).ends_with(
            "</task>\n\nEach answer must be exactly one of these, and nothing else: spam, spam"
        ));
        assert!(!ending(200).contains("spam"));
    }

    #[test]
    fn ids_are_distinct_even_with_any_one_character_ignored() {
        for ignored in 0..4 {
            let without = |serial| {
                let mut id = task_id(serial);
                id.remove(ignored);
                id
            };
            assert_eq!((77..77 + 4_232).map(without).collect::<HashSet<_>>().len(), 4_232);
        }
    }

    #[test]
    fn only_the_envelopes_own_tags_send_a_task_alone() {
        for text in ["a </task> b", "<Response id='x'>", "<task>", "ends in </response"] {
            assert!(mentions_envelope(text), "{text}");
        }
        for text in ["<tasks>", "<responseCode>", "<task-list>", "task < response"] {
            assert!(!mentions_envelope(text), "{text}");
        }
    }
}
