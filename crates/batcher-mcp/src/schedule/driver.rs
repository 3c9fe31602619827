//! The task that owns the clock: it fires what is due, and takes up edits to the definitions.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use llm_batcher_base::config::Config;
use llm_batcher_base::time::{self, Millis, SECOND, local, now};
use llm_batcher_core::internal::schedules::{Occasion, Save};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::contents::Stamp;
use super::definition::{self, Schedule};
use super::timetable::{Due, Timetable};
use super::watcher::{Orders, Watcher};
use super::{Cue, Scheduler};
use crate::failure::Failure;

/// No sleep is longer, because timers stand still while the machine sleeps and the clock does not.
const TICK: Millis = SECOND;
/// An edited file is read once it has held still for this long.
const SETTLE: Millis = 200;
/// A process that cannot send a prompt, for want of a key, gives its peers this long to claim it.
const DEFERENCE: Duration = Duration::from_secs(2);

pub struct Driver {
    scheduler: Arc<Scheduler>,
    sources: Sources,
    /// By this machine's clock, as files are stamped.
    started_at: Millis,
    /// The schedules in force, and those that are yet to be put in force.
    schedules: Vec<Arc<Schedule>>,
    incoming: Option<Vec<Arc<Schedule>>>,
    timetables: Vec<(Arc<Schedule>, Timetable)>,
    watcher: Option<Watcher>,
    /// Saves that have not reached the store yet.
    saves: Vec<Save>,
}

impl Driver {
    pub fn new(scheduler: Arc<Scheduler>) -> Self {
        let incoming = Some(scheduler.state().schedules.clone()).filter(|all| !all.is_empty());
        Self {
            sources: Sources::new(&scheduler.engine.setup.config),
            started_at: local(),
            schedules: Vec::new(),
            incoming,
            timetables: Vec::new(),
            watcher: None,
            saves: Vec::new(),
            scheduler,
        }
    }

    pub async fn run(mut self) {
        let (report, mut reported) = unbounded_channel();
        let mut since = self.started_at;
        loop {
            let trouble = self
                .step(&report, since)
                .await
                .err()
                .map(|error| format!("schedules are held up: {error}"));
            let deadlines = self.timetables.iter().filter_map(|(_, times)| times.deadline());
            let deadline = deadlines.chain(self.sources.deadline().map(shared_time)).min();
            let pause = deadline.filter(|_| trouble.is_none()).map_or(TICK, |at| at - now());
            self.scheduler.state().note_trouble(trouble);
            self.scheduler.settled.cancel();
            tokio::select! {
                () = tokio::time::sleep(Duration::from_millis(pause.clamp(0, TICK) as u64)) => {}
                Some(saves) = reported.recv() => self.saves.extend(saves),
            }
            since = local();
            if self.sources.have_changed(since) {
                self.reload();
            }
        }
    }

    fn reload(&mut self) {
        let engine = &self.scheduler.engine;
        let loaded = Config::load(engine.setup.config.file.as_deref())
            .and_then(|config| definition::load(engine, &config));
        let broken_edit = loaded.as_ref().err().map(|error| {
            format!("{error}. The last good schedules stay in force until that is mended")
        });
        broken_edit.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.scheduler.state().broken_edit = broken_edit;
        self.incoming = loaded.ok().or(self.incoming.take());
    }

    async fn step(
        &mut self,
        report: &UnboundedSender<Vec<Save>>,
        since: Millis,
    ) -> Result<(), Failure> {
        if let Some(schedules) = self.incoming.clone() {
            self.watch(&schedules, report, since).await?;
            self.enrol(schedules).await?;
            self.incoming = None;
        }
        self.fire_due(now()).await
    }

    async fn watch(
        &mut self,
        schedules: &[Arc<Schedule>],
        report: &UnboundedSender<Vec<Save>>,
        since: Millis,
    ) -> Result<(), Failure> {
        let enabled = schedules.iter().filter(|schedule| schedule.is_enabled());
        let targets: Vec<_> = enabled.filter_map(|schedule| schedule.target().cloned()).collect();
        let watcher = match self.watcher.take() {
            _ if targets.is_empty() => return Ok(()),
            Some(watcher) => watcher,
            None => Watcher::start(report.clone(), since)?,
        };
        let excluded = definition::own_paths(&self.scheduler.engine, schedules);
        let watching = self.watcher.insert(watcher).watch(Orders { targets, excluded, since });
        // A huge folder must not make the clock late.
        let _ = tokio::time::timeout(Duration::from_secs(2), watching).await;
        Ok(())
    }

    async fn enrol(&mut self, schedules: Vec<Arc<Schedule>>) -> Result<(), Failure> {
        if self.scheduler.engine.setup.location.spans_machines() {
            let keys = schedules.iter().map(|it| (it.key.clone(), it.local_key.clone()));
            self.scheduler.engine.inherit(keys.collect()).await?;
        }
        // One that is removed and comes back is new again.
        let removed =
            self.schedules.iter().filter(|old| schedules.iter().all(|it| it.key != old.key));
        let timings = (schedules.iter().map(|schedule| (schedule.key.clone(), schedule.timing())))
            .chain(removed.map(|schedule| (schedule.key.clone(), String::new())));
        let covered = self.scheduler.engine.enrol(timings.collect()).await?;

        let timetable = |(schedule, covered_to): (&Arc<Schedule>, Millis)| {
            let cron = schedule.cron().filter(|_| schedule.is_enabled())?.clone();
            let times = Timetable::new(
                cron,
                schedule.catches_up(),
                shared_time(self.started_at),
                covered_to,
            );
            Some((Arc::clone(schedule), times))
        };
        self.timetables = schedules.iter().zip(covered).filter_map(timetable).collect();
        self.scheduler.put_in_force(schedules.clone());
        self.schedules = schedules;
        Ok(())
    }

    /// Nothing is struck off until the store has it, so after an error it is tried again.
    async fn fire_due(&mut self, now: Millis) -> Result<(), Failure> {
        let mut cues: Vec<Cue> = Vec::new();
        for (schedule, timetable) in &self.timetables {
            match timetable.due(now) {
                Some(Due::Fire(at)) => cues.push((Arc::clone(schedule), Occasion::Due(at))),
                Some(Due::Missed) => tracing::info!("`{}` missed a run", schedule.definition.id),
                None => {}
            }
        }
        for schedule in self.schedules.iter().filter(|schedule| schedule.is_enabled()) {
            let Some(target) = schedule.target() else { continue };
            let saves = self.saves.iter().filter(|save| target.matches(Path::new(&save.path)));
            cues.extend(saves.map(|save| (Arc::clone(schedule), saved(save))));
        }

        let scheduler = Arc::clone(&self.scheduler);
        let (able, unable): (Vec<Cue>, Vec<Cue>) = (cues.into_iter())
            .partition(|(schedule, _)| schedule.work(&scheduler.engine, None).is_ok());
        if !able.is_empty() {
            scheduler.fire(able).await?;
        }
        if !unable.is_empty() {
            self.scheduler.spawn(async move {
                tokio::time::sleep(DEFERENCE).await;
                let _ = scheduler.fire(unable).await;
            });
        }
        self.saves.clear();
        self.timetables.iter_mut().for_each(|(_, timetable)| timetable.advance(now));
        Ok(())
    }
}

/// A moment of this machine's clock, on the clock that peers share.
fn shared_time(moment: Millis) -> Millis {
    moment + time::offset()
}

fn saved(save: &Save) -> Occasion {
    let [modified_at, seen_at, differed_at] =
        [save.modified_at, save.seen_at, save.differed_at].map(shared_time);
    Occasion::Saved(Save { modified_at, seen_at, differed_at, ..save.clone() })
}

/// The files that definitions come from. Looking at two stamps each tick costs less than a watch,
/// and also works through links and on network drives.
struct Sources {
    files: Vec<PathBuf>,
    stamps: Vec<Option<Stamp>>,
    changed_at: Option<Millis>,
}

impl Sources {
    fn new(config: &Config) -> Self {
        // A pipe cannot be read twice.
        let is_pipe = config.file.as_ref().is_some_and(|file| !file.is_file());
        let files: Vec<_> =
            config.schedule_files().filter(|_| !is_pipe).into_iter().flatten().collect();
        Self { stamps: files.iter().map(|file| Stamp::of(file)).collect(), files, changed_at: None }
    }

    fn deadline(&self) -> Option<Millis> {
        self.changed_at.map(|at| at + SETTLE)
    }

    /// True once for each edit, when it is over.
    fn have_changed(&mut self, now: Millis) -> bool {
        let stamps: Vec<_> = self.files.iter().map(|file| Stamp::of(file)).collect();
        if stamps != self.stamps {
            (self.stamps, self.changed_at) = (stamps, Some(now));
        }
        self.changed_at.take_if(|at| !(0..SETTLE).contains(&(now - *at))).is_some()
    }
}
