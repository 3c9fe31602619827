//! Folders of documents. `tests/documents/make.py` writes the files.

mod attachments;

use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use calamine::Data;
use llm_batcher_tests::*;
use serde_json::{Value, json};

use crate::workbooks::load;

const SUPPLIER: &str = "Müller & Söhne GmbH";
const TEXTS: [&str; 9] = [
    "fpdf2.pdf",
    "libreoffice.pdf",
    "reportlab.pdf",
    "pypdf-no-copying.pdf",
    "libreoffice.docx",
    "pandoc.docx",
    "python-docx.docx",
    "libreoffice.html",
    "pandoc.html",
];

pub fn original(name: &str) -> Vec<u8> {
    let folder: PathBuf = Path::new(env!("CARGO_MANIFEST_DIR")).join("documents");
    std::fs::read(folder.join(name)).unwrap()
}

fn copy(rig: &Rig, names: &[&str]) {
    names.iter().for_each(|name| rig.write(&format!("in/{name}"), original(name)));
}

fn run(rig: &Rig, more: &[&str]) -> Output {
    rig.run_rows(&[&["in", "--system", "Sum it up."], more].concat())
}

fn error_of<'a>(rows: &'a [Value], path: &str) -> &'a str {
    assert_failed(rows.iter().find(|row| row["item"]["path"] == path).unwrap(), "render_failed")
}

#[test]
fn one_command_makes_a_workbook_with_a_row_for_each_file() {
    let answer = json!({"supplier": "müller &  söhne gmbh", "total": 220, "due": "2026-03-01"});
    let rig = Rig::new(move |request| Reply::each(request, |_| answer.to_string()));
    copy(&rig, &TEXTS);
    copy(&rig, &["pillow.jpg", "img2pdf-scan.pdf"]);
    rig.write("in/2025/note.txt", format!("From {SUPPLIER}"));
    rig.write("in/broken.pdf", &original("reportlab.pdf")[..900]);
    rig.write("in/.DS_Store", "x");
    let fields = ["--field", "supplier:quote", "--field", "total:number", "--field", "due:date"];
    let command = [&["in/", "-o", "in/out.xlsx"][..], &fields].concat();

    let output = rig.run_rows(&command).expect_code(1);
    assert_mentions(
        &output.stderr,
        &["12 of 13 done, 1 failed", "`broken.pdf` is damaged", ".DS_Store"],
    );
    let rows = load(&rig, "in/out.xlsx");
    assert_eq!(
        rows[0],
        ["path", "answer", "status", "error", "supplier", "total", "due"].map(Data::from)
    );
    assert_eq!((rows.len(), &rows[1][0]), (14, &Data::from("2025/note.txt")));
    assert!(
        rows[1][5] == 220.0
            && matches!(rows[1][6], Data::DateTime(day) if day.as_f64() == 46_082.0)
    );
    assert_eq!(rig.provider.batch_sizes().into_iter().max(), Some(10));

    // Its own output is no new file, and a renamed one is no new content.
    rig.provider.take_requests();
    std::fs::rename(rig.path("in/pillow.jpg"), rig.path("in/photo.jpg")).unwrap();
    rig.write("in/2025/note.txt", format!("Sent by {SUPPLIER}"));
    rig.write("in/img2pdf-scan.pdf", original("pillow-scan.pdf"));
    assert_mentions(
        &rig.run_rows(&command).expect_code(1).stderr,
        &["12 of 13 done, 10 from an earlier run"],
    );
    assert_eq!(rig.provider.requests().len(), 2);
}

#[test]
fn the_model_reads_each_writers_letterhead_table_and_total() {
    let rig = Rig::sound();
    copy(&rig, &TEXTS);
    run(&rig, &["--mode", "separate"]).expect_code(0);
    let texts = rig.provider.texts();
    assert_eq!(texts.len(), TEXTS.len());
    for text in texts {
        assert_mentions(&text.replace(" | ", "|"), &[SUPPLIER, "Bolt M4_x20|12|3.50", "220.00"]);
        assert!(!text.contains(['<', '{']), "{text}");
    }
}

#[test]
fn a_pdf_keeps_its_lone_numbers_and_the_rows_of_a_table_without_borders() {
    let put = |x: u32, row: usize, text: &str| {
        format!("BT /F 12 Tf {x} {} Td ({text}) Tj ET\n", 780 - 14 * row)
    };
    let row = |row| {
        put(72, row, &format!("Oak shelf model {row}")) + &put(400, row, &format!("{row}.00"))
    };
    let rig = Rig::sound();
    rig.write(
        "in/a.pdf",
        pdf::of_contents(&[
            put(72, 0, "Total") + &put(72, 1, "42"),
            (0..30).map(row).collect(),
            String::new(),
        ]),
    );
    run(&rig, &[]).expect_code(0);
    let rows: String = (0..30).map(|row| format!("\nOak shelf model {row} | {row}.00")).collect();
    assert_eq!(rig.provider.texts(), [format!("Total\n42{rows}")]);
}

#[test]
fn a_number_keeps_its_sign_its_column_and_its_end() {
    let put = |x: f32, y: u32, text: &str| format!("BT /F 12 Tf {x} {y} Td ({text}) Tj ET\n");
    let cells = [
        (72.0, 700, "Item"),
        (250.0, 700, "Debit"),
        (400.0, 700, "Credit"),
        (72.0, 680, "Rent"),
        (250.0, 680, "500"),
        (72.0, 660, "Pay"),
        (410.0, 660, "900"),
        (72.0, 400, "Total"),
        (72.3, 400, "Total"),
        (400.0, 400, "400"),
    ];
    let page = "<p>Note<sup>1<p>Now $19<sup>99</sup>, was <del>100</del><ins>200</ins> <input value=3>\
        <span style='display: block'>Qty 2</span><span>50.00</span>";
    for (name, content, words) in [
        ("a.docx", original("python-docx-signs.docx"), "Balance: -250¹ Paid ☑"),
        (
            "a.pdf",
            pdf::of_contents(&[cells.map(|(x, y, text)| put(x, y, text)).concat()]),
            "Rent | 500\nPay |  | 900\nTotal | 400",
        ),
        ("b.pdf", original("pypdf-note.pdf"), "Due 2027-02-01"),
        ("a.html", page.into(), "Note¹\nNow $19⁹⁹, was ~~100~~200 3\nQty 2\n50.00"),
    ] {
        let rig = Rig::sound();
        rig.write(&format!("in/{name}"), content);
        run(&rig, &[]).expect_code(0);
        let text = rig.provider.texts().concat();
        assert!(text.ends_with(words), "{text}");
    }
}

#[test]
fn an_older_encoding_is_named_if_it_is_a_guess_and_can_be_stated() {
    let rig = Rig::sound();
    rig.write("in/a.txt", b"Total: \xa3120");
    rig.write("in/b.html", b"<meta charset=windows-1252>Total: \xa3130");
    rig.write("in/c.txt", "Total: £140");
    assert_mentions(
        &run(&rig, &["--dry-run"]).stderr,
        &["a.txt is not Unicode, and is read as", "--encoding"],
    );
    let output = run(&rig, &["--encoding", "windows-1252"]).expect_code(0);
    assert_answered(&output.json_lines(), &["Total: £120", "Total: £130", "Total: £140"]);
    assert!(!output.stderr.contains("Warning"), "{}", output.stderr);
    rig.write("in/d.html", b"<meta charset=utf-8>Gr\xfc\xdfe aus K\xf6ln");
    let rows = run(&rig, &[]).json_lines();
    assert_answered(&[rows[1].clone(), rows[3].clone()], &["Total: £130", "Grüße aus Köln"]);
}

#[test]
fn a_bad_file_fails_its_own_row_with_the_cause() {
    let rig = Rig::sound();
    copy(&rig, &["pypdf-password.pdf", "pandoc.docx"]);
    rig.write("in/cut.docx", &original("pandoc.docx")[..3_000]);
    let mut torn = original("fpdf2.pdf");
    let content = torn.windows(7).position(|it| it == b"stream\n").unwrap();
    torn[content + 9..][..30].fill(0xff);
    rig.write("in/torn.pdf", torn);
    rig.write("in/fake.png", "a note");
    rig.write("in/app.exe", b"MZ\0\0");
    rig.write("in/empty.txt", " ");
    std::fs::File::create(rig.path("in/vast.pdf")).unwrap().set_len(65 << 20).unwrap();

    let forecast = run(&rig, &["--dry-run"]).expect_code(0).json_document();
    assert_eq!((&forecast["tasks"], &forecast["unreadable"]), (&json!(8), &json!(7)));
    let rows = run(&rig, &[]).expect_code(1).json_lines();
    for (path, cause) in [
        ("pypdf-password.pdf", "encrypted"),
        ("cut.docx", "damaged"),
        ("torn.pdf", "page 1"),
        ("fake.png", "damaged"),
        ("app.exe", "known kind"),
        ("empty.txt", "blank"),
        ("vast.pdf", "over 64 MiB"),
    ] {
        assert_mentions(error_of(&rows, path), &[path, cause]);
    }
    assert_eq!(rig.provider.count(), 1);
}

#[test]
fn a_zip_bomb_and_an_endless_pdf_each_fail_alone() {
    let mut source = zip::ZipArchive::new(Cursor::new(original("pandoc.docx"))).unwrap();
    let mut bomb = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..source.len() {
        let part = source.by_index(index).unwrap();
        if part.name().unwrap() != "word/document.xml" {
            bomb.raw_copy_file(part).unwrap();
        }
    }
    bomb.start_file(
        "word/document.xml",
        zip::write::SimpleFileOptions::default().compression_level(Some(1)),
    )
    .unwrap();
    (0..130).for_each(|_| bomb.write_all(&[b' '; 1 << 20]).unwrap());
    let rig = Rig::sound();
    rig.write("in/bomb.docx", bomb.finish().unwrap().into_inner());
    rig.write("in/endless.pdf", pdf::endless());
    copy(&rig, &["reportlab.pdf"]);

    let rows = run(&rig, &[]).expect_code(1).json_lines();
    assert_mentions(error_of(&rows, "bomb.docx"), &["too large"]);
    assert_mentions(error_of(&rows, "endless.pdf"), &["to read"]);
    assert_eq!(rows[2]["status"], "done");
}

#[test]
fn a_glob_a_list_and_one_document_make_rows_too() {
    let rig = Rig::sound();
    copy(&rig, &["fpdf2.pdf", "reportlab.pdf", "pandoc.docx"]);
    rig.write("in/old/a.pdf", pdf::of_pages(&["7".into()]));
    // The folder is named, so this does not count.
    rig.write(".gitignore", "*.pdf");
    for (given, expected) in [
        (&["in/*.pdf"][..], &["fpdf2.pdf", "reportlab.pdf"][..]),
        (&["in/**/a.*"], &["old/a.pdf"]),
        (&["in/pandoc.docx", "in/old"], &["old/a.pdf", "pandoc.docx"]),
        (&["in/fpdf2.pdf"], &["fpdf2.pdf"]),
    ] {
        let rows = rig
            .run_rows(&[given, &["--template", "{{ item.path }}: {{ item.text[:4000] }}"]].concat())
            .expect_code(0)
            .json_lines();
        assert_eq!(column(&rows, "label"), expected);
    }
    assert!(rig.provider.texts().contains(&"old/a.pdf: 7".into()));
    rig.write("a.csv", "prompt\nx");
    for (given, words) in [
        (&["in"][..], "need a question"),
        (&["in/*.odt", "--system", "x"], "no file was found"),
        (&["a.csv", "a.csv"], "several files of rows"),
        (&["in", "--template", "{{ item.body }}"], "`path` and `text`"),
    ] {
        assert_mentions(&rig.run_rows(given).expect_code(2).stderr, &[words]);
    }
}

#[test]
fn the_tools_and_templates_read_the_same_kinds() {
    let rig = Rig::sound().config(json!({"roots": ["in"]}));
    copy(
        &rig,
        &["fpdf2.pdf", "pandoc.html", "pillow.png", "pypdf-password.pdf", "python-docx.docx"],
    );
    let host = rig.batcher();
    let job = host.call("submit_prompts", json!({"files": "*", "system": "Sum it up."}));
    assert_eq!(column(tasks(&job), "status"), ["done", "done", "done", "failed", "done"]);
    let mut sizes = rig
        .provider
        .take_requests()
        .iter()
        .map(|it| (it.tasks.len(), it.attachments().len()))
        .collect::<Vec<_>>();
    sizes.sort();
    assert_eq!(sizes, [(1, 1), (3, 0)]);

    let template = "{{ file('python-docx.docx') }} {{ file('pillow.png') }} {{ file('pandoc.html', raw=true) }}";
    assert_eq!(host.call("submit_prompt", json!({"template": template}))["status"], "done");
    let request = rig.provider.take_requests().remove(0);
    assert_mentions(&request.prompt, &[SUPPLIER, "<table>"]);
    assert_eq!(request.attachments(), [("image/png".into(), original("pillow.png"))]);

    host.call(
        "submit_prompts",
        json!({"files": "*.png", "template": "Is {{ item.path }} a good name?"}),
    );
    assert!(rig.provider.take_requests()[0].attachments().is_empty());
}
