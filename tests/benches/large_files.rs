//! The time and peak memory of `run` on rows of 1 KB, in CSV and in a workbook. Linux only.

#[cfg(target_os = "linux")]
fn main() {
    use std::time::Instant;

    use llm_batcher_tests::*;

    println!(
        "| File | Rows | Seconds | Against 25,000 rows | Peak memory |\n|---|--:|--:|--:|--:|"
    );
    for extension in ["csv", "xlsx"] {
        let mut first = None;
        for rows in [25_000, 100_000] {
            let (rig, input) = (Rig::sound(), format!("in.{extension}"));
            save(&rig.path(&input), rows);
            let template = "Classify: {{ item.text }}";
            let flags = ["run", &input, "--template", template, "-o", &format!("out.{extension}")];
            let started = Instant::now();
            let running = Run::start(rig.command(Program::Batcher).args(flags));
            let mut peak = 0f64;
            while let Some(memory) = usage::try_peak_memory(running.pid()) {
                peak = peak.max(memory);
                rig.provider.take_requests();
                std::thread::sleep(ms(20));
            }
            running.finish().expect_code(0);
            let seconds = started.elapsed().as_secs_f64();
            let ratio = seconds / *first.get_or_insert(seconds);
            println!("| {extension} | {rows} | {seconds:.1} | {ratio:.1} | {peak:.0} MB |");
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn main() {}

/// A workbook has its texts in a table of shared strings, as Excel writes it.
#[cfg(target_os = "linux")]
fn save(file: &std::path::Path, rows: u32) {
    let text = |row: u32| format!("Ticket {row:06}. {}", "My order has not come yet. ".repeat(37));
    let cells = (1..=rows).map(|row| [row.to_string(), text(row)]);
    let cells = [["id", "text"].map(String::from)].into_iter().chain(cells);
    if file.extension().is_some_and(|it| it == "csv") {
        return std::fs::write(file, cells.map(|row| row.join(",") + "\r\n").collect::<String>())
            .unwrap();
    }
    let mut workbook = rust_xlsxwriter::Workbook::new();
    workbook.add_worksheet().write_row_matrix(0, 0, cells).unwrap();
    workbook.save(file).unwrap();
}
