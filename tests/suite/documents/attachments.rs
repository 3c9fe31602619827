//! Pictures and scans, which go to the model as they are.

use std::time::{Duration, SystemTime};

use llm_batcher_tests::*;
use serde_json::json;

use super::{copy, original, run};

const KINDS: [(&str, &str); 11] = [
    ("imagemagick.gif", "image/gif"),
    ("imagemagick.jpg", "image/jpeg"),
    ("imagemagick.png", "image/png"),
    ("imagemagick.webp", "image/webp"),
    ("img2pdf-scan.pdf", "application/pdf"),
    ("pillow-scan.pdf", "application/pdf"),
    ("pillow.gif", "image/gif"),
    ("pillow.jpg", "image/jpeg"),
    ("pillow.png", "image/png"),
    ("pillow.webp", "image/webp"),
    ("pypdf-partly-scanned.pdf", "application/pdf"),
];

/// So many different pictures, whose headers say that they are 4,032 by 3,024 pixels.
fn photos(rig: &Rig, count: u8) {
    let mut photo = original("pillow.png");
    photo[16..24].copy_from_slice(&[4_032u32, 3_024].map(u32::to_be_bytes).concat());
    (0..count).for_each(|number| {
        rig.write(&format!("in/{number:02}.png"), [&photo[..], &[number]].concat())
    });
}

fn blobs(rig: &Rig, data_dir: &str) -> Vec<std::path::PathBuf> {
    rig.path(data_dir)
        .join("attachments")
        .read_dir()
        .into_iter()
        .flatten()
        .map(|it| it.unwrap().path())
        .collect()
}

#[test]
fn each_goes_alone_in_its_vendors_form_at_either_tier() {
    for (kind, tier) in [
        ("openai", "standard"),
        ("anthropic", "standard"),
        ("openai", "batch"),
        ("anthropic", "batch"),
    ] {
        let describe = |(kind, bytes): &(String, Vec<u8>)| format!("{kind} {}", bytes.len());
        let rig = Rig::new(move |request| {
            Reply::text(request.attachments().iter().map(describe).collect::<String>())
        });
        let rig = rig.provider_config(json!({"kind": kind}));
        copy(&rig, &KINDS.map(|(name, _)| name));
        let rows = run(&rig, &["--tier", tier]).expect_code(0).json_lines();
        assert_eq!(
            column(&rows, "answer"),
            KINDS.map(|(name, kind)| describe(&(kind.into(), original(name))))
        );
    }
}

#[test]
fn a_dry_run_and_a_cap_count_their_tokens() {
    // The vendors' figures for such a photo.
    for (model, tokens) in [("gpt-5.6", 14_364), ("claude-sonnet-5", 4_784)] {
        let rig = Rig::new(move |request| {
            Reply::text("ok").usage(Usage { input: tokens + request.input_tokens(), output: 1 })
        });
        let rig = rig.provider_config(json!({"model": model, "price": {"input": 1, "output": 0}}));
        photos(&rig, 30);
        let forecast = run(&rig, &["--dry-run"]).expect_code(0).json_document();
        assert_near(&forecast["estimated_cost_usd"], 30.0 * tokens as f64 / 1e6, 0.05);
        assert!(forecast["requests"] == 30 && blobs(&rig, "data").is_empty());

        run(&rig, &["--max-cost", "0.05"]).expect_code(3);
        assert!((25_000..=50_000).contains(&rig.provider.tokens()), "{}", rig.provider.tokens());
    }
}

#[test]
fn a_model_that_takes_none_is_not_asked_for_each_file() {
    for (status, words, most_requests) in [
        (400, "Invalid content type. image_url is only supported by certain models.", 4),
        (404, "No endpoints found that support image input", 4),
        (500, "image input is not supported - hint: you may need to provide the mmproj", 4),
        (400, "Nope.", 10),
    ] {
        let rig = Rig::new(move |request| match request.attachments().is_empty() {
            true => Reply::sound(request),
            false => Reply::error(status, "invalid_value", words),
        });
        let rig = rig.provider_config(json!({"maxConcurrent": 2}));
        photos(&rig, 40);
        copy(&rig, &["pandoc.docx"]);
        let output = run(&rig, &[]).expect_code(1);
        let rows = output.json_lines();
        assert_mentions(
            assert_failed(&rows[39], "provider_error"),
            &["does not take images", "`scripted`"],
        );
        assert_eq!(rows[40]["status"], "done");
        assert_eq!(output.stderr.matches(words).count(), 1, "{}", output.stderr);
        assert!(
            rig.provider.requests().iter().filter(|it| !it.attachments().is_empty()).count()
                <= most_requests
        );
    }
}

#[test]
fn pictures_that_are_rejected_do_not_stop_the_others() {
    let rig = Rig::new(|request| match request.attachments().first().and_then(|it| it.1.last()) {
        Some(0) => Reply::error(400, "invalid_value", "This image is not supported."),
        Some(1..12) => Reply::error(400, "invalid_request_error", "image exceeds 5 MB maximum"),
        _ => Reply::sound(request),
    });
    let rig = rig.provider_config(json!({"maxConcurrent": 1}));
    photos(&rig, 15);
    assert_mentions(&run(&rig, &[]).expect_code(1).stderr, &["3 of 15 done"]);
}

#[test]
fn they_are_stored_once_serve_a_retry_from_a_backup_and_go_with_their_job() {
    let (rig, fault) = Rig::faulty(|_| Reply::error(400, "invalid_value", "Nope."));
    let rig = rig.on_sqlite();
    rig.write("in/a.png", original("pillow.png"));
    rig.write("in/b.png", original("pillow.png"));
    let id = run(&rig, &[]).expect_code(1).json_lines()[0]["id"].take();
    assert_eq!(blobs(&rig, "data").len(), 1);

    std::fs::remove_dir_all(rig.path("in")).unwrap();
    rig.run(Program::Batcher, &["backup", "copy"]).expect_code(0);
    fault.set(false);
    let job = id.as_str().unwrap().rsplit_once('-').unwrap().0;
    rig.run(Program::Batcher, &["jobs", "retry", job, "--data-dir", "copy"]).expect_code(0);
    assert_eq!(rig.provider.requests().last().unwrap().attachments()[0].1, original("pillow.png"));

    let blob = std::fs::File::options().write(true).open(&blobs(&rig, "data")[0]).unwrap();
    blob.set_modified(SystemTime::now() - Duration::from_secs(8 * 86_400)).unwrap();
    let store = rusqlite::Connection::open(rig.path("data/batcher.db")).unwrap();
    store.execute("UPDATE jobs SET finished_at = finished_at - 8 * 86400000", []).unwrap();
    let _batcher = rig.batcher();
    until("the attachment has gone", || blobs(&rig, "data").is_empty());
}
