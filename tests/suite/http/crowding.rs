//! One caller takes all it can, and the server stays small and answers the others.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use llm_batcher_tests::*;
use serde_json::{Value, json};

use super::{ACME, GLOBEX, ending, team};

/// Far less than the crowds below would take, and enough for a machine that stalls.
const PROMPT: Duration = Duration::from_secs(8);
const WITH_SESSIONS: &str = "2025-11-25";

#[track_caller]
fn assert_peak_below(server: &Served, megabytes: f64) {
    let peak = usage::peak_memory(server.pid());
    assert!(peak < megabytes, "the server took {peak:.0} MB");
}

/// A server that takes long over this says 503.
#[track_caller]
fn assert_healthy(server: &Served) {
    server.get("/health", None).with_status(200);
}

#[track_caller]
fn assert_answers(server: &Served, token: Option<&str>) {
    let start = Instant::now();
    let events: Vec<Value> = server.batch(token, &["there?"]).with_status(200).collect();
    assert_eq!(ending(&events, "there?")["response"]["text"], answer_to("there?"));
    assert!(start.elapsed() < PROMPT, "an answer took {:?}", start.elapsed());
}

#[track_caller]
fn assert_told_to_retry(reply: Exchange, status: u16, setting: &str) {
    assert_eq!(reply.headers.get("retry-after").map(String::as_str), Some("1"));
    assert_mentions(&reply.refused(status), &[setting]);
}

/// Sends all but the end of a 15 MB body.
fn unfinished_upload(server: &Served, token: Option<&str>, number: usize) -> TcpStream {
    let route = ["/mcp", "/llm/batch"][number % 2];
    let bearer = token.map(|token| format!("Authorization: Bearer {token}\r\n"));
    let framing = match number % 3 {
        0 => "Transfer-Encoding: chunked\r\n\r\nf00000\r\n",
        _ => "Content-Length: 15728640\r\n\r\n",
    };
    let head = format!("POST {route} HTTP/1.1\r\nHost: localhost\r\n");
    server.write(head + &bearer.unwrap_or_default() + framing + &" ".repeat(15_000_000))
}

/// A batch that is `bytes` long, and asks nothing.
fn padded_batch(server: &Served, token: Option<&str>, bytes: usize) -> Exchange {
    server.batch_of(token, json!([{"request_id": "r", "padding": " ".repeat(bytes)}]))
}

/// A rig whose provider never finishes its answer to "endless".
fn with_endless_task() -> Rig {
    let never = Gate::default();
    Rig::new(move |request| match request.prompt.as_str() {
        "endless" => Reply::text("so far").then_wait(&never),
        _ => Reply::sound(request),
    })
}

/// Submits that task, and returns the arguments with which `get_results` waits for it.
fn endless_wait(session: &Session) -> Value {
    session.call("submit_prompt", json!({"prompt": "endless", "label": "endless", "wait_ms": 0}));
    json!({"label": "endless", "wait_ms": 600_000})
}

/// Opens 600 calls that wait. Returns those that were let in, and checks what the rest were told.
fn crowd(session: &Session, status: u16) -> Vec<Exchange> {
    let wait = endless_wait(session);
    let calls: Vec<_> = (0..600).map(|_| session.start("get_results", wait.clone())).collect();
    let (waiting, refused): (Vec<_>, Vec<_>) =
        calls.into_iter().map(Exchange::read).partition(|reply| reply.status == 200);
    for reply in refused {
        assert_told_to_retry(reply, status, "limits.maxConnections");
    }
    waiting
}

#[test]
fn delivered_results_are_not_kept() {
    let rig = team(Rig::new(|request| match request.prompt.as_str() {
        "long" => Reply::text("word ".repeat(8_000)),
        _ => Reply::sound(request),
    }));
    let server = Served::start(&rig);
    let session = server.session(ACME);
    session.call("submit_prompt", json!({"prompt": "long", "label": "long"}));
    let before = usage::peak_memory(server.pid());
    for _ in 0..500 {
        session.call("get_results", json!({"label": "long"}));
    }
    assert_answers(&server, GLOBEX);
    assert_peak_below(&server, before + 20.0);
}

#[test]
fn a_session_cannot_be_made_to_keep_a_long_greeting() {
    let rig = Rig::sound();
    let server = Served::start(&rig);
    let client = json!({"name": "x".repeat(100_000), "version": "1"});
    let hello = json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {
        "protocolVersion": WITH_SESSIONS, "capabilities": {}, "clientInfo": client}});
    let message = server.request("POST /mcp", &[], &hello.to_string()).refused(413);
    assert_mentions(&message, &["initialize", "clientInfo"]);
}

#[test]
fn a_company_s_unfinished_uploads_leave_room_for_another_s() {
    let rig = team(Rig::sound());
    let server = Served::start(&rig);
    let uploads: Vec<_> = (0..100).map(|n| unfinished_upload(&server, ACME, n)).collect();
    assert_peak_below(&server, 200.0);
    assert_answers(&server, GLOBEX);
    assert_answers(&server, ACME);
    padded_batch(&server, GLOBEX, 8 << 20).with_status(200);
    assert_told_to_retry(padded_batch(&server, ACME, 8 << 20), 429, "limits.maxMessageBytes");

    drop(uploads);
    until("the room is free again", || padded_batch(&server, ACME, 8 << 20).status == 200);
}

#[test]
fn unfinished_uploads_are_bounded_without_tokens() {
    let rig = Rig::sound();
    let server = Served::start(&rig);
    let mut uploads: Vec<_> = (0..100).map(|n| unfinished_upload(&server, None, n)).collect();
    assert_peak_below(&server, 250.0);
    assert_answers(&server, None);
    assert_told_to_retry(Exchange::read(uploads.remove(99)), 503, "limits.maxMessageBytes");
}

#[test]
fn large_requests_that_come_together_take_turns() {
    let rig = Rig::sound().config(json!({"limits": {"maxMessageBytes": 1 << 20}}));
    let server = Served::start(&rig);
    std::thread::scope(|scope| {
        for _ in 0..40 {
            scope.spawn(|| padded_batch(&server, None, 1_000_000).with_status(200).text());
        }
    });
}

#[test]
fn a_full_server_is_healthy_and_tells_newcomers_to_retry() {
    for seats in [512, 4] {
        let rig = with_endless_task().config(json!({"limits": {"maxConnections": seats}}));
        let server = Served::start(&rig);
        let waiting = crowd(&server.session(None), 503);
        assert_eq!(waiting.len(), seats);
        assert_healthy(&server);
        assert_told_to_retry(server.batch(None, &["one more"]), 503, "limits.maxConnections");
        assert_peak_below(&server, 200.0);

        drop(waiting);
        until("the seats are free again", || server.batch(None, &[""]).status == 200);
    }
}

#[test]
fn a_company_s_waiting_calls_do_not_delay_another() {
    for (revision, seats) in [(WITH_SESSIONS, 512), (STATELESS, 512), (STATELESS, 4)] {
        let rig = team(with_endless_task()).config(json!({"limits": {"maxConnections": seats}}));
        let server = Served::start(&rig);
        let session = Session::open(&server, ACME, revision);
        let wait = endless_wait(&session);
        let mut calls: Vec<_> =
            (0..600).map(|_| session.start("get_results", wait.clone())).collect();
        assert_healthy(&server);
        assert_answers(&server, GLOBEX);
        assert_told_to_retry(Exchange::read(calls.remove(599)), 429, "limits.maxConnections");
        assert_peak_below(&server, 200.0);
    }
}

#[test]
fn a_newcomer_that_must_make_room_is_told_to_retry() {
    let rig = Rig::sound().config(json!({"limits": {"maxConnections": 4}}));
    let server = Served::start(&rig);
    let silent = server.write("");
    let half_a_body = server.send("POST /mcp", &[("Content-Length", "1000")], "{");
    let _later: Vec<_> = (0..100).map(|_| server.write("")).collect();
    assert_answers(&server, None);
    for socket in [silent, half_a_body] {
        assert_told_to_retry(Exchange::read(socket), 503, "limits.maxConnections");
    }
}

#[test]
fn calls_whose_callers_have_gone_do_not_pile_up() {
    let rig = team(with_endless_task());
    let server = Served::start(&rig);
    let session = server.session(ACME);
    let wait = endless_wait(&session);
    let before = usage::peak_memory(server.pid());
    for _ in 0..3_000 {
        Exchange::read(session.start("get_results", wait.clone())).with_status(200);
    }
    assert_answers(&server, GLOBEX);
    assert_peak_below(&server, before + 20.0);
}

#[test]
fn a_stream_that_broke_off_can_be_resumed() {
    let gate = Gate::default();
    let held = gate.clone();
    let rig = Rig::new(move |_| Reply::text("Go ").then_wait(&held).then_text("north"));
    let server = Served::start(&rig);
    let session = server.session(None);
    let call = session.start("submit_prompt", json!({"prompt": "Orders?", "stream": true}));
    Exchange::read(call).next().expect("a first event");
    session.call("get_status", json!({}));

    let headers = [("Mcp-Session-Id", session.id.as_deref().unwrap()), ("Last-Event-ID", "0/0")];
    let resumed = server.request("GET /mcp", &headers, "").with_status(200);
    gate.open();
    let events: Vec<_> = resumed.collect();
    assert_eq!(
        events.last().unwrap()["result"]["structuredContent"]["answer"],
        "Go north",
        "{events:?}"
    );
}

#[test]
fn a_company_s_waiting_batches_do_not_delay_another() {
    let rig = team(Rig::new(|request| Reply::sound(request).after(ms(200))));
    let server = Served::start(&rig);
    let bearer = format!("Bearer {}", ACME.unwrap());
    let request = |id| json!({"request_id": id, "prompt": "one of many"});
    let body = json!({"requests": (0..200).map(request).collect::<Value>()}).to_string();
    let send = |_| server.send("POST /llm/batch", &[("Authorization", &bearer)], &body);
    let mut batches: Vec<_> = (0..600).map(send).collect();
    assert_healthy(&server);
    assert_answers(&server, GLOBEX);
    assert_told_to_retry(Exchange::read(batches.remove(599)), 429, "limits.maxConnections");
    assert_peak_below(&server, 200.0);
}

#[test]
fn a_batch_gets_its_turn_when_those_ahead_hang_up() {
    let (rig, gate) = Rig::gated();
    let server = Served::start(&rig);
    let ahead: Vec<_> = (0..2).map(|_| server.batch(None, &prompts("next", 1_000))).collect();
    let last = server.batch(None, &prompts("last", 20));
    drop(ahead);
    gate.open();
    assert_eq!(last.filter(|event| event["type"] == "complete").count(), 20);
}

#[test]
fn answers_that_are_not_read_stay_in_the_store() {
    let rig = team(Rig::new(|request| match request.prompt.as_str() {
        "long" => Reply::text("word ".repeat(100_000)),
        _ => Reply::sound(request),
    }));
    // Answers that are on their way into the store take memory too, so they are kept few.
    let rig = rig.provider_config(json!({"maxConcurrent": 2}));
    let rig = rig.config(json!({"limits": {"requestTimeoutMs": 300_000}}));
    let server = Served::start(&rig);
    let request = |id| json!({"request_id": id, "prompt": "long", "stream": false});
    assert_answers(&server, GLOBEX);
    let before = usage::peak_memory(server.pid());
    let unread = server.batch_of(ACME, (0..200).map(request).collect());
    rig.provider.request(200);
    until("all are answered", || rig.provider.open() == 0);
    assert_answers(&server, GLOBEX);
    assert_peak_below(&server, before + 70.0);
    assert_eq!(unread.filter(|event| event["type"] == "complete").count(), 200);
}
