//! Spreadsheets as people save them, through `run` and `items_file`; and long jobs that are stopped.

use llm_batcher_tests::*;
use serde_json::{Value, json};

const TEMPLATE: &str = "{{ item.id }}: {{ item.ticket_text }}";
const CLEAN: &str = "id,ticket_text\n007,café\n008,\"a, b; \"\"c\"\"\nd\"\n";
const PROMPTS: [&str; 2] = ["007: café", "008: a, b; \"c\"\nd"];

fn run(rig: &Rig, args: &[&str]) -> Output {
    rig.run(Program::Batcher, &[&["run"], args].concat())
}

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
        let output = run(&rig, &[name, "--template", TEMPLATE]).expect_code(0);
        assert_answered(&output.json_lines(), &PROMPTS);
        let list = host.call("submit_prompts", json!({"items_file": name, "template": TEMPLATE}));
        assert_answered(tasks(&list), &PROMPTS);
        assert_eq!(column(tasks(&list), "label"), ["1", "2"]);
    }
}

#[test]
fn a_broken_sheet_or_a_missing_column_is_refused_with_its_line_before_anything_is_spent() {
    let rig = rooted();
    let host = rig.batcher();
    for (name, content, words) in [
        ("in.csv", "id,ticket_text\n1,a\n2,\"b\n3,c\n", &["line 3", "quote"][..]),
        ("in.csv", "id,ticket_text\n1,a\n2,b, c\n", &["line 3", "more cells"]),
        ("in.csv", "id,ticket_text,ID\n1,a,2\n", &["line 1", "twice"]),
        ("in.csv", "id,ticket_txt\n1,a\n", &["ticket_text", "ticket_txt"]),
        (
            "in.jsonl",
            "{\"id\": 1, \"ticket_text\": \"a\"}\n{\"id\": 2}\n",
            &["line 2", "ticket_text"],
        ),
        ("in.xlsx", "PK", &["CSV"]),
    ] {
        rig.write(name, content);
        let output = run(&rig, &[name, "--template", TEMPLATE, "-o", "out.csv"]).expect_code(2);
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
    run(&rig, &["in.csv", "-o", "./in.csv"]).expect_code(2);
    run(&rig, &["in.csv", "-o", "out.csv"]).expect_code(0);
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

    assert_answered(&run(&rig, &["in.csv"]).expect_code(0).json_lines(), &prompts);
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
    run(&rig, &["in.csv"]).expect_code(0);
    rig.provider.take_requests();

    prompts[20] = "edited".into();
    prompts.reverse();
    prompts.insert(0, "added".into());
    rig.write("in.csv", sheet(&prompts));
    let forecast = &run(&rig, &["in.csv", "--dry-run"]).expect_code(0).json_lines()[0];
    assert_eq!((&forecast["already_done"], &forecast["requests"]), (&json!(49), &json!(1)));
    assert_answered(&run(&rig, &["in.csv"]).expect_code(0).json_lines(), &prompts);
    assert_eq!(rig.provider.texts(), ["added", "edited"]);

    run(&rig, &["in.csv", "--system", "Other instructions"]).expect_code(0);
    assert_eq!(rig.provider.texts().len(), 2 + 51);
}

#[test]
fn a_dry_run_sends_and_writes_nothing_and_foretells_the_requests() {
    let rig = rooted().provider_config(json!({"price": {"input": 1.0, "output": 5.0}}));
    rig.write("in.csv", sheet(&prompts("ticket", 95)));
    let template = "Classify: {{ item.prompt }}";
    let flags = ["in.csv", "--template", template, "-o", "out.csv", "--dry-run"];
    let printed: Value = run(&rig, &flags).expect_code(0).json_lines().remove(0);
    let arguments = json!({"items_file": "in.csv", "template": template, "dry_run": true});
    assert_eq!(rig.batcher().call("submit_prompts", arguments), printed);
    assert_eq!(
        (&printed["tasks"], &printed["prompt"]),
        (&json!(95), &json!("Classify: ticket 000000"))
    );
    assert!(printed["estimated_cost_usd"].as_f64() > Some(0.0), "{printed}");
    assert!(rig.provider.count() == 0 && !rig.path("out.csv").exists());

    run(&rig, &flags[..5]).expect_code(0);
    assert_eq!(printed["requests"], rig.provider.count());
}

#[test]
fn rows_that_give_the_template_nothing_draw_a_warning() {
    let rig = Rig::sound();
    rig.write("in.csv", "id,text\n1,a\nTotal,\n");
    let arguments = ["run", "in.csv", "--template", "Sort: {{ item.text }}", "--dry-run"];
    let output = rig.run(Program::Batcher, &arguments).expect_code(0);
    assert_mentions(&output.stderr, &["Warning", "1 of the rows", "line 3"]);
}
