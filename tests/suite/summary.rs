//! What `run` shows of its result: counts, mistakes, rows to review, and the same as JSON.

use calamine::{Reader, Xlsx};
use llm_batcher_tests::*;
use serde_json::json;

const ASK: [&str; 5] = ["in.csv", "--template", "{{ item.text }}", "--choices", "bug,idea,praise"];

fn rig() -> Rig {
    let rig = Rig::new(|request| match request.prompt.contains("rude") {
        true => Reply::error(400, "content_filter", "No."),
        false => {
            Reply::each(request, |text| if text.contains("crash") { "bug" } else { "idea" }.into())
        }
    });
    rig.write(
        "in.csv",
        "text,Team\na crash,bug\n=slow,Bug\ndark mode,idea\nmore fonts,wish\nrude,bug\n",
    );
    rig.provider_config(json!({"price": {"input": 1, "output": 2}}))
}

fn sheet(rig: &Rig, name: &str) -> Vec<String> {
    let mut workbook: Xlsx<_> = calamine::open_workbook(rig.path("out.xlsx")).unwrap();
    assert_eq!(workbook.sheet_names(), ["Sheet1", "Summary", "Mistakes"]);
    assert_eq!(workbook.worksheet_formula(name).unwrap().used_cells().count(), 0);
    let line = |row: &[calamine::Data]| {
        row.iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join("|")
            .trim_end_matches('|')
            .to_owned()
    };
    workbook.worksheet_range(name).unwrap().rows().map(line).collect()
}

#[test]
fn the_counts_and_the_mistakes_are_in_the_terminal_the_workbook_and_the_json() {
    let rig = rig();
    let flags = ["--expect", "Team", "-o", "out.xlsx", "-o", "out.csv", "--json"];
    let output = rig.run_rows(&[&ASK[..], &flags].concat()).expect_code(1);
    assert!(
        output
            .stderr
            .starts_with("Warning: column `Team` has labels that are not among the choices")
    );
    assert_mentions(&output.stderr, &["`wish` (1)", "idea       3  75.0%", "praise     0   0.0%"]);

    let summary = output.json_document();
    assert_eq!(summary["counts"], json!({"done": 4, "failed": 1}));
    assert_eq!(summary["label_counts"]["answer"]["bug"], json!({"count": 1, "share": 0.25}));
    assert_eq!(summary["savings"]["total_tokens"], rig.provider.tokens());
    assert_eq!(
        (&summary["scores"][0]["right"], &summary["scores"][0]["scored"]),
        (&json!(2), &json!(5))
    );
    assert_eq!(
        (&summary["first_error"]["code"], &summary["exit_code"]),
        (&json!("refused"), &json!(1))
    );

    assert_eq!(
        sheet(&rig, "Mistakes"),
        [
            "row|text|expected|answer",
            "3|=slow|Bug|idea",
            "5|more fonts|wish|idea",
            "6|rude|bug|(failed)"
        ]
    );
    let (lines, cost) = (
        sheet(&rig, "Summary"),
        format!("Cost|{}", summary["savings"]["estimated_cost_usd"].as_f64().unwrap()),
    );
    for line in ["template|{{ item.text }}", "model|scripted", "idea|3|0.75", "Bug|idea|1", &cost] {
        assert!(lines.contains(&line.into()), "{line} is not in {lines:#?}");
    }
    assert_mentions(
        &rig.read("out.csv"),
        &["error,mistake\r\n", "bug,done,,\r\n", "idea,done,,Team is wish\r\n"],
    );
    assert_mentions(
        &rig.run_rows(&[&ASK[..], &["--json"]].concat()).expect_code(2).stderr,
        &["--output"],
    );
}

#[test]
fn a_review_marks_failures_and_then_labels_that_do_not_fit_without_a_request() {
    let rig = Rig::new(|request| match request.prompt.contains("rude") {
        true => Reply::error(400, "content_filter", "No."),
        false => Reply::each(request, |text| {
            if text.contains("crash") != text.ends_with("77") { "bug" } else { "idea" }.into()
        }),
    });
    let row = |number: usize| {
        format!("{} {number}\n", ["The app crashes on start", "Please add a dark mode"][number % 2])
    };
    rig.write("in.csv", format!("text\nrude\n{}", (0..200).map(row).collect::<String>()));
    let before = rig.run_rows(&ASK).expect_code(1).json_lines();
    rig.provider.take_requests();

    let rows = rig.run_rows(&[&ASK[..], &["--review", "3"]].concat()).expect_code(1).json_lines();
    let marked: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((row["item"]["text"].as_str()?, row["review"].as_str()?)))
        .collect();
    let unlike = "its text is more like those labelled idea";
    assert_eq!(
        marked,
        [
            ("rude", "it failed"),
            ("Please add a dark mode 77", unlike),
            ("Please add a dark mode 177", unlike)
        ]
    );
    assert!(rows.iter().zip(before).all(|(row, before)| row["answer"] == before["answer"]));
    assert_eq!(rig.provider.texts(), ["rude"]);
}

#[test]
fn a_review_marks_the_rows_whose_answers_differed() {
    let rig = Rig::new(|request| {
        Reply::each(request, |_| if request.is_lone() { "bug" } else { "idea" }.into())
    });
    rig.write("in.csv", format!("text\n{}", prompts("row", 40).join("\n")));
    let rows = rig.run_rows(&[&ASK[..], &["--review", "4"]].concat()).expect_code(0).json_lines();
    let reasons: Vec<_> = rows.iter().filter_map(|row| row["review"].as_str()).collect();
    assert_eq!(reasons, ["its answers differed when it was asked again"; 4]);
}
