//! The time and peak memory of `run` on a folder of PDFs, and how soon an endless one fails. Linux only.

#[cfg(target_os = "linux")]
fn main() {
    use llm_batcher_tests::*;

    println!(
        "| PDFs of two pages | Seconds | Against 1,000 | Peak memory, with the worker |\n|---|--:|--:|--:|"
    );
    let mut first = None;
    for count in [1_000, 10_000] {
        let rig = Rig::new(|request| Reply::each(request, |_| "paid".into()));
        for number in 0..count {
            let line = |line| {
                format!("Invoice {number}, line {line}: twelve oak shelves at 89.00 each.\n")
            };
            let pages = [0..40, 40..80].map(|lines| lines.map(line).collect());
            rig.write(&format!("in/{number}.pdf"), pdf::of_pages(&pages));
        }
        let (seconds, peak) = measure(&rig, 0);
        let ratio = seconds / *first.get_or_insert(seconds);
        println!("| {count} | {seconds:.1} | {ratio:.1} | {peak:.0} MB |");
    }
    let rig = Rig::sound();
    rig.write("in/endless.pdf", pdf::endless());
    println!("\nAn endless PDF failed after {:.1} s.", measure(&rig, 1).0);
}

#[cfg(not(target_os = "linux"))]
fn main() {}

/// The seconds and the megabytes of a run that ends with this `code`.
#[cfg(target_os = "linux")]
fn measure(rig: &llm_batcher_tests::Rig, code: i32) -> (f64, f64) {
    use llm_batcher_tests::*;

    let flags = ["run", "in", "--choices", "paid,open", "-o", "out.xlsx"];
    // This may build the program.
    let mut command = rig.command(Program::Batcher);
    let started = std::time::Instant::now();
    let running = Run::start(command.args(flags));
    let (pid, mut peaks) = (running.pid(), [0f64; 2]);
    while let Some(memory) = usage::try_peak_memory(pid) {
        let children =
            std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
        let others =
            children.split_whitespace().filter_map(|it| usage::try_peak_memory(it.parse().ok()?));
        peaks = [memory, peaks[1].max(others.sum())];
        rig.provider.take_requests();
        std::thread::sleep(ms(20));
    }
    running.finish().expect_code(code);
    (started.elapsed().as_secs_f64(), peaks.iter().sum())
}
