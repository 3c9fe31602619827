//! Carries a job's events to whoever streams them. Sending never waits and memory is bounded, so a
//! slow listener harms nobody but itself.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::api_call::Update;
use crate::consolidation::commands::CommandScanner;
use crate::consolidation::constraint::Constraint;
use crate::task::Event;

/// Past this backlog deltas are dropped, and past twice as much, commands too.
const BACKLOG_BYTES: usize = 4 << 20;
const EVENT_BYTES: usize = 64;
/// With this many events waiting, a delta joins its task's last one.
const CROWD: usize = 64;

#[derive(Debug, Default)]
pub struct Listener {
    backlog: Mutex<Backlog>,
    arrived: Notify,
    dropped: CancellationToken,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

#[derive(Debug, Default)]
struct Backlog {
    /// Each with its task's index in the job, and its weight.
    events: VecDeque<(usize, Update, usize)>,
    bytes: usize,
    /// Tasks that have lost a delta, and so get no more until they start again.
    lagging: HashSet<usize>,
}

impl Listener {
    /// The next event, with its task's index in the job.
    pub async fn next(&self) -> (usize, Event) {
        self.first(Self::try_next).await
    }

    pub fn try_next(&self) -> Option<(usize, Event)> {
        std::iter::from_fn(|| self.try_next_update()).find_map(|(index, update)| match update {
            Update::Event(event) => Some((index, event)),
            _ => None,
        })
    }

    /// The next news of any kind.
    pub async fn next_update(&self) -> (usize, Update) {
        self.first(Self::try_next_update).await
    }

    async fn first<T>(&self, take: fn(&Self) -> Option<T>) -> T {
        loop {
            if let Some(found) = take(self) {
                return found;
            }
            self.arrived.notified().await;
        }
    }

    pub fn try_next_update(&self) -> Option<(usize, Update)> {
        let mut backlog = self.backlog.lock();
        let (index, event, weight) = backlog.events.pop_front()?;
        backlog.bytes -= weight;
        Some((index, event))
    }

    pub(super) fn dropped(&self) -> CancellationToken {
        self.dropped.clone()
    }

    pub(super) fn send(&self, index: usize, update: Update) {
        match update {
            Update::Event(event) => self.backlog.lock().push(index, event),
            // Never dropped. A raw reply is bounded as it is read.
            update => self.backlog.lock().events.push_back((index, update, 0)),
        }
        self.arrived.notify_one();
    }
}

impl Backlog {
    fn push(&mut self, index: usize, event: Event) {
        let (bytes, dropped) = match &event {
            Event::Delta { text } => {
                (text.len(), self.bytes > BACKLOG_BYTES || self.lagging.contains(&index))
            }
            Event::Command { value } => (value.to_string().len(), self.bytes > 2 * BACKLOG_BYTES),
            _ => (0, false),
        };
        if dropped {
            if self.lagging.insert(index) {
                self.push(index, Event::Lagged);
            }
            return;
        }
        if event == Event::Reset {
            self.lagging.remove(&index);
        }
        let crowded = self.events.len() >= CROWD;
        let latest = self.events.iter_mut().rev().take(CROWD).find(|(other, ..)| *other == index);
        if let (
            true,
            Event::Delta { text: more },
            Some((_, Update::Event(Event::Delta { text }), weight)),
        ) = (crowded, &event, latest)
        {
            text.push_str(more);
            *weight += bytes;
            self.bytes += bytes;
        } else {
            self.bytes += bytes + EVENT_BYTES;
            self.events.push_back((index, Update::Event(event), bytes + EVENT_BYTES));
        }
    }
}

/// What a task's listener is owed once its request has been settled.
pub(super) enum Notice {
    Stream(Option<Tap>),
    Call(Vec<Update>),
}

/// What one task has told its listener during one attempt.
#[derive(Debug)]
pub(super) struct Tap {
    listener: Arc<Listener>,
    index: usize,
    sent: String,
    commands: CommandScanner,
    /// A command has gone out, and cannot be taken back.
    pub committed: bool,
}

impl Tap {
    pub fn new(listener: Arc<Listener>, index: usize) -> Self {
        Self {
            listener,
            index,
            sent: String::new(),
            commands: CommandScanner::default(),
            committed: false,
        }
    }

    fn send(&self, event: Event) {
        self.listener.send(self.index, Update::Event(event));
    }

    pub fn delta(&mut self, text: &str) {
        if !text.is_empty() {
            self.sent.push_str(text);
            self.send(Event::Delta { text: text.into() });
        }
    }

    /// Emits the commands that `text` completes.
    pub fn commands(&mut self, text: &str, constraint: &Constraint) {
        for value in
            self.commands.push(text).into_iter().filter(|value| constraint.allows_command(value))
        {
            self.committed = true;
            self.send(Event::Command { value });
        }
    }

    pub fn reset(&mut self) {
        self.sent.clear();
        self.commands = CommandScanner::default();
        self.send(Event::Reset);
    }

    /// Makes the deltas add up to `answer`, and emits its commands unless that has been done.
    pub fn conclude(&mut self, answer: &str, constraint: &Constraint) {
        if !answer.starts_with(&self.sent) {
            self.reset();
        }
        self.delta(&answer[self.sent.len()..]);
        if !self.committed {
            self.commands = CommandScanner::default();
            self.commands(answer, constraint);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(listener: &Listener) -> Vec<Event> {
        std::iter::from_fn(|| listener.try_next()).map(|(_, event)| event).collect()
    }

    #[test]
    fn a_listener_that_never_reads_holds_bounded_memory_and_is_told() {
        let listener = Arc::new(Listener::default());
        let mut tap = Tap::new(Arc::clone(&listener), 0);
        (0..20_000).for_each(|_| tap.delta(&"x".repeat(1_000)));
        tap.commands("{}", &Constraint::Free);

        assert!(listener.backlog.lock().bytes < BACKLOG_BYTES + 2_000);
        assert!(
            drain(&listener)
                .ends_with(&[Event::Lagged, Event::Command { value: serde_json::json!({}) }])
        );
    }

    #[test]
    fn deltas_that_were_not_the_answer_are_taken_back() {
        let listener = Arc::new(Listener::default());
        let mut tap = Tap::new(Arc::clone(&listener), 0);
        tap.delta("7");
        tap.conclude("9", &Constraint::Free);
        assert_eq!(drain(&listener)[1..], [Event::Reset, Event::Delta { text: "9".into() }]);
    }
}
