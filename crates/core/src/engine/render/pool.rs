//! Whose turn it is to use a worker, and the workers that are kept between turns.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::child::Child;
use super::worker::SLICE;

const BUSY_FOR_A_COMPANY: usize = 2;
/// Without tokens, a caller can make up any number of companies.
const BUSY_IN_ALL: usize = 16;
const MOST_IDLE: usize = 4;
const IDLE_LIFE: Duration = Duration::from_secs(10);

pub struct Pool {
    seats: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The seats of each company that has or awaits a turn.
    companies: HashMap<String, Weak<Semaphore>>,
    /// Each with the time of its end, the earliest first.
    idle: Vec<(Instant, Child)>,
    is_swept: bool,
}

/// The right to keep one worker busy.
pub struct Turn {
    seats: [Option<OwnedSemaphorePermit>; 2],
    began: Instant,
}

impl Turn {
    /// It has had its time, and another may be waiting.
    pub fn is_over(&self) -> bool {
        let is_last = |seat: &OwnedSemaphorePermit| seat.semaphore().available_permits() == 0;
        self.began.elapsed() > SLICE && self.seats.iter().flatten().any(is_last)
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self { seats: Arc::new(Semaphore::new(BUSY_IN_ALL)), state: Mutex::default() }
    }
}

impl Pool {
    pub(super) async fn turn(&self, company: &str) -> Turn {
        let own = self.seats_of(company).acquire_owned().await.ok();
        let shared = Arc::clone(&self.seats).acquire_owned().await.ok();
        Turn { seats: [own, shared], began: Instant::now() }
    }

    fn seats_of(&self, company: &str) -> Arc<Semaphore> {
        let companies = &mut self.state.lock().companies;
        companies.get(company).and_then(Weak::upgrade).unwrap_or_else(|| {
            companies.retain(|_, seats| seats.strong_count() > 0);
            let seats = Arc::new(Semaphore::new(BUSY_FOR_A_COMPANY));
            companies.insert(company.into(), Arc::downgrade(&seats));
            seats
        })
    }

    pub(super) fn take_idle(&self) -> Option<Child> {
        self.state.lock().idle.pop().map(|(_, child)| child)
    }

    pub(super) fn keep(self: &Arc<Self>, child: Child) {
        let mut state = self.state.lock();
        if state.idle.len() < MOST_IDLE {
            state.idle.push((Instant::now() + IDLE_LIFE, child));
        }
        if !std::mem::replace(&mut state.is_swept, true) {
            let pool = Arc::downgrade(self);
            tokio::spawn(async move {
                while let Some(next) = pool.upgrade().and_then(|pool| pool.sweep()) {
                    tokio::time::sleep_until(next).await;
                }
            });
        }
    }

    /// Ends the workers that have been idle for long enough, and says when the next is due.
    fn sweep(&self) -> Option<Instant> {
        let mut state = self.state.lock();
        state.idle.retain(|(end, _)| *end > Instant::now());
        state.is_swept = !state.idle.is_empty();
        state.idle.first().map(|(end, _)| *end)
    }
}
