//! A consolidated reply in `<response>` tags.

#![no_main]

use llm_batcher_fuzz::consolidation::envelope::{mentions_envelope, task_id};
use llm_batcher_fuzz::consolidation::judge::{Doubt, judge};
use llm_batcher_fuzz::consolidation::scanner::Scanner;
use llm_batcher_fuzz::{characters, chunks, cut_off};

const WORDS: [&str; 14] = [
    "<response id=\"a\">",
    "<Response id='B' >",
    "<response id=c>",
    "<response ",
    "</response>",
    "<task id=\"a\">",
    "</task>",
    "<think>",
    "</think>",
    "<thought",
    "/>",
    "id=",
    "```",
    // A few of these pass the longest tag.
    "                                                                                ",
];

type Verdicts = Vec<Result<String, Doubt>>;

/// The verdicts if the reply was cut off and if it was whole, and each task's deltas.
fn read<'a>(ids: &[String], reply: impl Iterator<Item = &'a str>) -> ([Verdicts; 2], Vec<String>) {
    let (mut scanner, mut deltas) = (Scanner::new(ids, false), vec![String::new(); ids.len()]);
    reply.for_each(|chunk| scanner.push(chunk, &mut |task, text| deltas[task].push_str(text)));
    ([false, true].map(|whole| judge(scanner.scan(), whole)), deltas)
}

fn any_reply(chunks: &[String]) {
    let (ids, reply) = (["a".into(), "b".into()], chunks.concat());
    let outcome = read(&ids, [reply.as_str()].into_iter());
    assert_eq!(read(&ids, chunks.iter().map(String::as_str)), outcome);
    assert_eq!(read(&ids, characters(&reply)), outcome);
    for answer in outcome.0.iter().flatten().flatten() {
        assert!(!answer.is_empty() && answer == answer.trim() && reply.contains(answer.as_str()));
        assert!(!answer.contains("</response>") && !answer.contains("</task>"));
    }
}

fn a_sound_reply(chunks: &[String], data: &[u8]) {
    let sound = |text: &&String| !text.trim().is_empty() && !mentions_envelope(text);
    let texts: Vec<&String> = chunks.iter().filter(sound).take(50).collect();
    let ids: Vec<String> = (0..texts.len()).map(task_id).collect();
    let element = |(id, text)| format!("<response id=\"{id}\">{text}</response>\n");
    let reply: String = ids.iter().zip(&texts).map(element).collect();

    let answers: Vec<String> = texts.iter().map(|text| text.trim().into()).collect();
    let ([_, whole], deltas) = read(&ids, characters(&reply));
    assert_eq!(whole, answers.iter().cloned().map(Ok).collect::<Verdicts>());
    assert_eq!(deltas, answers);

    // Wherever it breaks off, and whatever the provider says of that, no answer is wrong.
    for verdicts in read(&ids, [cut_off(&reply, data)].into_iter()).0 {
        for (verdict, answer) in verdicts.iter().zip(&answers) {
            assert!(verdict.is_err() || verdict.as_ref() == Ok(answer), "{verdict:?}");
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let chunks = chunks(data, &WORDS);
    any_reply(&chunks);
    a_sound_reply(&chunks, data);
});
