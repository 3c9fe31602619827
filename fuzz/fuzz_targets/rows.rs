//! Files of rows, and the sheet that is written back.

#![no_main]

use std::sync::LazyLock;

use llm_batcher_base::config::Limits;
use llm_batcher_fuzz::chunks;
use llm_batcher_fuzz::rows::{
    self, Cell, Reading, Row, RowsError, SheetFormat, SheetWriter, Table,
};
use serde_json::{Value, json};

const WORDS: [&str; 10] = [
    "prompt",
    "id,prompt\n",
    "sep=;\n",
    "\r\n",
    "\"\"",
    "{\"prompt\":",
    ",\"A b\":",
    "\"x\"",
    "```\n",
    "\n```",
];

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

fn read(extension: &str, content: &[u8]) -> Result<Table, RowsError> {
    let path = FOLDER.path().join("rows").with_extension(extension);
    std::fs::write(&path, content).unwrap();
    let reading = Reading { wanted: vec!["prompt".into()], ..Reading::default() };
    let table = rows::read(&path, &reading, &Limits::default());
    std::fs::remove_file(path).unwrap();
    table
}

fn all_rows(table: &mut Table) -> Vec<Row> {
    table.rows().map(Result::unwrap).collect()
}

/// What holds of any table that is accepted.
fn is_sound(mut table: Table, answer: &str) {
    let (rows, width) = (all_rows(&mut table), table.columns.names.len());
    assert!(!rows.is_empty() && rows.is_sorted_by_key(|row| row.line));
    assert!(table.columns.names.iter().all(|name| table.columns.has(name)));
    assert!(rows.iter().all(|row| row.cells.len() <= width));

    let (mut sheet, cell) = (Vec::new(), Cell::Text(answer.into()));
    table.columns.push("answer");
    let mut writer =
        SheetWriter::new(SheetFormat::Csv, &mut sheet, None, &table.columns.names).unwrap();
    for row in &rows {
        writer.write((0..width).map(|at| row.cell(at)).chain([&cell])).unwrap();
    }
    writer.finish(|| Ok(Vec::new())).unwrap();
    let records: Vec<_> =
        csv::Reader::from_reader(&sheet[..]).records().map(Result::unwrap).collect();
    assert_eq!(records.len(), rows.len());
    for record in records {
        assert!(record[width].ends_with(answer));
        assert!(record.iter().all(|cell| !cell.trim_start().starts_with(['=', '@'])));
    }
}

/// What other programs write is read back as it was.
fn round_trips(texts: &[String]) {
    let prompts = |mut table: Table| -> Vec<String> {
        let column = table.column("prompt").unwrap();
        all_rows(&mut table).iter().map(|row| row.cell(column).text().into()).collect()
    };
    let rows: Vec<Value> = texts.iter().map(|text| json!({"id": 1, "prompt": text})).collect();
    let lines: Vec<String> = rows.iter().map(Value::to_string).collect();
    assert_eq!(prompts(read("jsonl", lines.join("\n").as_bytes()).unwrap()), texts);
    assert_eq!(prompts(read("json", &serde_json::to_vec_pretty(&rows).unwrap()).unwrap()), texts);

    // Padding and the kind of line break are not kept, and a zero is not text.
    let tidy = |text: &String| text.replace(['\r', '\0', '\u{feff}'], "").trim().to_owned();
    let texts: Vec<String> = texts.iter().map(tidy).collect();
    let delimiter = b",;\t"[texts.len() % 3];
    let mut sheet = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
    sheet.write_record(["prompt", "id"]).unwrap();
    texts.iter().for_each(|text| sheet.write_record([text, "1"]).unwrap());
    assert_eq!(prompts(read("csv", &sheet.into_inner().unwrap()).unwrap()), texts);
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((format, data)) = data.split_first() else { return };
    let chunks = chunks(data, &WORDS);
    let Some(extension) = ["txt", "csv", "json", "jsonl"].get(usize::from(format % 5)) else {
        return round_trips(&chunks);
    };
    for content in [data, chunks.concat().as_bytes()] {
        read(extension, content).into_iter().for_each(|table| is_sound(table, &chunks[0]));
    }
});
