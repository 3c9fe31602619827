//! `check`: says whether this configuration would work, and if not, what to change.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::time::{now, spell};
use llm_batcher_core::internal::{Engine, Setup};
use llm_batcher_store::{LOCK_PATIENCE, Location, check_integrity, schemas};

use super::print;
use super::run::MONITOR_GRACE;
use crate::failure::Failure;
use crate::monitor::{self, MonitorLink};
use crate::schedule::Scheduler;

/// Told apart from a provider that fails, so that scripts can offer to set one up.
const NO_PROVIDER: u8 = 3;
/// Long enough for a local model to load.
const PATIENCE: Duration = Duration::from_secs(90);
const UNPRICED: &str = "; its price is not known, so set `price` to see costs in dollars";

pub async fn check(setup: Setup) -> Result<ExitCode, Failure> {
    let engine = Engine::start(Setup { sends_for_peers: false, ..setup })?;
    let scheduler = Scheduler::start(Arc::clone(&engine))?;
    let setup = &engine.setup;
    let mut sound = true;
    let mut report = |subject: &str, finding: Result<String, String>| {
        sound &= finding.is_ok();
        match finding {
            Ok(finding) => print(format_args!("ok      {subject}: {finding}")),
            Err(finding) => print(format_args!("FAILED  {subject}: {finding}")),
        }
    };

    let file = setup
        .config
        .file
        .as_ref()
        .map_or("none; using the environment".into(), |file| file.display().to_string());
    report("configuration", Ok(file));
    for (subject, finding) in try_stores(&engine).await? {
        report(subject, finding);
    }
    match monitor::locate() {
        Some(program) => report("monitor", Ok(program.display().to_string())),
        None => print(format_args!("note    monitor: {}", monitor::MISSING)),
    }
    for (name, endpoint) in setup.endpoints.all() {
        let finding = match endpoint {
            Err(error) => Err(error.to_string()),
            Ok(endpoint) => {
                match tokio::time::timeout(PATIENCE, engine.try_provider(endpoint)).await {
                    Ok(tried) => tried.map(|took| {
                        format!(
                            "`{}` at {} answered in {}{}",
                            endpoint.model,
                            endpoint.address(),
                            spell(took),
                            if endpoint.terms_at(now()).prices.price.is_none() {
                                UNPRICED
                            } else {
                                ""
                            }
                        )
                    }),
                    Err(_) => Err(format!(
                        "no reply from {} in {PATIENCE:?}; check its `baseUrl`",
                        endpoint.address()
                    )),
                }
            }
        };
        report(&format!("provider {name}"), finding);
    }
    let none = setup.endpoints.all().next().is_none();
    if none {
        report(
            "provider",
            setup.endpoints.get(None).map(|_| String::new()).map_err(|error| error.to_string()),
        );
    }
    // If the store cannot be read, that has been said above.
    for schedule in scheduler.status(None).await.unwrap_or_default().schedules {
        let finding = if schedule.problem.is_none() { Ok } else { Err };
        report(&format!("schedule {}", schedule.id), finding(schedule.to_string()));
    }
    // A provider that has just answered is no longer in trouble, and the monitor should know.
    let is_monitored =
        setup.location.spans_machines() || setup.data_dir.join(schemas::MONITOR.file).exists();
    if sound && setup.has_monitor && is_monitored {
        MonitorLink::start(Arc::clone(&engine), scheduler).stop(MONITOR_GRACE).await;
    }
    engine.stop().await;
    Ok(ExitCode::from(if none { NO_PROVIDER } else { u8::from(!sound) }))
}

/// Each finding, with its subject.
async fn try_stores(
    engine: &Engine,
) -> Result<Vec<(&'static str, Result<String, String>)>, Failure> {
    let ready = engine.ready().await.map_err(|error| error.to_string());
    let location = engine.setup.location.clone();
    let has_sqlite = engine.setup.data_dir.join(schemas::BATCHER.file).exists();
    let findings = tokio::task::spawn_blocking(move || match &location {
        Location::Directory(dir) => {
            let files = schemas::BOTH.iter().map(|it| it.file).filter(|it| dir.join(it).exists());
            let pages = files.map(|file| {
                let whole = check_integrity(&dir.join(file)).map_err(|error| error.to_string());
                (file, whole.map(|()| "every page is sound".into()))
            });
            let ready = ready.map(|()| dir.display().to_string());
            [("data directory", ready)].into_iter().chain(pages).collect()
        }
        Location::Postgres(address) => {
            let open =
                || location.open(&schemas::MONITOR, LOCK_PATIENCE).and_then(|_| address.survey());
            let database = ready.and_then(|()| open().map_err(|error| error.to_string()));
            let unused =
                "its SQLite store is not used; `copy-to-database` copies it, if nobody has";
            let unused = has_sqlite.then(|| ("data directory", Ok(unused.into())));
            [("database", database)].into_iter().chain(unused).collect()
        }
    });
    Ok(findings.await?)
}
