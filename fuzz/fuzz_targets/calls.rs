//! The bodies of calls under `/v1`, and their translation.

#![no_main]

use llm_batcher_base::api::Api;

use llm_batcher_fuzz::requests::Request;
use serde_json::{Map, Value, json};

/// Keys and values alike.
const WORDS: &str = "messages input role content user assistant system developer tool type text \
    input_text input_image image_url tools function name parameters input_schema tool_choice required \
    any auto response_format json_schema json_object schema format output_config effort reasoning low \
    instructions function_call function_call_output output tool_calls description stop stop_sequences \
    temperature n seed max_tokens max_output_tokens stream id thinking disabled message";

/// Random bytes are seldom JSON, so they are also read as the shape of a value.
fn value(bytes: &mut impl Iterator<Item = u8>, words: &[&str], depth: u8) -> Value {
    let byte = usize::from(bytes.next().unwrap_or(0));
    match (byte % 8, byte / 8) {
        (0, _) => Value::Null,
        (1, number) => json!([true, false, 0, 1, -1, 0.5, 1e30, " "])[number % 8].clone(),
        (2 | 3, length) if depth < 8 => {
            (0..length % 4).map(|_| value(bytes, words, depth + 1)).collect()
        }
        (4 | 5, length) if depth < 8 => object(bytes, words, length % 5, depth + 1).into(),
        _ => word(bytes, words).into(),
    }
}

fn object(
    bytes: &mut impl Iterator<Item = u8>,
    words: &[&str],
    length: usize,
    depth: u8,
) -> Map<String, Value> {
    (0..length).map(|_| (word(bytes, words), value(bytes, words, depth))).collect()
}

fn word(bytes: &mut impl Iterator<Item = u8>, words: &[&str]) -> String {
    words[usize::from(bytes.next().unwrap_or(0)) % words.len()].into()
}

fn check(api: Api, body: &[u8]) {
    let Ok(mut request) = Request::parse(api, body) else { return };
    if let (Ok(chat), Ok(conversation)) = (request.to_chat(), request.conversation()) {
        assert!(chat["messages"].is_array() && !conversation.prompt.trim().is_empty());
    }
    // What is written for a vendor reads back as the same conversation.
    for to in [Api::Chat, Api::Messages] {
        let Ok(mut adapted) = request.conversation().and_then(|it| it.adapted_to(Some(to))) else {
            continue;
        };
        // Marks split a text into parts, which are joined by line breaks when they are read.
        adapted.marks.clear();
        let mut written = adapted.into_body(to);
        written["model"] = "m".into();
        let again =
            Request::parse(to, written.to_string().as_bytes()).unwrap().conversation().unwrap();
        let mut expected = request.conversation().unwrap();
        expected.format = None;
        expected.marks.clear();
        expected.settings.retain(|name, it| to == Api::Chat || name != "top_p" || *it != 1.0);
        assert_eq!(again, expected);
    }
    assert!(body.ends_with(request.take_body().as_bytes()));
    request.default_system("Be brief.".into());
    assert!(Request::parse(api, request.take_body().as_bytes()).is_ok());
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let words: Vec<&str> = WORDS.split_whitespace().collect();
    let turns = json!([{"role": "user", "content": "Hello"}]);
    for api in Api::ALL {
        check(api, data);
        let field = if matches!(api, Api::Chat | Api::Messages) { "messages" } else { "input" };
        let mut body = json!({"model": "m", field: turns});
        for (name, value) in object(&mut data.iter().copied(), &words, data.len().div_ceil(12), 0) {
            body[name] = value;
        }
        check(api, body.to_string().as_bytes());
    }
});
