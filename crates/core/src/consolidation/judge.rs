//! Decides which answers of a finished reply can be trusted. Doubt means a retry, never a guess.

use super::scanner::{Element, Scan};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Doubt {
    #[error("the model's reply held no answer for this task")]
    Missing,
    #[error("the model gave this task two different answers")]
    Conflicting,
    #[error("the answer held a closing tag, so its end is uncertain")]
    StrayTag,
    #[error("the answer was never closed")]
    Unclosed,
    #[error("the model skipped the last task, so the other answers may have shifted")]
    Shifted,
}

/// Each task's answer, or the reason not to believe it. `whole` means the reply stopped normally.
pub fn judge(scan: &Scan, whole: bool) -> Vec<Result<String, Doubt>> {
    let shifted = whole && scan.elements.last().is_some_and(Vec::is_empty);
    let verdict = |(task, elements): (usize, &Vec<Element>)| {
        let answer = answer(elements)?;
        if shifted {
            return Err(Doubt::Shifted);
        }
        // The tag that closed it may have been its own text, with the real one yet to come.
        if !whole && scan.trailed == Some(task) {
            return Err(Doubt::Unclosed);
        }
        Ok(answer.to_owned())
    };
    scan.elements.iter().enumerate().map(verdict).collect()
}

fn answer(elements: &[Element]) -> Result<&str, Doubt> {
    if elements.iter().any(|element| element.stray_closer) {
        return Err(Doubt::StrayTag);
    }
    if elements.iter().any(|element| !element.closed) {
        return Err(Doubt::Unclosed);
    }
    let mut texts = elements.iter().map(Element::text).filter(|text| !text.is_empty());
    let first = texts.next().ok_or(Doubt::Missing)?;
    if texts.all(|text| text == first) { Ok(first) } else { Err(Doubt::Conflicting) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Doubt::*;
    use super::*;
    use crate::consolidation::envelope::mentions_envelope;
    use crate::consolidation::scanner::Scanner;

    type Verdicts = Vec<Result<String, Doubt>>;

    /// The verdicts on tasks `a` and `b`, and the deltas of each.
    fn read<'a>(chunks: impl IntoIterator<Item = &'a str>, whole: bool) -> (Verdicts, [String; 2]) {
        let mut scanner = Scanner::new(&["a".into(), "b".into()], false);
        let mut deltas = [String::new(), String::new()];
        for chunk in chunks {
            scanner.push(chunk, &mut |task, text| deltas[task].push_str(text));
        }
        (judge(scanner.scan(), whole), deltas)
    }

    fn characters(text: &str) -> impl Iterator<Item = &str> {
        text.split_inclusive(|_| true)
    }

    /// `[a`, `[b` and `]` stand for the response tags.
    #[track_caller]
    fn check(reply: &str, whole: bool, expected: [Result<&str, Doubt>; 2]) {
        let reply = reply
            .replace("[a", "<response id=\"a\">")
            .replace("[b", "<response id=\"b\">")
            .replace(']', "</response>");
        let expected = expected.map(|verdict| verdict.map(String::from));
        assert_eq!(read([reply.as_str()], whole).0, expected);
        assert_eq!(read(characters(&reply), whole).0, expected);
    }

    #[test]
    fn bodies_are_raw_text_and_the_rest_is_ignored() {
        check(
            "Sure!\n```xml\n[ax<3 && y>1]\n[b\n&amp; <b>hi</b> ]```",
            true,
            [Ok("x<3 && y>1"), Ok("&amp; <b>hi</b>")],
        );
        check(
            "<Response encoding=\"utf-8\" id='A'>1</RESPONSE ><response id=b>2]",
            true,
            [Ok("1"), Ok("2")],
        );
        check("<response id=\"ID\">answer][b2][a1]", true, [Ok("1"), Ok("2")]);
        check("<task id=\"a\">q</task>[a1]<task id=\"b\">q</task>[b2]", true, [Ok("1"), Ok("2")]);
    }

    #[test]
    fn an_answer_is_never_cut_at_a_tag_of_its_own() {
        check("[aEnd with ] like so.][bok]", true, [Err(StrayTag), Ok("ok")]);
        check("[aUse <response>x] here][bok]", true, [Err(Unclosed), Ok("ok")]);
        check("[ared</task>\n[bblue]", true, [Err(StrayTag), Ok("blue")]);
        check("[aEnd with ] like", false, [Err(Unclosed), Err(Missing)]);
    }

    #[test]
    fn reasoning_is_no_answer() {
        check(
            "<think>try [a7]</think>[a9][b<think>x</think>]",
            true,
            [Ok("9"), Ok("<think>x</think>")],
        );
        check("maybe [a7] no</think>[a9][b1]", true, [Ok("9"), Ok("1")]);
        check("<thought>[a7][b1]", false, [Err(Missing), Err(Missing)]);
    }

    #[test]
    fn repeats_must_agree() {
        check("[a][aHola][bx][bx]", true, [Ok("Hola"), Ok("x")]);
        check("[a1][a2]<response id=\"b\"/>", true, [Err(Conflicting), Err(Missing)]);
    }

    #[test]
    fn a_cut_off_reply_keeps_its_closed_answers() {
        check("[a1][b2</resp", false, [Ok("1"), Err(Unclosed)]);
        check("[a1]\n<respon", false, [Ok("1"), Err(Missing)]);
    }

    #[test]
    fn a_missing_last_answer_casts_doubt_on_all() {
        check("[aSalut.]", true, [Err(Shifted), Err(Missing)]);
        check("[bSave]", true, [Err(Missing), Ok("Save")]);
        check("Both are positive.", true, [Err(Missing), Err(Missing)]);
    }

    /// A quadratic scanner would take hours over these.
    #[test]
    fn a_megabyte_a_character_at_a_time_is_read_in_linear_time() {
        for filler in ["x", " ", "<", "<think "] {
            let body = format!("x{}x", filler.repeat((1 << 20) / filler.len()));
            let reply = format!("<response id=\"b\">{body}</response>");
            assert_eq!(read(characters(&reply), true).0[1].as_ref(), Ok(&body));
        }
    }

    fn fragments() -> impl Strategy<Value = String> {
        let pieces = vec![
            "<response id=\"a\">",
            "<response id='b'>",
            "<response id=c>",
            "</response>",
            "</task>",
            "<task id=\"a\">",
            "<think>",
            "</think>",
            "<",
            "</",
            "<resp",
            "onse ",
            ">",
            "/>",
            " ",
            "\n",
            "x",
            "é",
            "日本",
            "\"",
        ];
        prop::collection::vec(prop::sample::select(pieces), 0..40)
            .prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #[test]
        fn any_split_gives_the_same_outcome(reply in fragments(), cuts: Vec<bool>, whole: bool) {
            let mut cuts = cuts.into_iter().cycle();
            let chunks: Vec<&str> = reply.split_inclusive(|_| cuts.next().unwrap_or(true)).collect();
            prop_assert_eq!(read(chunks, whole), read([reply.as_str()], whole));
        }

        #[test]
        fn what_a_sound_model_writes_comes_back_unchanged(a in "\\PC*[a-z<]\\PC*", b in "[<>/&a-z ]*x") {
            prop_assume!(!mentions_envelope(&a) && !mentions_envelope(&b));
            let reply = format!("<response id=\"a\">{a}</response><response id=\"b\">{b}</response>");
            let expected = [a.trim().to_owned(), b.trim().to_owned()];
            prop_assert_eq!(read(characters(&reply), true), (expected.clone().map(Ok).to_vec(), expected));
        }
    }
}
