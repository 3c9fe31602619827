//! The time of the Python package on a frame, against `run` on the same rows as CSV. TEST_PROGRAMS must name the `bin` of
//! an environment that has the wheel, pandas and polars.

use llm_batcher_tests::*;

fn main() {
    let rig = Rig::new(|request| Reply::each(request, |_| "bug".into()));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/timing.py");
    let mut python = rig.command_at(&Program::Batcher.path().with_file_name("python"));
    let mut running = python.arg(script).stderr(std::process::Stdio::null()).spawn().unwrap();
    while running.try_wait().unwrap().is_none() {
        rig.provider.take_requests();
        std::thread::sleep(ms(50));
    }
    assert!(running.wait().unwrap().success());
}
