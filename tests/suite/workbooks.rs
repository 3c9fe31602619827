//! Workbooks in and out.

use std::collections::HashSet;
use std::io::{Cursor, Write};

use calamine::{Data, Reader, Xlsx};
use llm_batcher_tests::*;
use rust_xlsxwriter::{ExcelDateTime, Format, Formula, Workbook, Worksheet, XlsxError};
use serde_json::json;

pub fn save(rig: &Rig, sheets: impl IntoIterator<Item = Worksheet>) {
    let mut workbook = Workbook::new();
    sheets.into_iter().for_each(|sheet| workbook.push_worksheet(sheet));
    workbook.save(rig.path("in.xlsx")).unwrap();
}

pub fn sheet(name: &str, rows: &[&[&str]]) -> Worksheet {
    let mut sheet = Worksheet::new();
    sheet
        .set_name(name)
        .unwrap()
        .write_row_matrix(0, 0, rows.iter().map(|row| row.iter().copied()))
        .unwrap();
    sheet
}

/// The first sheet's cells, which must hold no formula.
pub fn load(rig: &Rig, name: &str) -> Vec<Vec<Data>> {
    let mut workbook: Xlsx<_> = calamine::open_workbook(rig.path(name)).unwrap();
    let sheet = workbook.sheet_names().remove(0);
    assert_eq!(workbook.worksheet_formula(&sheet).unwrap().used_cells().count(), 0);
    workbook.worksheet_range(&sheet).unwrap().rows().map(<[Data]>::to_vec).collect()
}

/// A row of every type, below a title and right of an empty column.
fn typed() -> Result<Worksheet, XlsxError> {
    let header = ["", "code", "zip", "count", "share", "day", "at", "time", "ok", "sum", "note"];
    let mut sheet = sheet("Orders", &[&["", "Orders in May"], &[], &header]);
    let format = |code| Format::new().set_num_format(code);
    sheet.write(3, 1, "007")?.write_with_format(3, 2, 501, &format("00000"))?.write(3, 3, 3.0)?;
    sheet.write(3, 4, 0.1 + 0.2)?;
    sheet.write_with_format(
        3,
        5,
        ExcelDateTime::parse_from_str("2026-03-01")?,
        &format("d/m/yy"),
    )?;
    let moment = ExcelDateTime::parse_from_str("2026-03-01T09:30:00")?;
    sheet.write_with_format(3, 6, moment, &format("d mmm h:mm"))?;
    sheet.write_with_format(3, 7, ExcelDateTime::parse_from_str("17:05")?, &format("h:mm"))?;
    sheet
        .write(3, 8, true)?
        .write(3, 9, Formula::new("=D4*2").set_result("6"))?
        .write(3, 10, "=A1")?;
    Ok(sheet)
}

#[test]
fn values_read_as_people_write_them_and_are_written_back_with_their_types() {
    let rig = Rig::new(|request| Reply::each(request, |_| "=SUM(A1)".into()));
    save(&rig, [typed().unwrap()]);
    let names = ["code", "zip", "count", "share", "day", "at", "time", "ok", "sum", "note"];
    let template = names.map(|name| format!("{{{{ item.{name} }}}}")).join(" ");
    rig.run_rows(&["in.xlsx", "--template", &template, "-o", "out.xlsx"]).expect_code(0);
    assert_eq!(
        rig.provider.texts(),
        ["007 00501 3 0.3 2026-03-01 2026-03-01T09:30:00 17:05:00 TRUE 6 =A1"]
    );

    let mut input: Xlsx<_> = calamine::open_workbook(rig.path("in.xlsx")).unwrap();
    let mut expected =
        input.worksheet_range("Orders").unwrap().rows().next_back().unwrap().to_vec();
    expected.extend([Data::String("=SUM(A1)".into()), Data::String("done".into()), Data::Empty]);
    let written = load(&rig, "out.xlsx");
    assert_eq!(
        (written.len(), &written[0][0], &written[1]),
        (2, &Data::String("code".into()), &expected)
    );
}

#[test]
fn the_sheet_is_the_one_named_or_else_the_first_with_the_columns() {
    let rig = Rig::sound().config(json!({"roots": ["."]}));
    let data = |name| sheet(name, &[&["prompt"], &[name], &[""], &["last"]]);
    save(&rig, [sheet("Notes", &[&["Read me"]]), data("May"), data("June")]);
    for (flags, first) in
        [(&[][..], "May"), (&["--sheet", "june"], "June"), (&["--sheet", "3"], "June")]
    {
        let output = rig.run_rows(&[&["in.xlsx"], flags].concat()).expect_code(0);
        let lines = output.json_lines();
        assert_eq!(column(&lines, "answer"), [&answer_to(first), "", &answer_to("last")]);
        assert_eq!(output.stderr.contains("and not `June`"), flags.is_empty());
    }
    let typo = rig.run_rows(&["in.xlsx", "--template", "{{ item.promt }}"]).expect_code(2);
    assert_mentions(&typo.stderr, &["`May`", "did you mean `prompt`"]);
    let missing = rig.run_rows(&["in.xlsx", "--sheet", "July"]).expect_code(2);
    assert_mentions(&missing.stderr, &["`July`", "`Notes`, `May`, `June`"]);

    let host = rig.batcher();
    let list = host.call("submit_prompts", json!({"items_file": "in.xlsx", "sheet": "June"}));
    host.call("get_results", json!({"job_id": list["job_id"], "output_file": "tool.xlsx"}));
    assert_eq!(load(&rig, "tool.xlsx")[1][1], Data::String(answer_to("June")));
}

#[test]
fn a_workbook_that_unpacks_too_far_is_refused_whatever_it_says_of_itself() {
    let rig = Rig::sound().config(json!({"limits": {"maxFileBytes": 1_000_000}}));
    let size = 3_000_000u32;
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file("xl/sharedStrings.xml", zip::write::SimpleFileOptions::default()).unwrap();
    archive.write_all(&vec![b' '; size as usize]).unwrap();
    let honest = archive.finish().unwrap().into_inner();
    let mut lying = honest.clone();
    for at in (0..honest.len() - 4).filter(|at| honest[*at..].starts_with(&size.to_le_bytes())) {
        lying[at..at + 4].copy_from_slice(&100u32.to_le_bytes());
    }
    for (bytes, words) in [(honest, "maxFileBytes"), (lying, "maxFileBytes|cannot be read")] {
        rig.write("in.xlsx", bytes);
        assert_mentions(&rig.run_rows(&["in.xlsx"]).expect_code(2).stderr, &[words]);
    }
}

#[test]
fn numbers_and_yes_or_no_are_typed_cells_and_text_stays_text() {
    let answer = json!({"total": 12.5, "paid": true, "code": "007"});
    let rig = Rig::new(move |request| Reply::each(request, |_| answer.to_string()));
    rig.write("in.txt", "a");
    let fields = ["--field", "total:number", "--field", "paid:yes-no", "--field", "code"];
    rig.run_rows(&[&["in.txt", "-o", "out.xlsx"][..], &fields].concat()).expect_code(0);
    assert_eq!(load(&rig, "out.xlsx")[1][4..], [Data::Float(12.5), Data::Bool(true), "007".into()]);
}

#[test]
fn an_answer_too_long_for_a_cell_says_that_it_is_cut() {
    let rig = Rig::new(|request| Reply::each(request, |_| "😀".repeat(20_000)));
    rig.write("in.txt", "a");
    rig.run_rows(&["in.txt", "-o", "out.xlsx"]).expect_code(0);
    let cell = load(&rig, "out.xlsx")[1][1].to_string();
    assert!(cell.encode_utf16().count() <= 32_767 && cell.ends_with("has all of it)"));
}

#[test]
fn a_try_a_score_and_a_capped_run_make_a_workbook_with_three_new_columns() {
    let answer =
        |text: &str| json!({"category": label_of(text), "sentiment": "neutral", "summary": text});
    let rig = Rig::new(move |request| Reply::each(request, |text| answer(text).to_string()));
    let rig = rig.provider_config(json!({"price": {"input": 1, "output": 5}}));
    let message =
        |row: usize| if row % 10 == 9 { String::new() } else { format!("Message {}", row % 60) };
    let mut sheet = sheet("Export", &[&["ID", "Message", "Team"]]);
    for row in 0..100 {
        let team = if row < 40 { label_of(&message(row)) } else { "" };
        sheet.write_row(row as u32 + 1, 0, [&row.to_string(), &message(row), team]).unwrap();
    }
    save(&rig, [sheet]);
    let ask = [
        "in.xlsx",
        "--template",
        "{{ item.message }}",
        "--dedupe",
        "--field",
        "category=billing,delivery,login,other",
        "--field",
        "sentiment=positive,neutral,negative",
        "--field",
        "summary",
    ];
    let with = |more: &[&str]| rig.run_rows(&[&ask, more].concat()).expect_code(0);
    assert_eq!(with(&["--limit", "20"]).json_lines().len(), 20);
    assert_mentions(
        &with(&["--sample", "200", "--expect", "category=Team"]).stderr,
        &["36 of 36 right"],
    );
    with(&["--max-cost", "2", "-o", "out.xlsx"]);

    let rows = load(&rig, "out.xlsx");
    let texts = |row: usize| rows[row][4..].iter().map(Data::to_string).collect::<Vec<_>>();
    assert_eq!(texts(0), ["status", "error", "category", "sentiment", "summary"]);
    assert_eq!(texts(62), ["done", "", label_of("Message 1"), "neutral", "Message 1"]);
    assert_eq!(
        (rows.len(), texts(100)[0].as_str(), HashSet::<_>::from_iter(rig.provider.texts()).len()),
        (101, "skipped", 54)
    );
}
