//! Whole sessions: lines in, lines out.

use std::io::{Cursor, Read};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{Arguments, Call, Refusal, Tool};

const LIMIT: usize = 2000;

struct Sample;

impl Tools for Sample {
    const NAME: &str = "sample";
    const VERSION: &str = "1";
    const INSTRUCTIONS: &str = "";

    fn list(&self) -> Vec<Tool> {
        Vec::new()
    }

    async fn call(&self, name: &str, _: Arguments, call: Call) -> Result<Value, Refusal> {
        match name {
            "work" => {}
            "wait" => call.interrupted().await,
            "refuse" => return Err(Refusal::new("no")),
            "panic" => panic!("as asked"),
            "chatter" => {
                call.progress("first".into()).await;
                tokio::spawn(async move {
                    for _ in 0..1000 {
                        call.progress("more".into()).await;
                        tokio::task::yield_now().await;
                    }
                });
                sleep(Duration::from_millis(5)).await;
            }
            _ => return Err(Refusal::unknown_tool(name)),
        }
        Ok(json!({"did": name}))
    }
}

fn greeting() -> Vec<u8> {
    let client = json!({"name": "test", "version": "1"});
    let params = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    json!({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params}).to_string().into()
}

/// A call whose ID comes last.
fn call(tool: &str, arguments: impl AsRef<[u8]>) -> Vec<u8> {
    let start = format!(
        r#"{{"method":"tools/call","params":{{"_meta":{{"progressToken":1}},"name":"{tool}","arguments":"#
    );
    [start.as_bytes(), arguments.as_ref(), br#"},"jsonrpc":"2.0","id":7}"#].concat()
}

/// All that the server writes in answer to `lines`, apart from its greeting.
async fn session(lines: &[Vec<u8>]) -> Vec<Value> {
    let (mut reader, writer) = io::pipe().unwrap();
    let host = thread::spawn(move || {
        let mut text = String::new();
        reader.read_to_string(&mut text).map(|_| text).unwrap()
    });
    let input = Lines::new(Cursor::new(lines.join(&b'\n')), LIMIT);
    serve(Arc::new(Sample), input, writer).await.unwrap();
    let text = tokio::task::spawn_blocking(|| host.join().unwrap()).await.unwrap();
    let messages = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    messages.filter(|message| message["id"] != 0).collect()
}

#[tokio::test]
async fn a_bad_line_gets_an_error_with_its_id_and_a_remedy() {
    for (line, remedy) in [
        (call("work", b"{\"a\":\"caf\xe9\"}"), "UTF-8"),
        (call("work", r#"{"a":"cut \ud83d"}"#), "half of a character"),
        (call("work", "[".repeat(500) + &"]".repeat(500)), "less deeply"),
        (call("work", format!("{:?}", "x".repeat(LIMIT))), "limits.maxMessageBytes"),
        (call("work", "{,}"), "one JSON object"),
        (call("work", "5"), "`arguments` must be an object"),
        (call("missing", "{}"), "`missing`"),
        (call("panic", "{}"), "bug"),
        ([b"[", &call("work", "{}")[..], b"]"].concat(), "by itself"),
        (br#"{"jsonrpc":"2.0","id":7,"method":"tools/call"}"#.into(), "`name`"),
        (br#"{"id":7,"method":"ping"}"#.into(), "jsonrpc"),
    ] {
        let replies = session(&[greeting(), line]).await;
        let [reply] = &replies[..] else { panic!("{remedy}: {replies:?}") };
        assert_eq!(reply["id"], 7, "{reply}");
        assert!(reply["error"]["message"].as_str().unwrap().contains(remedy), "{reply}");
    }
}

#[tokio::test]
async fn noise_before_the_greeting_does_not_end_the_session() {
    let noise =
        [r#"{"jsonrpc":"2.0","id":1,"result":{}}"#, " \r", r#"{"jsonrpc":"2.0","method":"x"}"#];
    let lines = [&noise.map(Vec::from)[..], &[greeting(), call("work", "null")]].concat();
    let replies = session(&lines).await;
    assert_eq!(replies.len(), 1, "{replies:?}");
    assert_eq!(replies[0]["result"]["structuredContent"], json!({"did": "work"}));
    assert_eq!(replies[0]["result"]["content"][0]["text"], r#"{"did":"work"}"#);
}

#[tokio::test]
async fn a_refusal_is_a_result_for_the_model_to_read() {
    let replies = session(&[greeting(), call("refuse", "{}")]).await;
    assert_eq!(replies[0]["result"]["isError"], true);
    assert_eq!(replies[0]["result"]["content"][0]["text"], "no");
}

#[tokio::test]
async fn a_call_running_at_the_end_of_input_is_interrupted_and_answered() {
    let replies = session(&[greeting(), call("wait", "{}")]).await;
    assert_eq!(replies[0]["result"]["structuredContent"]["did"], "wait");
}

#[tokio::test]
async fn progress_counts_up_and_never_follows_the_reply() {
    let mut messages = session(&[greeting(), call("chatter", "{}")]).await;
    assert_eq!(messages.pop().unwrap()["id"], 7);
    assert_eq!(messages[0]["params"]["message"], "first");
    for (count, message) in (1..).zip(&messages) {
        assert_eq!(message["params"]["progress"].as_f64(), Some(f64::from(count)));
    }
}

#[tokio::test]
async fn a_broken_stdout_ends_the_session_while_stdin_is_open() {
    let ((stdin, mut host), (_, stdout)) = (io::pipe().unwrap(), io::pipe().unwrap());
    host.write_all(b"not json\n").unwrap();
    serve(Arc::new(Sample), Lines::new(BufReader::new(stdin), LIMIT), stdout).await.unwrap();
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_request_with_any_bytes_in_a_string_is_passed_or_rejected_by_id(
        mut bytes in prop::collection::vec(any::<u8>(), 0..20),
    ) {
        bytes.retain(|byte| !b"\"\\".contains(byte));
        let line = call("work", [br#"{"id":1,"a":""#, &bytes[..], br#""}"#].concat());
        match message::judge(lines::Line::Whole(line)) {
            Verdict::Pass(_) => {}
            Verdict::Ignore => prop_assert!(false, "ignored"),
            Verdict::Reject(rejection) => {
                let ids: Vec<Value> = rejection.replies().map(|reply| reply["id"].clone()).collect();
                prop_assert_eq!(ids, [7]);
            }
        }
    }
}
