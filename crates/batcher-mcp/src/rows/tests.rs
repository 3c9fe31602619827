use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| name.to_string()).collect()
}

fn open(name: &str, content: impl AsRef<[u8]>, wanted: &[&str]) -> Result<Table, RowsError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, content).unwrap();
    let max_file_bytes = (4 << 20).try_into().unwrap();
    let reading = Reading { wanted: names(wanted), ..Reading::default() };
    read(&path, &reading, &Limits { max_file_bytes, ..Limits::default() })
}

fn rows(table: &mut Table) -> Vec<Row> {
    table.rows().map(Result::unwrap).collect()
}

/// The header, then each row.
fn grid(mut table: Table) -> Vec<Vec<String>> {
    let texts = |row: Row| row.cells.iter().map(|cell| cell.text().into()).collect();
    let rows = rows(&mut table).into_iter().map(texts);
    [table.columns.names].into_iter().chain(rows).collect()
}

#[track_caller]
fn prompts(name: &str, content: &str) -> Vec<String> {
    let mut table = open(name, content, &[PROMPT]).unwrap();
    let column = table.column(PROMPT).unwrap();
    rows(&mut table).iter().map(|row| row.cell(column).text().into()).collect()
}

/// As CSV, with a column that holds `answer`.
fn written(mut table: Table, answer: &str) -> String {
    let (mut out, mut columns, answer) =
        (Vec::new(), table.columns.clone(), Cell::Text(answer.into()));
    columns.push("answer");
    let mut sheet = SheetWriter::new(SheetFormat::Csv, &mut out, None, &columns.names).unwrap();
    for row in rows(&mut table) {
        sheet
            .write((0..table.columns.names.len()).map(|at| row.cell(at)).chain([&answer]))
            .unwrap();
    }
    sheet.finish(|| Ok(Vec::new())).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn text_has_a_prompt_on_each_line() {
    assert_eq!(prompts("in.TXT", "a, \"b\"\r\n\r\n c \r\u{feff}d\u{1a}"), ["a, \"b\"", "c", "d"]);
}

#[test]
fn an_untidy_table_reads_like_a_clean_one() {
    for content in [
        "id,prompt\n007,\"a, b\"\n8,c",
        "id , prompt \n007, \"a, b\" \n8, c\n",
        "sep=;\nid;prompt\n007;a, b\n8;c\n",
        "Tickets, March\n\nid\tprompt\n007\ta, b\n\t\n8\tc\n",
        "Tickets;;\n;;\nid;prompt;\n007;a, b;\n;;\n8;c;\n",
        ",id,prompt\n,007,\"a, b\",\n,8,c,\n",
        "id,prompt\n007,\"a, b\"\nid,prompt\n8,c\n",
        "```csv\nid,prompt\n007,\"a, b\"\n8,c\n```\n",
    ] {
        for wanted in [&[PROMPT][..], &[]] {
            let table = open("in.csv", content, wanted).unwrap();
            assert_eq!(grid(table), [["id", "prompt"], ["007", "a, b"], ["8", "c"]], "{content}");
        }
    }
}

#[test]
fn a_single_column_keeps_its_commas_and_quotes() {
    let content = "Prompt\nWell, why; then?\n\"Yes, now\" she said\n\"a,\nb\"\n";
    assert_eq!(prompts("in.csv", content), ["Well, why; then?", "\"Yes, now\" she said", "a,\nb"]);
    assert_eq!(prompts("in.csv", "My list\nprompt\na, b\nc, d\n"), ["a, b", "c, d"]);
    let unnamed = open("in.csv", "text\na, b\nc\n", &[]).unwrap();
    assert_eq!(grid(unnamed), [["text"], ["a, b"], ["c"]]);
}

#[test]
fn a_files_own_way_of_quoting_is_followed() {
    for (content, expected) in [
        ("id\tprompt\n1\t\"Best buy\n2\t13\"\n", ["\"Best buy", "13\""]),
        ("id\tprompt\n1\t\"Best buy\n2\t\"a \"\"b\"\"\"\n", ["\"Best buy", "a \"b\""]),
        ("id\tprompt\n1\t\"a\nb\"\n2\t\"c\td\"\n", ["a\nb", "c\td"]),
        (r#"id,prompt|1,"The \"big\", red lid"|2,"C:\\ \d""#, [r#"The "big", red lid"#, r"C:\ \d"]),
        (r#"id,prompt|1,"13\""|2,b"#, ["13\"", "b"]),
        (r#"id,prompt|1,"C:\"|2,"a \""b""#, [r"C:\", r#"a \"b"#]),
    ] {
        assert_eq!(prompts("in.csv", &content.replace('|', "\n")), expected, "{content}");
    }
}

#[test]
fn only_what_looks_like_totals_or_notes_at_the_end_draws_a_warning() {
    for (end, line) in [
        ("Total:,,3\n", Some(4)),
        ("\nExported,today\nConfidential\n", Some(5)),
        ("Source: our own count\n", Some(4)),
        ("3,,\n", None),
        ("\n3,c,1\n", None),
        ("Total,,3\n3,c,1\n", None),
    ] {
        let table = open("in.csv", format!("id,prompt,n\n1,a,1\n2,b,2\n{end}"), &[PROMPT]).unwrap();
        let start = table.warnings.first().and_then(|it| it.split(" on,").next().map(String::from));
        assert_eq!(start, line.map(|line| format!("from row {line}")), "{end}");
    }
}

#[test]
fn a_cell_that_equals_a_wanted_name_is_no_header() {
    let table = open("in.csv", "id,text\n1,prompt\n2,b\n", &[PROMPT]).unwrap();
    assert_eq!(grid(table), [["id", "text"], ["1", "prompt"], ["2", "b"]]);
}

#[test]
fn short_rows_and_unnamed_columns_are_filled_in() {
    let table = open("in.csv", ",prompt,note\n0,a\n", &[PROMPT]).unwrap();
    assert_eq!(grid(table), [["column 1", "prompt", "note"], ["0", "a", ""]]);
}

#[test]
fn json_rows_are_objects_or_strings() {
    assert_eq!(prompts("in.json", r#"{"prompt": "a", "tags": ["b"]}"#), ["a"]);
    assert_eq!(
        prompts(
            "in.jsonl",
            " {\"prompt\": \n {\"prompt\": 1.50000000000000000000}\n {\"prompt\": 2}"
        ),
        ["", "1.5", "2"]
    );
    assert_eq!(prompts("in.jsonl", r#"["a", "b"]"#), ["a", "b"]);
    assert_eq!(prompts("in.json", r#"["a", {" Prompt": "b", "n": 1}]"#), ["a", "b"]);
    assert_eq!(prompts("in.jsonl", "{\n\"PROMPT\": \"a\"\n}\n\n\"b\"\n"), ["a", "b"]);
}

#[test]
fn rows_know_their_line() {
    for (name, content) in [
        ("in.txt", "\na\n\n\nb"),
        ("in.csv", "id,prompt\r\n1,\"a\r\n\"\r\n\r\n2,b"),
        ("in.json", "[\n\"a\",\n\n\n\"b\"]"),
        ("in.jsonl", "\n\"a\"\n\n\n\"b\""),
    ] {
        let mut table = open(name, content, &[PROMPT]).unwrap();
        assert_eq!(
            rows(&mut table).iter().map(|row| row.line).collect::<Vec<_>>(),
            [2, 5],
            "{name}"
        );
    }
}

#[test]
fn a_broken_or_ambiguous_file_is_refused_with_its_line() {
    for (name, content, message) in [
        ("in.csv", "id,prompt\n1,\"a\n2,b\n", "line 2 opens a quote"),
        ("in.csv", "id,prompt\n1,\"a\n2,\"b\"\n", "line 2 opens a quote"),
        ("in.csv", "\"id,prompt\n1,a\n", "line 1 opens a quote"),
        ("in.csv", "id,prompt\n1,a\n2,b, c\n", "line 3 has more cells"),
        ("in.csv", "id,prompt,note\n1,a,\n2,b, c,\n", "line 3 has more cells"),
        ("in.csv", "prompt,\na, b\n", "line 2 has more cells"),
        ("in.csv", "Prompt\nid,prompt\n1,a\n", "line 1 and line 2 could each be the header"),
        ("in.csv", "text\na, b\nc, d\n", "line 1 and line 2 could each be the header"),
        ("in.csv", "id,prompt\n,\n", "it holds no rows"),
        ("in.jsonl", "\n\n{\"b\": 1\nc\n", "line 3 is not valid JSON"),
        ("in.json", "[\n\n5]", "line 3 holds `5`"),
        ("in.json", r#"{"a": ["x"], "b": ["y"]}"#, "it holds the lists `a`, `b`"),
        ("in.json", r#"{"prompt": {"0": "a", "1": "b"}}"#, "it holds columns, not rows"),
        ("in.json", r#"{"id": [1], "prompt": ["a"]}"#, "it holds columns, not rows"),
        ("in.xlsx", "PK\x03\x04", "it cannot be read as a workbook"),
        ("in.xls", "<Workbook/>", "it is not a workbook"),
        ("in.pdf", "%PDF", "its format is unknown"),
        ("in.txt", &"a".repeat(5 << 20), "it is over 4194304 bytes"),
    ] {
        let error = open(name, content, &[PROMPT]).unwrap_err().to_string();
        assert!(error.contains(&format!("{name}: {message}")), "{error}");
    }
}

#[test]
fn columns_answer_to_any_spelling() {
    let table = open("in.csv", "ID, Ticket Text \n1,a\n", &[]).unwrap();
    assert_eq!(table.column("ticket_text").unwrap(), 1);
    let error = table.column("tiket_text").unwrap_err().to_string();
    assert!(error.contains("only `ID`, `Ticket Text`; did you mean `Ticket Text`?"), "{error}");
}

#[test]
fn repeated_names_are_carried_along_and_refused_only_when_asked_for() {
    for (name, content) in [
        ("in.csv", "Labels,labels,Labels_2,prompt\na,b,c,d\n"),
        ("in.json", r#"[{"Labels": "a", "labels": "b", "Labels_2": "c", "prompt": "d"}]"#),
    ] {
        let mut table = open(name, content, &[PROMPT]).unwrap();
        let row = &rows(&mut table)[0];
        let fields = json!({"Labels": "a", "labels_3": "b", "Labels_2": "c", "prompt": "d"});
        assert_eq!(Value::from(table.columns.fields(row)), fields);
        assert!(table.column("LABELS").unwrap_err().to_string().contains("twice"));
        assert!(written(table, "x").starts_with("\u{feff}Labels,labels,Labels_2,prompt,answer"));
    }
}

#[test]
fn in_a_single_column_an_empty_line_is_a_row() {
    for content in [
        "prompt\na\n\nb\n\"\"\n\n\n",
        "prompt,\r\r\na,\r\r\n,\r\r\nb,\r\r\n\"\"",
        "T\n\nprompt\na\n \nb\n\"\"\n",
    ] {
        assert_eq!(prompts("in.csv", content), ["a", "", "b", ""], "{content:?}");
    }
}

#[test]
fn a_surveys_further_header_rows_are_no_rows() {
    let ids = r#""{""ImportId"":""startDate""}","{""ImportId"":""endDate""}","{""ImportId"":""QID1_TEXT""}""#;
    for top in [
        format!("StartDate,EndDate,prompt\nWhen,Until,Why?\n{ids}"),
        "StartDate,EndDate,prompt\nStart Date,End Date,Why?".into(),
        "Respondent ID,Start Date,prompt\n,,Open-Ended Response".into(),
    ] {
        let content = format!("{top}\n1,2026-01-01,a\n2,2026-01-02,b\n3,2026-01-02,c\n");
        assert_eq!(prompts("in.csv", &content), ["a", "b", "c"]);
        assert_eq!(open("in.csv", content, &[]).unwrap().warnings, [""; 0]);
    }
    let unnamed =
        open("in.csv", "Respondent ID,Collector ID,Pets,\n,,Cat,Dog\n1,2,Cat,\n", &[]).unwrap();
    assert_eq!(unnamed.columns.names, ["Respondent ID", "Collector ID", "Pets", "Dog"]);
}

#[test]
fn written_columns_never_replace_the_inputs() {
    let table = open("in.json", r#"[{"Answer": [1], "n": null}, "é"]"#, &[]).unwrap();
    let lines = ["\u{feff}Answer,n,prompt,answer_2", "[1],,,x", ",,é,x"];
    assert_eq!(written(table, "x").lines().collect::<Vec<_>>(), lines);
}

#[test]
fn no_written_cell_is_a_formula() {
    for formula in ["=1+1", " =A1", "@SUM(A1)", "+A1", "-2+3", "-inf", "- a list"] {
        let table = open("in.json", json!([{formula: formula}]).to_string(), &[]).unwrap();
        assert_eq!(written(table, formula).matches('\'').count(), 3, "{formula}");
    }
    for number in ["-5", "+1.5", "-1,5", "-.5e-3"] {
        let table = open("in.txt", "a=b", &[]).unwrap();
        assert!(!written(table, number).contains('\''), "{number}");
    }
}

#[test]
fn awkward_files_take_linear_time() {
    let started = std::time::Instant::now();
    for (name, piece) in [("in.csv", "\"a\"b,"), ("in.csv", "\"\""), ("in.jsonl", "\"a\"\n")] {
        _ = open(name, piece.repeat(100_000), &[PROMPT]);
    }
    assert!(started.elapsed().as_secs() < 30);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_way_of_saving_a_table_gives_its_cells_back(
        rows in prop::collection::vec(prop::collection::vec("[aé0]([a,;\t\n\" ]{0,6}[b\"])?", 3), 1..6),
        width in 1..=3usize,
        delimiter in prop::sample::select(&b",;\t"[..]),
        line_break in prop::sample::select(&["\n", "\r\n", "\r"][..]),
        title in prop::sample::select(&["", "Tickets\n", "Tickets; all, so far\n\n"][..]),
        empty_columns in 0..3usize,
        encoding in 0..3,
    ) {
        let header = names(&["Prompt", "id", "note"]);
        let cells: Vec<_> = [&header].into_iter().chain(&rows).map(|row| &row[..width]).collect();
        let mut csv = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::from(title));
        for row in &cells {
            csv.write_record(row.iter().chain(&vec![String::new(); empty_columns])).unwrap();
        }
        let text = String::from_utf8(csv.into_inner().unwrap()).unwrap().replace('\n', line_break);
        let marked = format!("\u{feff}{text}");
        let bytes = match encoding {
            0 => text.into_bytes(),
            1 => marked.into_bytes(),
            _ => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        };
        let table = open("in.csv", bytes, &[PROMPT]).unwrap();
        prop_assert_eq!(grid(table), cells);
    }

    #[test]
    fn any_text_is_read_or_refused_without_a_panic(
        text in "(prompt|sep=|NaN|ud83d|<tr>|<td colspan=2>|<td rowspan=2>|[aé1,;\t\n\r\" {}\\[\\]:\\\\]){0,30}",
        name in prop::sample::select(&["in.csv", "in.json", "in.jsonl", "in.xls"][..]),
    ) {
        if let Ok(table) = open(name, text, &[PROMPT]) {
            written(table, "a");
        }
    }
}
