//! Recipes: what was asked, kept for another file.

use llm_batcher_tests::*;
use serde_json::json;

const SYSTEM: &str = "Sort the \"ticket\".\nA path such as C:\\new is no \'\'\'bug\'\'\'.";

fn rig() -> Rig {
    let rig = Rig::new(|request| {
        Reply::each(request, |text| if text.contains("crash") { "bug" } else { "idea" }.into())
    });
    rig.write("may.csv", "text\na crash\ndark mode\n");
    rig.write("june.csv", "id,text\n1,dark mode\n2,another crash\n");
    rig.config(json!({"roots": ["."]})).env("OPENAI_API_KEY", "sk-made-up")
}

#[test]
fn a_saved_recipe_asks_the_same_of_another_file_and_flags_override_it() {
    let rig = rig();
    let ask = [
        "--template",
        "{{ vars.lead }} {{ item.text }}",
        "--vars",
        r#"{"lead": "Ticket:", "none": null}"#,
        "--system",
        SYSTEM,
        "--choices",
        "bug,idea",
        "--model",
        "other",
    ];
    rig.run_rows(&[&["may.csv", "-o", "out.csv", "--save-recipe", "t.toml"][..], &ask].concat())
        .expect_code(0);
    let saved = rig.read("t.toml");
    assert_eq!(toml::from_str::<toml::Table>(&saved).unwrap()["system"].as_str(), Some(SYSTEM));
    assert!(
        saved.contains("\nA path")
            && !["may.csv", "out.csv", "sk-made-up"].iter().any(|it| saved.contains(it)),
        "{saved}"
    );

    // As Notepad saves it.
    rig.write("t.toml", format!("\u{feff}{}", saved.replace('\n', "\r\n")));
    rig.provider.take_requests();
    let rows = rig.run_rows(&["june.csv", "--recipe", "t.toml"]).expect_code(0).json_lines();
    assert_eq!(column(&rows, "answer"), ["idea", "bug"]);
    assert_eq!(rig.provider.texts(), ["Ticket: another crash"]);
    assert_eq!(rig.provider.requests()[0].body["model"], "other");

    let forecast = rig.run_rows(&[
        "june.csv",
        "--recipe",
        "t.toml",
        "--field",
        "why",
        "--template",
        "{{ item.id }}",
        "--dry-run",
    ]);
    assert_eq!(forecast.expect_code(0).json_document()["prompt"], "1");
    assert_mentions(
        &rig.run_rows(&["may.csv", "--save-recipe", "june.csv"]).expect_code(2).stderr,
        &[".toml"],
    );
}

#[test]
fn a_mistake_in_a_recipe_is_named() {
    let rig = rig();
    for (recipe, words) in [
        ("choises = ['a', 'b']", "did you mean `choices`"),
        ("output = 'a.csv'", "`output` is no key"),
        ("guarantee = 'high'", "`guarantee` cannot be used"),
        ("max_cost_usd = nan", "`max_cost_usd` cannot be used"),
        ("schema = '{'", "`schema` cannot be used"),
        ("\nsystem = “Sort it”", "line 2"),
    ] {
        rig.write("t.toml", recipe);
        assert_mentions(
            &rig.run_rows(&["may.csv", "--recipe", "t.toml"]).expect_code(2).stderr,
            &["t.toml", words],
        );
    }
    assert_eq!(rig.provider.count(), 0);
}

#[test]
fn a_date_in_a_recipe_reads_as_it_is_written() {
    let rig = rig();
    rig.write(
        "t.toml",
        "template = '{{ item.text }} on {{ vars.days[0] }}'\n[vars]\ndays = [2020-01-02]",
    );
    let forecast = rig.run_rows(&["may.csv", "--recipe", "t.toml", "--dry-run"]).expect_code(0);
    assert_mentions(forecast.json_document()["prompt"].as_str().unwrap(), &[" on 2020-01-02"]);
}

#[test]
fn agents_and_schedules_take_one_too() {
    let watch = json!({"id": "new", "trigger": "file-watch", "path": "inbox/*.txt", "recipe": "t.toml", "outputFile": "log.jsonl"});
    let rig = rig().config(json!({"tasks": [watch]}));
    rig.write(
        "t.toml",
        "template = 'Ticket: {{ item.text }}'\nchoices = ['bug', 'idea']\nmodel = 'scripted'",
    );
    rig.write("other.toml", "template = '{{ item.text }}'\nmodel = 'other'");
    rig.write("inbox/.keep", "");
    let host = rig.batcher();
    let job = host.call(
        "submit_prompts",
        json!({"items_file": "may.csv", "recipe": "t.toml", "system": "Be brief.", "template": ""}),
    );
    assert_eq!(job["counts"], json!({"done": 2, "bug": 1, "idea": 1}));
    assert_mentions(&rig.provider.request(0).system, &["Be brief.", "bug, idea"]);
    assert_mentions(
        &host.refusal("submit_prompts", json!({"items_file": "may.csv", "recipe": "other.toml"})),
        &["`other`", "not configured"],
    );
    assert_mentions(
        &host.refusal("submit_prompts", json!({"items_file": "may.csv", "recipe": "../t.toml"})),
        &["`roots`"],
    );

    rig.write("inbox/a.txt", "it crashes");
    until("the watch has its answer", || {
        std::fs::read_to_string(rig.path("log.jsonl")).is_ok_and(|log| log.contains("\"bug\""))
    });
    assert!(rig.provider.texts().contains(&"Ticket: it crashes".into()));
}

#[test]
fn a_recipes_own_model_is_named_and_a_dry_run_leaves_the_monitor_alone() {
    let rig = Rig::sound();
    rig.write("in.txt", "a");
    rig.write("old.toml", "model = 'older'");
    let told = rig.run_rows(&["in.txt", "--recipe", "old.toml", "--dry-run"]).expect_code(0).stderr;
    assert_mentions(&told, &["`older`", "--model"]);
    assert!(rig.path("data/batcher.db").exists() && !rig.path("data/monitor.db").exists());
}
