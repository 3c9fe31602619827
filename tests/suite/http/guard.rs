//! What is turned away before it reaches a route.

use std::io::{Read, Write};

use llm_batcher_tests::*;
use serde_json::{Value, json};

use super::{ACME, GLOBEX, ending, team};

const ROUTES: [&str; 2] = ["POST /mcp", "POST /llm/batch"];

#[track_caller]
fn assert_serves(server: &Served, token: Option<&str>) {
    let events: Vec<Value> = server.batch(token, &["still there?"]).collect();
    assert_eq!(ending(&events, "still there?")["response"]["text"], answer_to("still there?"));
}

#[test]
fn only_health_answers_without_a_known_token() {
    let rig = team(Rig::sound());
    let server = Served::start(&rig);
    let token = ACME.unwrap();
    let wrong =
        ["Bearer", "Bearer wrong", &format!("Bearer {token}x"), &format!("Basic {token}"), token];
    for route in ROUTES.into_iter().chain(["GET /mcp", "DELETE /mcp", "GET /elsewhere"]) {
        let reply = server.request(route, &[], "{}");
        assert_eq!(reply.headers["www-authenticate"], "Bearer");
        assert_mentions(&reply.refused(401), &["Authorization: Bearer"]);
        for header in wrong {
            server.request(route, &[("Authorization", header)], "{}").refused(401);
        }
    }
    assert_eq!(rig.provider.count(), 0);
    assert_eq!(server.request("GET /health", &[], "").json(), json!({"status": "ok"}));
    assert_serves(&server, ACME);
}

#[test]
fn a_token_reaches_no_log_store_or_provider() {
    let rig = team(Rig::sound()).env("BATCHER_LOG", "trace");
    let server = Served::start(&rig);
    assert_serves(&server, ACME);
    let status = server.session(ACME).call("get_status", json!({}));
    rig.metrics(1);

    let stores = std::fs::read_dir(rig.path("data")).unwrap();
    let stores = stores.filter_map(|file| std::fs::read(file.unwrap().path()).ok());
    let texts = [server.stderr(), status.to_string(), format!("{:?}", rig.provider.requests())];
    for text in stores.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).chain(texts) {
        assert!(!text.contains(ACME.unwrap()));
    }
}

#[test]
fn an_unsafe_or_mistaken_start_is_refused() {
    let two = json!({"companies": {"a": {"tokenEnv": "A"}, "b": {"tokenEnv": "B"}}});
    let with_tokens = |b: &str| Rig::sound().config(two.clone()).env("A", "secret-1").env("B", b);
    let url_as_host = json!({"allowedHosts": ["https://llm.example"]});
    let busy = Rig::sound();
    let running = Served::start(&busy);
    for (rig, address, words) in [
        (Rig::sound(), "0.0.0.0:0", &["127.0.0.1", "tokenEnv"][..]),
        (Rig::sound(), "[::]:0", &["127.0.0.1", "tokenEnv"]),
        (Rig::sound(), "127.0.0.1", &["--listen", "127.0.0.1:8080"]),
        (Rig::sound(), running.address(), &["cannot listen", "--listen"]),
        (Rig::sound().config(url_as_host), "0", &["config.json", "allowedHosts"]),
        (with_tokens(" "), "0", &["config.json", "companies.b.tokenEnv", "B is not set"]),
        (with_tokens("secret-1"), "0", &["companies.b.tokenEnv", "`a` has the same token"]),
        (with_tokens("secret-\u{e9}"), "0", &["companies.b.tokenEnv", "ASCII"]),
    ] {
        let output = rig.run(Program::Batcher, &["serve", "--listen", address]).expect_code(2);
        assert_mentions(&output.stderr, words);
        assert!(!output.stderr.contains("secret-") && !output.stderr.contains("listening"));
    }
}

#[test]
fn a_foreign_host_or_origin_is_refused_unless_it_is_listed() {
    let rig = Rig::sound().config(json!({"allowedHosts": ["llm.example"]}));
    let server = Served::start(&rig);
    let foreign = [
        ("Host", "other.example"),
        ("Origin", "http://other.example"),
        ("Origin", "http://localhost:1"),
        ("Origin", "null"),
    ];
    for route in ROUTES.into_iter().chain(["GET /health"]) {
        for (name, value) in foreign {
            let message = server.request(route, &[(name, value)], "{}").refused(403);
            assert_mentions(&message, &[name, value, "allowedHosts"]);
        }
    }
    let hello = json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {
        "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}});
    for own in
        [("Host", "llm.example"), ("Origin", "https://llm.example"), ("Origin", &server.url())]
    {
        assert_eq!(server.request("POST /mcp", &[own], &hello.to_string()).status, 200, "{own:?}");
    }
}

#[test]
fn an_oversized_body_is_told_the_limit() {
    let rig = Rig::sound().config(json!({"limits": {"maxMessageBytes": 2000}}));
    let server = Served::start(&rig);
    for route in ROUTES {
        // More than the sockets hold, so the refusal comes while it is still being sent.
        let message = server.request(route, &[], &"x".repeat(20 << 20)).refused(413);
        assert_mentions(&message, &["2000", "limits.maxMessageBytes"]);
        server.request(route, &[("Content-Length", "999999999999")], "").refused(413);

        let head =
            format!("{route} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n");
        let chunks = format!("3e8\r\n{}\r\n", "x".repeat(1000)).repeat(3);
        Exchange::read(server.write(head + &chunks)).refused(413);
    }
    assert_serves(&server, None);
}

#[test]
fn a_message_may_be_as_large_as_over_stdio() {
    let rig = Rig::sound();
    let server = Served::start(&rig);
    let arguments = json!({"prompts": vec!["word ".repeat(10_000); 110], "dry_run": true});
    assert_eq!(server.session(None).call("submit_prompts", arguments)["tasks"], 110);
}

#[test]
fn slow_requests_time_out_but_a_slow_answer_does_not() {
    let (rig, gate) = Rig::gated();
    let rig = rig.config(json!({"limits": {"requestTimeoutMs": 4000}}));
    let server = Served::start(&rig);
    let waiting = server.batch(None, &["slow"]);

    let silent = server.write("");
    let half_a_head = server.write("POST /mcp HTTP/1.1\r\nHost: local");
    let half_a_body = server.send("POST /mcp", &[("Content-Length", "1000000")], "{");
    let mut trickle = half_a_body.try_clone().unwrap();
    std::thread::spawn(move || {
        while trickle.write_all(b" ").is_ok() {
            std::thread::sleep(ms(50));
        }
    });
    assert_mentions(&Exchange::read(half_a_body).refused(408), &["limits.requestTimeoutMs"]);
    for mut socket in [silent, half_a_head] {
        socket.read_to_end(&mut Vec::new()).expect("the server hangs up");
    }
    gate.open();
    assert_eq!(ending(&waiting.collect::<Vec<_>>(), "slow")["type"], "complete");
}

#[test]
fn idle_connections_make_room_for_those_with_work() {
    let (rig, gate) = Rig::gated();
    let limits = json!({"maxConnections": 4, "requestTimeoutMs": 600_000});
    let rig = team(rig).config(json!({"limits": limits}));
    let server = Served::start(&rig);
    let waiting = server.batch(ACME, &["slow"]);

    let mut idle: Vec<_> = (0..20).map(|_| server.write("POST /mcp HT")).collect();
    assert_eq!(server.request("GET /health", &[], "").status, 200);
    let closed = idle[0].read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(closed, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{closed:?}");
    gate.open();
    assert_eq!(ending(&waiting.collect::<Vec<_>>(), "slow")["type"], "complete");
}

#[test]
fn one_company_cannot_take_every_connection() {
    let (rig, gate) = Rig::gated();
    let rig = team(rig).config(json!({"limits": {"maxConnections": 4}}));
    let server = Served::start(&rig);
    let held = [server.batch(ACME, &["one"]), server.batch(ACME, &["two"])];
    assert_mentions(&server.batch(ACME, &["three"]).refused(429), &["limits.maxConnections"]);
    assert_eq!(server.batch(GLOBEX, &["other"]).status, 200);

    gate.open();
    held.into_iter().flatten().for_each(drop);
    assert_serves(&server, ACME);
}

#[test]
fn a_client_that_stops_reading_is_dropped_and_its_requests_cancelled() {
    let never = Gate::default();
    let rig = Rig::new(move |request| match request.prompt.as_str() {
        "endless" => Reply::text("so far").then_wait(&never),
        prompt if prompt.starts_with("long") => Reply::text("word ".repeat(400_000)),
        _ => Reply::sound(request),
    });
    let rig = rig.config(json!({"limits": {"requestTimeoutMs": 4000}}));
    let server = Served::start(&rig);
    let _unread = server.batch(None, &[vec!["endless".into()], prompts("long", 4)].concat());
    rig.provider.request(4);
    until("the provider is hung up on", || rig.provider.open() == 0);
    assert_serves(&server, None);
}
