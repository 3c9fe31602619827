//! Ordinary sheets that are easily misread. The model is to see what a person sees.

use std::io::{Cursor, Write};

use calamine::{Data, Xlsx};
use llm_batcher_tests::*;
use rust_xlsxwriter::{Format, Formula, Table, TableColumn, Url, Worksheet, XlsxError};
use serde_json::json;

use crate::documents::original;
use crate::workbooks::{load, save, sheet};

type Outcome = Result<(), XlsxError>;

/// Runs a `file`, whose rows must give these `prompts`, and returns what was said.
#[track_caller]
fn reads(rig: &Rig, file: &str, template: &str, prompts: &[&str]) -> String {
    let output = rig.run_rows(&[file, "--template", template]).expect_code(0);
    let answer = |prompt: &&str| if prompt.is_empty() { String::new() } else { answer_to(prompt) };
    let answers: Vec<String> = prompts.iter().map(answer).collect();
    assert_eq!(column(&output.json_lines(), "answer"), answers, "{file}");
    output.stderr
}

#[track_caller]
fn reads_text(file: &str, content: impl AsRef<[u8]>, prompts: &[&str]) -> String {
    let rig = Rig::sound();
    rig.write(file, content);
    reads(&rig, file, "{{ item.text }}", prompts)
}

#[track_caller]
fn reads_sheet(sheet: Worksheet, template: &str, prompts: &[&str]) -> String {
    let rig = Rig::sound();
    save(&rig, [sheet]);
    reads(&rig, "in.xlsx", template, prompts)
}

#[test]
fn an_older_encoding_is_guessed_and_named_or_else_stated() {
    let russian = b"text\n\xc3\xe4\xe5 \xec\xee\xe9 \xe7\xe0\xea\xe0\xe7?\n";
    assert_mentions(&reads_text("in.csv", russian, &["Где мой заказ?"]), &["windows-1251"]);
    assert!(!reads_text("in.csv", "text\nГде?", &["Где?"]).contains("Warning"));

    let rig = Rig::sound();
    let unmarked: Vec<u8> = "Где?".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (encoding, bytes) in [("KOI8-R", &b"\xe7\xc4\xc5?"[..]), ("utf-16le", &unmarked)] {
        rig.write("in.txt", bytes);
        let output = rig.run_rows(&["in.txt", "--encoding", encoding]).expect_code(0);
        assert_answered(&output.json_lines(), &["Где?"]);
    }
    assert_mentions(&rig.run_rows(&["in.txt"]).expect_code(2).stderr, &["UTF-16", "--encoding"]);
    let unknown = rig.run_rows(&["in.txt", "--encoding", "russian"]).expect_code(2);
    assert_mentions(&unknown.stderr, &["encoding", "windows-1251"]);
}

#[test]
fn quotes_mean_what_their_writer_meant() {
    let tabs = "id\ttext\n1\t\"Best buy\n2\tb\n3\t13\"\n4\td\n5\n";
    reads_text("in.tsv", tabs, &["\"Best buy", "b", "13\"", "d", ""]);
    reads_text("in.csv", "id,text\n1,\"The \\\"big\\\" lid\"\n", &["The \"big\" lid"]);
}

#[test]
fn a_merged_value_is_in_all_its_rows_and_a_merged_heading_loses_no_name() -> Outcome {
    let (rig, plain) = (Rig::sound(), Format::new());
    let rows: [&[&str]; 5] = [
        &[],
        &[],
        &["", "price", "speed", "price", "care"],
        &["", "low", "fast", "high", "good"],
        &["", "fair", "slow", "", ""],
    ];
    let mut ratings = sheet("Ratings", &rows);
    ratings
        .merge_range(0, 0, 0, 4, "Our shops", &plain)?
        .merge_range(1, 0, 2, 0, "shop", &plain)?;
    ratings.merge_range(1, 1, 1, 2, "May", &plain)?.merge_range(1, 3, 1, 4, "June", &plain)?;
    ratings.merge_range(3, 0, 4, 0, "Lyon", &plain)?.merge_range(4, 3, 4, 4, "shut", &plain)?;
    save(&rig, [ratings]);
    let template = "{{ item.shop }} {{ item.may_price }} {{ item.speed }} {{ item.care }}";
    reads(&rig, "in.xlsx", template, &["Lyon low fast good", "Lyon fair slow shut"]);
    for (template, flags) in [
        ("{{ item.speed }}", &[][..]),
        ("{{ item.shop }}", &["--header-rows", "2"]),
        ("{{ item }}", &[]),
    ] {
        let command = [&["in.xlsx", "--template", template, "-o", "out.xlsx"], flags].concat();
        rig.run_rows(&command).expect_code(0);
        let written = load(&rig, "out.xlsx");
        let names = ["shop", "May price", "speed", "June price", "care"].map(Data::from);
        assert_eq!((written.len(), &written[0][..5]), (3, &names[..]), "{template}");
    }

    // A wide heading alone does not make the first row a header.
    let mut people = sheet("People", &[&["id"], &["1", "Anna", "Meier"], &["2"]]);
    people.merge_range(2, 1, 2, 3, "Ben", &plain)?;
    people.merge_range(0, 1, 0, 2, "name", &plain)?;
    reads_sheet(people, "{{ item.name }}/{{ item.column_3 }}", &["Anna/Meier", "Ben/"]);
    Ok(())
}

#[test]
fn a_number_keeps_its_unit() -> Outcome {
    let cells = [
        (0.125, "0.0%", "12.5%"),
        (900.0, "0 \"EUR\"", "900 EUR"),
        (900.0, "#,##0\\ [$JPY]", "900 JPY"),
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (5.0, "_(\"$\"* #,##0.00_)", "$5.00"),
        (-5.0, "\"$\"0.00;[Red]\"$\"0.00", "-$5.00"),
        (5_551_234_567.0, "(000) 000-0000", "(555) 123-4567"),
        (-1234.567, "#,##0.0_);[Red](#,##0.0)", "-1234.567"),
    ];
    let mut prices = sheet("Prices", &[&["text"]]);
    for (row, (value, format, _)) in (1..).zip(cells) {
        prices.write_with_format(row, 0, value, &Format::new().set_num_format(format))?;
    }
    prices.write_with_format(9, 0, 0.504, &Format::new().set_num_format_index(9))?;
    let shown = [&cells.map(|(.., shown)| shown)[..], &["50%"]].concat();
    let rig = Rig::sound();
    save(&rig, [prices]);
    reads(&rig, "in.xlsx", "{{ item.text }}", &shown);
    let lines = rig.run_rows(&["in.xlsx", "--template", "{{ item.text }}"]).json_lines();
    assert_eq!(lines[8]["item"]["text"], "0.504", "the output is not rounded");
    Ok(())
}

#[test]
fn an_error_is_empty_to_the_model_but_kept_and_counted() -> Outcome {
    let (rig, mut rows) = (Rig::sound(), sheet("Data", &[&["id", "text"], &["1", "a"], &["2"]]));
    rows.write_formula(2, 1, Formula::new("=NA()").set_result("#N/A"))?;
    save(&rig, [rows]);
    let said = reads(&rig, "in.xlsx", "{{ item.text }}", &["a", ""]);
    assert_mentions(&said, &["#N/A", "1 cell from row 3"]);
    rig.run_rows(&["in.xlsx", "--template", "{{ item.text }}", "-o", "out.xlsx"]).expect_code(0);
    assert_eq!(load(&rig, "out.xlsx")[2][1], Data::from("#N/A"));
    reads_text("in.csv", "id,text\n1,#REF!\n2,#1 fan\n", &["", "#1 fan"]);
    Ok(())
}

#[test]
fn marked_totals_are_left_out_and_notes_and_hidden_rows_are_named() -> Outcome {
    let data = || sheet("Data", &[&["text", "n"], &["a", "1"], &["b", "2"], &["c", "3"]]);
    let columns = [
        TableColumn::new().set_header("text").set_total_label("All"),
        TableColumn::new().set_header("n"),
    ];
    let mut marked = data();
    marked.add_table(0, 0, 4, 1, &Table::new().set_columns(&columns).set_total_row(true))?;
    assert!(!reads_sheet(marked, "{{ item.text }}", &["a", "b", "c"]).contains("Warning"));

    let mut report = data();
    report.write(5, 0, "Unaudited")?.set_row_hidden(1)?.set_row_hidden(3)?;
    let said = reads_sheet(report, "{{ item.text }}", &["a", "b", "c", "Unaudited"]);
    assert_mentions(&said, &["from row 6 on", "notes", "2 hidden rows"]);
    Ok(())
}

#[test]
fn a_hyperlink_keeps_its_address() -> Outcome {
    let (rig, mut rows) = (Rig::sound(), sheet("Data", &[&["prompt"]]));
    let addresses =
        ["https://example.com/?a=1&b=2", "https://example.com/7", "https://example.com/c?x&y"];
    rows.write_url(1, 0, Url::new(addresses[0]).set_text("Ticket"))?;
    rows.write_url(2, 0, addresses[1])?.write(2, 0, 7)?;
    let formula = Formula::new(format!("=HYPERLINK(\"{}\",\"c\")", addresses[2]));
    rows.write_formula(3, 0, formula.set_result("c"))?;
    save(&rig, [rows]);
    rig.run_rows(&["in.xlsx", "-o", "out.xlsx"]).expect_code(0);

    let shown: Vec<Data> = load(&rig, "out.xlsx")[1..].iter().map(|row| row[0].clone()).collect();
    assert_eq!(shown, ["Ticket".into(), Data::Float(7.0), "c".into()]);
    let mut written: Xlsx<_> = calamine::open_workbook(rig.path("out.xlsx")).unwrap();
    let links = written.hyperlinks_by_sheet_name("Data").unwrap();
    assert_eq!(links.into_iter().filter_map(|it| it.target).collect::<Vec<_>>(), addresses);
    Ok(())
}

#[test]
fn a_long_number_keeps_every_digit_in_rows_and_in_answers() {
    const SIM: &str = "89014103211118510720";
    reads_text("in.jsonl", format!("{{\"text\": {SIM}}}\n{{\"text\": 0.25}}"), &[SIM, "0.25"]);

    let rig = Rig::new(|request| Reply::each(request, |_| format!("{{\"sim\": {SIM}}}")));
    rig.write("in.txt", "a");
    rig.run_rows(&["in.txt", "--field", "sim:integer", "-o", "out.xlsx"]).expect_code(0);
    assert_eq!(load(&rig, "out.xlsx")[1][4], Data::from(SIM));
}

#[test]
fn a_formula_that_was_never_computed_draws_a_warning_wherever_it_is() {
    let (rig, mut sheet) = (Rig::sound(), sheet("Data", &[&["id", "note", "prompt"]]));
    sheet.write_row_matrix(1, 0, [["1", "a", "b"]; 1_398]).unwrap();
    sheet.set_formula_result_default("").write_formula(1_399, 2, "=A2").unwrap();
    save(&rig, [sheet]);
    let said = || rig.run_rows(&["in.xlsx", "--limit", "1"]).stderr;
    assert!(!said().contains("formula"), "it has come to an empty text");

    // As openpyxl writes it, without a type.
    let mut computed =
        zip::ZipArchive::new(std::fs::File::open(rig.path("in.xlsx")).unwrap()).unwrap();
    let mut bare = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..computed.len() {
        let part = computed.by_index(index).unwrap();
        bare.start_file(part.name().unwrap(), zip::write::SimpleFileOptions::default()).unwrap();
        let xml = std::io::read_to_string(part).unwrap();
        bare.write_all(xml.replace(" t=\"str\"", "").as_bytes()).unwrap();
    }
    rig.write("in.xlsx", bare.finish().unwrap().into_inner());
    assert_mentions(&said(), &["row 1400 has a formula"]);
}

#[test]
fn a_workbook_whose_zip_headers_disagree_on_a_time_is_read() {
    const TIME: usize = 10;
    let rig = Rig::sound();
    save(&rig, [sheet("Data", &[&["text"], &["a"]])]);
    let mut bytes = std::fs::read(rig.path("in.xlsx")).unwrap();
    let headers: Vec<usize> =
        (0..bytes.len()).filter(|at| bytes[*at..].starts_with(b"PK\x03\x04")).collect();
    headers.into_iter().for_each(|at| bytes[at + TIME] ^= 1);
    reads_text("in.xlsx", bytes, &["a"]);
}

#[test]
fn text_with_a_workbooks_name_is_read() {
    reads_text("in.xls", "id\ttext\n1\ta, b\n", &["a, b"]);
    let page = "<html><style>td > b {}</style><h1>Tickets</h1><TABLE border=1>\
        <tr><th>shop<th>text<tr><td rowspan=2>Lyon<td>caf&eacute; &amp;\n <b>tea</b><br>to go\
        <tr><td>b</td></tr></TABLE>";
    let rig = Rig::sound();
    rig.write("in.xls", page);
    reads(
        &rig,
        "in.xls",
        "{{ item.shop }}: {{ item.text }}",
        &["Lyon: café & tea\nto go", "Lyon: b"],
    );
}

#[test]
fn one_bad_json_line_costs_at_most_its_row() {
    let rig = Rig::sound();
    let lines = [
        r#"{"text": "cut \ud83d", "n": 1, "tag": "x"}"#,
        r#"{"text": "whole \ud83d\ude00 NaN", "n": NaN, "tag": "x"}"#,
        r#"{"text": "bare"}"#,
    ];
    rig.write("in.jsonl", lines.join("\n"));
    let template = "{{ item.text }}/{{ item.n }}/{{ item.tag | default('none') }}";
    let prompts = ["cut \u{fffd}/1/x", "whole 😀 NaN//x", "bare//none"];
    let said = reads(&rig, "in.jsonl", template, &prompts);
    assert_mentions(&said, &["missing key", "row 3"]);

    rig.write("in.jsonl", "{\"prompt\": \"broken\n\"whole\"");
    let rows = rig.run_rows(&["in.jsonl"]).expect_code(1).json_lines();
    assert_mentions(assert_failed(&rows[0], "render_failed"), &["line 1 is not valid JSON"]);
    assert_answered(&rows[1..], &["whole"]);
}

#[test]
fn rows_are_found_in_an_objects_only_list() {
    let tickets = json!([{"text": "a"}, {"text": "b"}]);
    for wrapped in [
        json!({"tickets": tickets, "count": 2}),
        json!({"data": {"tickets": tickets}, "errors": [], "fields": ["text"]}),
    ] {
        reads_text("in.json", format!("{wrapped:#}"), &["a", "b"]);
    }
}

#[test]
fn a_stray_cell_at_the_edge_of_the_sheet_refuses_nothing() -> Outcome {
    for (row, column, rows) in [(0, 16_383, 2_000), (2, 16_383, 2_000), (1_048_575, 0, 2_001)] {
        let (rig, mut data) = (Rig::sound(), sheet("Data", &[&["prompt"]]));
        data.write_column(1, 0, ["a"; 2_000])?.write(row, column, "x")?;
        save(&rig, [data]);
        let output = rig.run_rows(&["in.xlsx", "--dry-run"]).expect_code(0);
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&output.stdout).unwrap()["tasks"],
            rows
        );
        assert_eq!(output.stderr.contains("row 1048576"), column == 0);
    }
    Ok(())
}

#[test]
fn older_and_open_workbooks_show_their_units_merges_and_hidden_rows_too() {
    for (file, prompts) in [
        ("xlwt.xls", ["12.5%|900 €|02134", "33.3%||00007"]),
        ("odfpy.ods", ["12.5%|900 JPY|900 JPY", "12.5%|1.1|x"]),
    ] {
        let rig = Rig::sound();
        rig.write(file, original(file));
        let said = reads(&rig, file, "{{ item.a }}|{{ item.b }}|{{ item.c }}", &prompts);
        assert_mentions(&said, &["1 hidden row"]);
    }
}

#[test]
fn a_telephone_number_keeps_what_its_format_puts_before_it() -> Outcome {
    let mut numbers = sheet("Numbers", &[&["text"]]);
    for (row, format) in (1..).zip(["0#########", "\\+31000000000", "#,##0.00"]) {
        numbers.write_number_with_format(
            row,
            0,
            612_345_678,
            &Format::new().set_num_format(format),
        )?;
    }
    reads_sheet(numbers, "{{ item.text }}", &["0612345678", "+31612345678", "612345678"]);
    Ok(())
}

#[test]
fn excels_unicode_text_is_a_table() {
    let export = "\u{feff}id\tText\r\n1\ta, b\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    reads_text("in.txt", export.collect::<Vec<u8>>(), &["a, b"]);
}

#[test]
fn a_row_with_bytes_that_are_no_text_fails_alone() {
    for bad in [&b"cut \xc3"[..], b"caf\xe9", b"a\0b"] {
        let rig = Rig::sound();
        rig.write("in.csv", ["prompt\nGrüße\n".as_bytes(), bad, "\nnaïve\n".as_bytes()].concat());
        let rows = rig.run_rows(&["in.csv"]).expect_code(1).json_lines();
        assert_mentions(assert_failed(&rows[1], "render_failed"), &["line 3"]);
        assert_answered(&[rows[0].clone(), rows[2].clone()], &["Grüße", "naïve"]);
    }
}
