//! Those who wait for tasks to end.
//!
//! A reader looks whether a task is unfinished and then watches it, and its end can fall between
//! the two. So news is counted, and a task that was looked at before the latest is looked at again.

use std::collections::HashMap;

use tokio::sync::oneshot;

use crate::queue::TaskId;

/// It is told when its task has ended here. One that is dropped looks for itself.
type Watcher = oneshot::Sender<()>;

#[derive(Default)]
pub struct Watchers {
    by_task: HashMap<TaskId, Vec<Watcher>>,
    news: u64,
    stale: Vec<TaskId>,
    /// Set during a commit that owes listeners their last events, which must come before their end.
    held: Option<Vec<oneshot::Sender<()>>>,
}

impl Watchers {
    pub fn news(&self) -> u64 {
        self.news
    }

    pub fn is_empty(&self) -> bool {
        self.by_task.is_empty()
    }

    pub fn has_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// Watches a task that was unfinished at some time after so much `news`.
    pub fn add(&mut self, task: TaskId, news: u64) -> oneshot::Receiver<()> {
        let (watcher, ended) = oneshot::channel();
        self.by_task.entry(task).or_default().push(watcher);
        self.stale.extend((news != self.news).then_some(task));
        ended
    }

    pub fn hold(&mut self) {
        self.held.get_or_insert_default();
    }

    /// What to wait for before an end that has been read is passed on.
    pub fn join_hold(&mut self) -> Option<oneshot::Receiver<()>> {
        let (watcher, released) = oneshot::channel();
        self.held.as_mut()?.push(watcher);
        Some(released)
    }

    pub fn release(&mut self) {
        self.held = None;
    }

    /// Tells of tasks that this process has ended.
    pub fn tell(&mut self, ended: &[TaskId]) {
        self.release();
        self.news += u64::from(!ended.is_empty());
        for task in ended {
            for watcher in self.by_task.remove(task).into_iter().flatten() {
                let _ = watcher.send(());
            }
        }
    }

    /// The watched tasks that may have ended unseen.
    pub fn take_uncertain(&mut self, peers_wrote: bool) -> Vec<TaskId> {
        self.news += u64::from(peers_wrote);
        let mut stale = std::mem::take(&mut self.stale);
        stale.retain(|task| self.by_task.contains_key(task));
        if peers_wrote { self.by_task.keys().copied().collect() } else { stale }
    }

    /// Lets the watchers of `task` look for themselves.
    pub fn wake(&mut self, task: TaskId) {
        self.by_task.remove(&task);
    }

    pub fn wake_all(&mut self) {
        *self = Self { news: self.news + 1, ..Self::default() };
    }

    pub fn forget_those_who_left(&mut self) {
        self.by_task.retain(|_, watchers| {
            watchers.retain(|watcher| !watcher.is_closed());
            !watchers.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_between_looking_and_watching_is_looked_for_again() {
        let news: [fn(&mut Watchers); 3] =
            [|it| it.tell(&[1]), |it| drop(it.take_uncertain(true)), Watchers::wake_all];
        for news in news {
            let mut watchers = Watchers::default();
            let before = watchers.news();
            news(&mut watchers);
            let _watching = [watchers.add(1, before), watchers.add(2, watchers.news())];
            assert_eq!(watchers.take_uncertain(false), [1]);
        }
    }
}
