//! The reply as one JSON object keyed by task ID, for providers that can enforce a schema.

use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

use super::constraint::{Constraint, unfenced};
use super::scanner::{Element, Scan};

/// The key of a lone task's answer, where that is not an object itself.
pub const LONE_KEY: &str = "answer";

/// What `reply` holds under each of `ids`, in the form that the judge takes. `None` if it is not
/// a JSON object at all. `whole` means that it stopped normally.
pub fn scan(reply: &str, ids: &[String], constraint: &Constraint, whole: bool) -> Option<Scan> {
    let json = Some(unfenced(reply)).filter(|json| json.starts_with('{'))?;
    let mut pairs = Vec::new();
    let mut reader = serde_json::Deserializer::from_str(json);
    if let Err(error) = reader.deserialize_map(Pairs(&mut pairs)).and_then(|()| reader.end()) {
        if whole || !error.is_eof() {
            // Malformed JSON can end a value early, and nothing shows which.
            pairs.clear();
        }
        // A number that was cut off is still a number.
        pairs.pop_if(|(_, value)| value.get().ends_with(|c: char| c.is_ascii_digit()));
    }
    let text = |value: &RawValue| match constraint {
        Constraint::Choices(_) => {
            serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned())
        }
        _ => value.get().to_owned(),
    };
    let under = |id: &String| {
        let found = pairs.iter().filter(|(key, _)| key.trim().eq_ignore_ascii_case(id));
        found.map(|(_, value)| Element::whole(&text(value))).collect()
    };
    Some(Scan { elements: ids.iter().map(under).collect(), trailed: None })
}

/// Keeps repeated keys, and what came before an error; a map would keep neither.
struct Pairs<'a, 'de>(&'a mut Vec<(String, &'de RawValue)>);

impl<'de> Visitor<'de> for Pairs<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(pair) = map.next_entry()? {
            self.0.push(pair);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consolidation::judge::Doubt::{self, *};
    use crate::consolidation::judge::judge;

    #[track_caller]
    fn check(reply: &str, whole: bool, expected: [Result<&str, Doubt>; 2]) {
        let scan =
            scan(reply, &["a".into(), "b".into()], &Constraint::Choices(vec![]), whole).unwrap();
        assert_eq!(judge(&scan, whole), expected.map(|verdict| verdict.map(String::from)));
    }

    #[test]
    fn a_keyed_reply_is_judged_like_a_tagged_one() {
        check("```json\n{\"b\": 2, \"A\": \"x\", \"c\": 0}\n```", true, [Ok("x"), Ok("2")]);
        check(r#"{"a": "x", "a": "y", "b": "z"}"#, true, [Err(Conflicting), Ok("z")]);
        check(r#"{"a": "x"}"#, true, [Err(Shifted), Err(Missing)]);
        check(r#"{"a": "x", "b": 12"#, false, [Ok("x"), Err(Missing)]);
        check(r#"{"a": "x", "b": "say "no""}"#, true, [Err(Missing), Err(Missing)]);
        check(r#"{"a": "say "no"", "b"#, false, [Err(Missing), Err(Missing)]);
        check(
            r#"{"a": "x", "b": "y"} No: {"a": "y", "b": "x"}"#,
            true,
            [Err(Missing), Err(Missing)],
        );
    }
}
