//! Black-box tests of the built programs. They are one executable, so that they link once.

mod agents;
mod alerts;
mod analyst;
mod answers;
mod arguments;
mod audit;
mod batch_files;
mod batching;
mod bills;
mod combinations;
mod conformance;
mod cost_cap;
mod credits;
mod dashboard;
mod dedupe;
mod dialects;
mod documents;
mod fallback;
mod fields;
mod files;
mod floor;
mod guarantee;
mod health;
mod hopeless;
mod host_config;
mod http;
mod jobs;
mod leaks;
mod library;
#[cfg(target_os = "linux")]
mod lifetime;
#[cfg(target_os = "linux")]
mod limits;
mod llm_batch;
mod log;
#[cfg(target_os = "linux")]
mod machines;
mod manual;
mod misplaced;
mod money;
mod order;
mod outages;
mod plans;
#[cfg(target_os = "linux")]
mod power_cuts;
mod processes;
mod provider_errors;
mod python;
mod reasoning;
mod recipes;
mod record;
mod replies;
mod results;
mod rows;
mod run;
#[cfg(unix)]
mod run_twice;
mod savings;
mod schedule_actions;
mod schedule_watches;
mod schedules;
mod setup;
mod sheets;
mod spending;
mod store_faults;
#[cfg(target_os = "linux")]
mod store_files;
mod stream;
mod structured;
mod summary;
#[cfg(target_os = "linux")]
mod template_limits;
mod templates;
mod tiers;
mod timeline;
#[cfg(unix)]
mod tutorial;
mod upgrade;
mod whole_answers;
mod wire;
mod workbooks;
