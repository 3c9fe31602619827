//! Spreadsheets as people save them, through `run` and `items_file`; and long jobs that are stopped.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const TEMPLATE: &str = "{{ item.id }}: {{ item.ticket_text }}";
const CLEAN: &str = "id,ticket_text\n007,café\n008,\"a, b; \"\"c\"\"\nd\"\n";
const PROMPTS: [&str; 2] = ["007: café", "008: a, b; \"c\"\nd"];

fn rooted() -> Rig {
    Rig::sound().config(json!({"roots": ["."]}))
}

fn sheet(prompts: &[String]) -> String {
    let rows = prompts.iter().enumerate().map(|(id, prompt)| format!("{id},{prompt}\r\n"));
    format!("id,prompt\r\n{}", rows.collect::<String>())
}

#[test]
fn every_way_of_saving_a_sheet_gives_the_prompts_of_the_clean_one() {
    let separated = |by: &str| {
        CLEAN
            .replace("id,", &format!("id{by}"))
            .replace("7,", &format!("7{by}"))
            .replace("8,", &format!("8{by}"))
    };
    let excel = format!("\u{feff}{}", separated("\t").replace('\n', "\r\n"));
    let untidy =
        "Tickets, May;\n;\n\n ID ; Ticket Text \n007;café\n;\n008;\"a, b; \"\"c\"\"\nd\"\n;\n";
    let files: [(&str, Vec<u8>); 9] = [
        ("clean.csv", CLEAN.into()),
        ("bom.csv", format!("\u{feff}{CLEAN}").into()),
        ("crlf.csv", CLEAN.replace('\n', "\r\n").into()),
        ("windows.csv", CLEAN.chars().map(|c| c as u8).collect()),
        ("semicolons.csv", separated(";").into()),
        ("tabs.tsv", separated("\t").into()),
        ("little.csv", excel.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("big.csv", excel.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("UNTIDY.CSV", untidy.into()),
    ];
    let rig = rooted();
    let host = rig.batcher();
    for (name, bytes) in files {
        rig.write(name, bytes);
        let output = rig.run_rows(&[name, "--template", TEMPLATE]).expect_code(0);
        assert_answered(&output.json_lines(), &PROMPTS);
        let list = host.call("submit_prompts", json!({"items_file": name, "template": TEMPLATE}));
        assert_answered(tasks(&list), &PROMPTS);
        assert_eq!(column(tasks(&list), "label"), ["1", "2"]);
    }
}

#[test]
fn a_bare_text_is_the_item_and_its_text() {
    let rig = rooted();
    rig.write("in.txt", "a \"b\"\n7\n");
    rig.write("in.json", r#"["a \"b\"", "7"]"#);
    for file in ["in.txt", "in.json"] {
        for text in ["item", "item | trim", "item.text", "item.prompt"] {
            let template = format!("Sort: {{{{ {text} }}}}");
            let output = rig.run_rows(&[file, "--template", &template]).expect_code(0);
            assert_answered(&output.json_lines(), &["Sort: a \"b\"", "Sort: 7"]);
        }
    }
    let failed = rig.run_rows(&["in.txt", "--template", "{{ item.text }} {{ vars.tone }}"]);
    assert_mentions(&failed.expect_code(2).stderr, &["line 1", "vars.tone"]);
}

#[test]
fn a_broken_sheet_or_a_missing_column_is_refused_with_its_line_before_anything_is_spent() {
    let rig = rooted();
    let host = rig.batcher();
    for (name, content, words) in [
        ("in.csv", "id,ticket_text\n1,a\n2,\"b\n3,c\n", &["line 3", "quote"][..]),
        ("in.csv", "id,ticket_text\n1,a\n2,b, c\n", &["line 3", "more cells"]),
        ("in.csv", "id,ticket_text,ID\n1,a,2\n", &["`id`", "twice"]),
        ("in.csv", "id,ticket_txt\n1,a\n", &["ticket_text", "ticket_txt"]),
        ("in.jsonl", "{\"id\": 1, \"text\": \"a\"}\n", &["line 1", "ticket_text"]),
        ("in.xlsx", "PK\x03\x04", &["CSV"]),
    ] {
        rig.write(name, content);
        let output = rig.run_rows(&[name, "--template", TEMPLATE, "-o", "out.csv"]).expect_code(2);
        let refusal =
            host.refusal("submit_prompts", json!({"items_file": name, "template": TEMPLATE}));
        for message in [output.stderr, refusal] {
            assert_mentions(&message, &[&[name], words].concat());
        }
    }
    assert!(rig.provider.count() == 0 && !rig.path("out.csv").exists());
}

#[test]
fn a_written_sheet_keeps_the_inputs_columns_and_never_replaces_the_input() {
    let rig = Rig::new(|request| Reply::each(request, |_| "oui, \"très\"\nbien".into()));
    rig.write("in.csv", b"Export;\r\nID;Prompt;Answer\r\n007;caf\xe9;old\r\n");
    rig.run_rows(&["in.csv", "-o", "./in.csv"]).expect_code(2);
    rig.run_rows(&["in.csv", "-o", "out.csv"]).expect_code(0);
    let expected = "\u{feff}ID,Prompt,Answer,answer_2,status,error\r\n\
        007,café,old,\"oui, \"\"très\"\"\nbien\",done,\r\n";
    assert_eq!(rig.read("out.csv"), expected);
}

/// Stops a run while one request is in flight, half way, and runs it again.
#[cfg(unix)]
fn stop_and_resume(signal: &str) -> Output {
    let (rows, half) = (2_000, 20);
    let rig = Rig::new(move |request| match request.number == half {
        true => Reply::sound(request).behind(&Gate::default()),
        false => Reply::sound(request),
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 1, "maxOutputTokens": 64_000}));
    let rig = rig.batching(json!({"maxTasks": 50}));
    let prompts = prompts("ticket", rows);
    rig.write("in.csv", sheet(&prompts));
    let running = Run::start(rig.command(Program::Batcher).args(["run", "in.csv"]));
    let in_flight = rig.provider.request(half).tasks.len();
    process::signal(running.pid(), signal);
    let stopped = running.finish();

    assert_answered(&rig.run_rows(&["in.csv"]).expect_code(0).json_lines(), &prompts);
    assert_eq!(rig.provider.texts().len(), rows + in_flight);
    stopped
}

#[cfg(unix)]
#[test]
fn after_ctrl_c_only_what_was_in_flight_is_paid_for_again() {
    let paused = stop_and_resume("INT").expect_code(130);
    assert_mentions(&paused.stderr, &["1000 of 2000", "same command"]);
    assert_eq!(paused.json_lines().len(), 2_000);
}

#[cfg(unix)]
#[test]
fn after_kill_9_only_what_was_in_flight_is_paid_for_again() {
    assert_eq!(stop_and_resume("KILL").code, None);
}

#[test]
fn editing_adding_or_moving_rows_pays_only_for_new_prompts() {
    let rig = Rig::sound();
    let mut prompts = prompts("ticket", 50);
    rig.write("in.csv", sheet(&prompts));
    rig.run_rows(&["in.csv"]).expect_code(0);
    rig.provider.take_requests();

    prompts[20] = "edited".into();
    prompts.reverse();
    prompts.insert(0, "added".into());
    rig.write("in.csv", sheet(&prompts));
    let forecast = &rig.run_rows(&["in.csv", "--dry-run"]).expect_code(0).json_lines()[0];
    assert_eq!((&forecast["already_done"], &forecast["requests"]), (&json!(49), &json!(1)));
    assert_answered(&rig.run_rows(&["in.csv"]).expect_code(0).json_lines(), &prompts);
    assert_eq!(rig.provider.texts(), ["added", "edited"]);

    rig.run_rows(&["in.csv", "--system", "Other instructions"]).expect_code(0);
    assert_eq!(rig.provider.texts().len(), 2 + 51);
}

#[test]
fn a_dry_run_sends_and_writes_nothing_and_foretells_the_requests() {
    let rig = rooted().provider_config(json!({"price": {"input": 1.0, "output": 5.0}}));
    rig.write("in.csv", sheet(&prompts("ticket", 95)));
    let template = "Classify: {{ item.prompt }}";
    let flags = ["in.csv", "--template", template, "-o", "out.csv", "--dry-run"];
    let printed: Value = rig.run_rows(&flags).expect_code(0).json_lines().remove(0);
    let arguments = json!({"items_file": "in.csv", "template": template, "dry_run": true});
    assert_eq!(rig.batcher().call("submit_prompts", arguments), printed);
    assert_eq!(
        (&printed["tasks"], &printed["prompt"]),
        (&json!(95), &json!("Classify: ticket 000000"))
    );
    assert!(printed["estimated_cost_usd"].as_f64() > Some(0.0), "{printed}");
    assert!(rig.provider.count() == 0 && !rig.path("out.csv").exists());

    rig.run_rows(&flags[..5]).expect_code(0);
    assert_eq!(printed["requests"], rig.provider.count());
}

#[test]
fn a_row_with_nothing_to_ask_stays_in_its_place_as_skipped() {
    let template = "Sort: {{ item.text }}";
    let files = [
        ("in.csv", "id,text\n1,a\nTotal, \n3,b\n"),
        ("one.csv", "text\na\n\nb\n\n"),
        ("in.jsonl", "{\"text\": \"a\"}\n{\"id\": 2, \"text\": null}\n{\"text\": \"b\"}"),
        ("in.json", r#"[{"text": "a"}, {"id": 2}, {"text": "b"}]"#),
    ];
    for (name, content) in files {
        let rig = rooted();
        rig.write(name, content);
        let forecast =
            rig.run_rows(&[name, "--template", template, "--dry-run"]).json_lines().remove(0);
        assert_eq!(
            [&forecast["tasks"], &forecast["skipped"], &forecast["already_done"]],
            [3, 1, 0]
        );
        let output = rig.run_rows(&[name, "--template", template]).expect_code(0);
        assert_mentions(&output.stderr, &["2 of 3 done, 1 skipped"]);
        assert_eq!(rig.provider.texts(), ["Sort: a", "Sort: b"], "{name}");

        let list =
            rig.batcher().call("submit_prompts", json!({"items_file": name, "template": template}));
        assert_eq!(list["counts"], json!({"done": 2, "skipped": 1}));
        for tasks in [&output.json_lines(), tasks(&list)] {
            assert_eq!(column(tasks, "status"), ["done", "skipped", "done"]);
        }
    }
    let rig = Rig::sound();
    rig.write("in.csv", "id,prompt\n1,\n");
    assert_eq!(
        column(&rig.run_rows(&["in.csv"]).expect_code(0).json_lines(), "status"),
        ["skipped"]
    );
    let items =
        json!({"template": template, "items": [{"text": ""}, {"text": 0}, {"text": false}]});
    assert_eq!(
        rig.batcher().call("submit_prompts", items)["counts"],
        json!({"done": 2, "skipped": 1})
    );
}

#[test]
fn a_row_is_not_skipped_if_the_template_may_read_another_of_its_cells() {
    let rig = Rig::sound();
    rig.write("in.csv", "id,text\n1,\n");
    for template in ["{{ item['text'] }}{{ item | tojson }}", "{{ item.text }}{{ item[vars.c] }}"] {
        let output = rig.run_rows(&["in.csv", "--template", template, "--vars", r#"{"c": "id"}"#]);
        assert_eq!(column(&output.expect_code(0).json_lines(), "status"), ["done"]);
    }
}

#[test]
fn null_reads_as_empty_and_can_still_be_tested_for() {
    for (template, prompt) in [
        (
            "{{ item.a }}|{{ item.b }}|{{ item.b | trim }}|{{ item.c.d }}|{{ item.a ~ item.b }}",
            "x||||x",
        ),
        ("{{ item.a }}{{ item.b }} {{ 'unknown' if item.b is none }}", "x unknown"),
    ] {
        let rig = Rig::sound();
        rig.write("in.jsonl", r#"{"a": "x", "b": null, "c": {"d": null}}"#);
        let lines = rig.run_rows(&["in.jsonl", "--template", template]).expect_code(0).json_lines();
        assert_answered(&lines, &[prompt]);
        assert_eq!(lines[0]["item"], json!({"a": "x", "b": null, "c": {"d": null}}));
    }
}

#[test]
fn a_template_that_never_uses_the_row_is_refused_by_run_and_draws_a_warning_from_the_tools() {
    let rig = rooted();
    rig.write("in.csv", "id,text\n1,a\n2,b\n");
    let output = rig.run_rows(&["in.csv", "--template", "Classify: {text}"]).expect_code(2);
    assert_mentions(&output.stderr, &["{{ item.text }}"]);
    assert_eq!(rig.provider.count(), 0);
    for mut job in [
        json!({"items_file": "in.csv"}),
        json!({"items": [{"text": "a"}]}),
        json!({"files": "*.csv", "dry_run": true}),
    ] {
        job["template"] = "Classify: {text}".into();
        let warnings = rig.batcher().call("submit_prompts", job)["warnings"].to_string();
        assert_mentions(&warnings, &["never uses", "{{ item.text }}"]);
    }
}

#[test]
fn a_second_header_row_that_is_not_sure_draws_a_warning_and_has_a_flag() {
    let rig = Rig::sound();
    rig.write("in.csv", "id,prompt\nNumber,What went wrong?\n1,a\n2,b\n3,c\n");
    for (flags, rows, is_warned) in [
        (&[][..], 4, true),
        (&["--header-rows", "2"], 3, false),
        (&["--header-rows", "1"], 4, false),
    ] {
        let output = rig.run_rows(&[&["in.csv"], flags].concat()).expect_code(0);
        assert_eq!(
            (output.json_lines().len(), output.stderr.contains("--header-rows 2")),
            (rows, is_warned)
        );
    }
}

#[test]
fn repeated_columns_are_carried_along() {
    let rig = Rig::new(|request| Reply::each(request, |_| "x".into()));
    rig.write("in.csv", "Summary,Labels,Labels\nCrash,ui,urgent\n");
    rig.run_rows(&["in.csv", "--template", "{{ item.summary }}", "-o", "out.csv"]).expect_code(0);
    assert_eq!(
        rig.read("out.csv"),
        "\u{feff}Summary,Labels,Labels,answer,status,error\r\nCrash,ui,urgent,x,done,\r\n"
    );
}

#[test]
fn a_glob_names_the_files_that_are_not_text_and_needs_no_template() {
    let rig = rooted();
    for (name, content) in
        [("docs/a.md", "Hello"), ("docs/b.exe", "MZ\0"), ("docs/c.zip", "PK\u{3}\u{4}\0\0")]
    {
        rig.write(name, content);
    }
    let host = rig.batcher();
    let list = host.call("submit_prompts", json!({"files": "docs/*", "system": "Summarise it."}));
    assert_answered(tasks(&list), &["docs/a.md\n\nHello"]);
    assert_mentions(&list["warnings"].to_string(), &["2 left out", "docs/b.exe", "docs/c.zip"]);
    assert_mentions(
        &host.refusal("submit_prompts", json!({"files": "docs/*.exe", "system": "?"})),
        &["b.exe"],
    );
    assert_mentions(&host.refusal("submit_prompts", json!({"files": "docs/*"})), &["`system`"]);
}

#[test]
fn a_template_that_shows_the_whole_row_shows_each_column_once() {
    let rig = Rig::sound();
    rig.write("in.csv", "Ticket Text\na\n");
    for (template, prompt) in [
        ("{% for name in item %}{{ name }};{% endfor %}", "Ticket Text;"),
        ("{% set row = item %}{{ row.ticket_text }}", "a"),
    ] {
        assert_answered(&rig.run_rows(&["in.csv", "--template", template]).json_lines(), &[prompt]);
    }
}
