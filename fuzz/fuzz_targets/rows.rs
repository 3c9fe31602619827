//! Files of rows, and the sheet that is written back.

#![no_main]

use std::sync::LazyLock;

use llm_batcher_base::config::Limits;
use llm_batcher_fuzz::chunks;
use llm_batcher_fuzz::rows::{self, RowsError, Table};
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
    let table = rows::read(&path, &["prompt".into()], &Limits::default());
    std::fs::remove_file(path).unwrap();
    table
}

/// What holds of any table that is accepted.
fn is_sound(table: &Table, answer: &str) {
    assert!(!table.rows.is_empty() && table.rows.is_sorted_by_key(|row| row.line));
    assert!(table.columns.iter().all(|column| table.column(column).unwrap() == column));
    assert!(
        table.rows.iter().flat_map(|row| row.cells.keys()).all(|key| table.columns.contains(key))
    );

    let results = vec![[answer.into(), "done".into(), String::new()]; table.rows.len()];
    let mut sheet = Vec::new();
    rows::write_csv(&mut sheet, table, &results).unwrap();
    let records: Vec<_> =
        csv::Reader::from_reader(&sheet[..]).records().map(Result::unwrap).collect();
    assert_eq!(records.len(), table.rows.len());
    for record in records {
        assert!(record[table.columns.len()].ends_with(answer));
        assert!(record.iter().all(|cell| !cell.trim_start().starts_with(['=', '@'])));
    }
}

/// What other programs write is read back as it was.
fn round_trips(texts: &[String]) {
    let prompts = |table: Table| -> Vec<Value> {
        table.rows.into_iter().map(|mut row| row.cells["prompt"].take()).collect()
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
        read(extension, content).iter().for_each(|table| is_sound(table, &chunks[0]));
    }
});
