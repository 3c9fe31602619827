//! The thread that turns file events into saves. An event only says where to look: whether there
//! was a save is decided by what the file then holds.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use llm_batcher_base::time::{Millis, local};
use llm_batcher_core::internal::schedules::Save;
use notify::event::{EventKind, ModifyKind};
use notify::{Config, Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::contents::{Contents, Stamp};
use super::debounce::{Debounce, QUIET};
use super::target::Target;

/// How often to look for what no event tells: a new folder, or a change on a network drive.
const PATROL: Duration = Duration::from_secs(1);
/// Files that come to rest this close together are reported together, and so can share a request.
const GATHER: Duration = Duration::from_millis(50);

/// What to watch.
#[derive(Default)]
pub struct Orders {
    pub targets: Vec<Target>,
    /// The batcher's own files and folders. Each change there would pay for the next.
    pub excluded: Vec<PathBuf>,
    /// A file that changed after this was saved, even if the watch was not yet in place.
    pub since: Millis,
}

enum Message {
    Orders(Orders, oneshot::Sender<()>),
    Event(notify::Result<Event>),
    Stop,
}

/// Dropping it ends the thread.
pub struct Watcher(Sender<Message>);

impl Watcher {
    pub fn start(saves: UnboundedSender<Vec<Save>>, since: Millis) -> std::io::Result<Self> {
        let (sender, inbox) = mpsc::channel();
        let watch = Watch {
            orders: Orders::default(),
            sender: sender.clone(),
            subscriptions: HashMap::new(),
            contents: Contents::new(since),
            debounce: Debounce::default(),
        };
        std::thread::Builder::new()
            .name("watch".into())
            .spawn(move || watch.run(&inbox, &saves))?;
        Ok(Self(sender))
    }

    /// The receiver hears when the watches are in place.
    pub fn watch(&self, orders: Orders) -> oneshot::Receiver<()> {
        let (done, watching) = oneshot::channel();
        let _ = self.0.send(Message::Orders(orders, done));
        watching
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Stop);
    }
}

/// A folder, and whether its subfolders count.
type Folder = (PathBuf, bool);

struct Watch {
    orders: Orders,
    sender: Sender<Message>,
    /// `None` where the system refused, and the folder is polled.
    subscriptions: HashMap<Folder, Option<RecommendedWatcher>>,
    contents: Contents,
    debounce: Debounce,
}

impl Watch {
    fn run(mut self, inbox: &Receiver<Message>, saves: &UnboundedSender<Vec<Save>>) {
        let mut look_at = Instant::now();
        let mut patrol_at = look_at + PATROL;
        loop {
            match inbox.recv_timeout(look_at.saturating_duration_since(Instant::now())) {
                Ok(Message::Orders(orders, done)) => {
                    self.obey(orders);
                    let _ = done.send(());
                }
                Ok(Message::Event(event)) => self.hear(event),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            }
            let now = Instant::now();
            if now < look_at {
                look_at = look_at.min(now + QUIET + GATHER);
                continue;
            }
            let found = self.examine_rested();
            if !found.is_empty() {
                let _ = saves.send(found);
            }
            if now >= patrol_at {
                self.patrol();
                // A folder that takes long to list is listed less often.
                patrol_at = Instant::now() + PATROL.max(now.elapsed() * 20);
            }
            look_at = self.debounce.deadline().map_or(patrol_at, |at| patrol_at.min(at + GATHER));
        }
    }

    fn obey(&mut self, orders: Orders) {
        let before = std::mem::replace(&mut self.orders, orders);
        self.contents.retain(|file| self.orders.wants(file));
        self.subscribe();
        let files = self.orders.targets.iter().flat_map(|target| target.files_under(&target.base));
        for file in files.filter(|file| self.orders.wants(file) && !before.wants(file)) {
            let Some(stamp) = Stamp::of(&file) else { continue };
            if (self.orders.since + 1..=local()).contains(&stamp.modified_at()) {
                self.debounce.touch(file, Instant::now());
            } else {
                self.contents.learn(file, stamp, local());
            }
        }
    }

    /// Brings the subscriptions in line with the folders that exist. Returns the new ones.
    fn subscribe(&mut self) -> Vec<Folder> {
        let targets = self.orders.targets.iter().filter(|target| !target.polled);
        let mut wanted: Vec<Folder> = targets.map(folder_of).collect();
        wanted.retain(|(folder, _)| folder.is_dir());
        self.subscriptions.retain(|folder, _| wanted.contains(folder));
        wanted.retain(|folder| !self.subscriptions.contains_key(folder));
        for folder in &wanted {
            let subscription = subscription(folder, self.sender.clone()).inspect_err(|error| {
                tracing::warn!("cannot watch {} ({error}); polling it", folder.0.display());
            });
            self.subscriptions.insert(folder.clone(), subscription.ok());
        }
        wanted
    }

    fn hear(&mut self, event: notify::Result<Event>) {
        let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
            // Events were lost. The patrol subscribes afresh, and compares every file.
            return self.subscriptions.clear();
        };
        let moves = matches!(
            event.kind,
            EventKind::Create(_) | EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_))
        );
        for path in event.paths {
            if moves {
                // A subscription is to the folder that was there, not to its name.
                self.subscriptions.retain(|(folder, _), _| *folder != path);
            }
            if self.orders.wants(&path) || moves && self.orders.may_hold(&path) {
                self.debounce.touch(path, Instant::now());
            }
        }
    }

    fn patrol(&mut self) {
        let fresh = self.subscribe();
        let is_heard = |target: &Target| {
            let folder = folder_of(target);
            matches!(self.subscriptions.get(&folder), Some(Some(_))) && !fresh.contains(&folder)
        };
        // One file is cheap enough to look at anyway.
        let unheard = (self.orders.targets.iter())
            .filter(|target| target.polled || !target.base.is_dir() || !is_heard(target));
        for base in unheard.map(|target| target.base.clone()).collect::<BTreeSet<_>>() {
            self.compare(&base);
        }
    }

    /// Finds what has changed at or below `path`, without the help of events.
    fn compare(&mut self, path: &Path) {
        let present = self.orders.targets.iter().flat_map(|target| target.files_under(path));
        for file in present.chain(self.contents.files_under(path).cloned()) {
            if self.orders.wants(&file) && !self.contents.seems_unchanged(&file) {
                self.debounce.touch(file, Instant::now());
            }
        }
    }

    fn examine_rested(&mut self) -> Vec<Save> {
        let mut saves = Vec::new();
        for path in self.debounce.take_rested(Instant::now()) {
            let age = Stamp::of(&path).map(|stamp| local() - stamp.modified_at());
            // It is being written again, and the event is yet to come, if there is one at all.
            if age.is_some_and(|age| (0..QUIET.as_millis() as Millis).contains(&age)) {
                self.debounce.touch(path, Instant::now());
                continue;
            }
            if self.orders.wants(&path) {
                saves.extend(self.contents.examine(&path, local()));
            }
            // A folder that comes or goes takes files along, and they have no events of their own.
            if age.is_none() && !path.is_symlink() {
                self.compare(&path);
            }
        }
        saves
    }
}

impl Orders {
    fn wants(&self, file: &Path) -> bool {
        !self.excludes(file) && self.targets.iter().any(|target| target.matches(file))
    }

    fn may_hold(&self, folder: &Path) -> bool {
        !self.excludes(folder) && self.targets.iter().any(|target| target.may_hold(folder))
    }

    fn excludes(&self, path: &Path) -> bool {
        self.excluded.iter().any(|excluded| path.starts_with(excluded))
    }
}

fn folder_of(target: &Target) -> Folder {
    let (folder, deep) = target.folder();
    (folder.into(), deep)
}

fn subscription(
    (folder, deep): &Folder,
    sender: Sender<Message>,
) -> notify::Result<RecommendedWatcher> {
    // Without reads, or looking at a file would be news of it.
    let config =
        Config::default().with_event_kinds(EventKindMask::CORE).with_follow_symlinks(false);
    let mut watcher =
        RecommendedWatcher::new(move |event| drop(sender.send(Message::Event(event))), config)?;
    let mode = if *deep { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive };
    watcher.watch(folder, mode)?;
    Ok(watcher)
}
