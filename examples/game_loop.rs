//! A game loop on the library: 100 characters in five worlds, at 20 ticks a second.
//!
//!     cargo run --example game_loop -- [SECONDS]
//!
//! It uses the provider that `batcher-mcp` would, and spends its tokens; `scripts/local-model.sh`
//! runs it on a local model. Each world is a company, so the worlds share the rate limit fairly.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use llm_batcher_core::{Batcher, Event, Options, Outcome, TaskHandle};
use tokio::task::JoinHandle;

const WORLDS: u32 = 5;
const CHARACTERS: u32 = 100;
const TICKS_A_SECOND: u32 = 20;
const RULES: &str = "You control a game character. Reply only with JSON commands, one to a line, \
    such as {\"action\": \"attack\"} or {\"action\": \"rest\"}.";

struct Character {
    number: u32,
    in_combat: bool,
    /// The question that is out, and a way to see without waiting whether it has ended.
    thought: Option<(Arc<TaskHandle>, JoinHandle<Option<Outcome>>)>,
}

impl Character {
    /// Wolves come and go.
    fn sees_wolf(number: u32, tick: u32) -> bool {
        (tick / (2 * TICKS_A_SECOND) + number).is_multiple_of(10)
    }

    async fn think(
        &mut self,
        batcher: &Batcher,
        clock: &Arc<AtomicU32>,
    ) -> Result<(), Box<dyn Error>> {
        let mut options = Options::default();
        options.company = Some(format!("world {}", self.number % WORLDS));
        options.group = Some("decisions".into());
        options.system = Some(RULES.into());
        options.max_tokens = Some(40);
        options.priority = Some(if self.in_combat { 10 } else { 2 });
        options.stream = true;
        // A question that has not left yet is replaced, and the new one keeps its place in line.
        options.agent = Some(self.number.to_string());
        options.supersede = true;

        let (number, clock) = (self.number, Arc::clone(clock));
        let prompt = move || {
            let tick = clock.load(Relaxed);
            let view =
                if Self::sees_wolf(number, tick) { "A wolf attacks you." } else { "All is calm." };
            Ok(format!("Tick {tick}. You are character {number}. {view}"))
        };
        let task = Arc::new(batcher.enqueue(options, prompt).await?);
        let watched = Arc::clone(&task);
        self.thought = Some((task, tokio::spawn(async move { watched.outcome().await.ok() })));
        Ok(())
    }

    /// Acts on the commands that have arrived, and counts them.
    async fn act(&mut self, tick: u32) -> usize {
        let Some((task, outcome)) = &mut self.thought else { return 0 };
        let (ended, mut commands) = (outcome.is_finished(), 0);
        while let Some(event) = task.try_event() {
            if let Event::Command { value } = event {
                println!("tick {tick}: character {} does {value}", self.number);
                commands += 1;
            }
        }
        if ended {
            if let Ok(Some(Outcome::Failed(error))) = outcome.await {
                eprintln!("character {}: {error}", self.number);
            }
            self.thought = None;
        }
        commands
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let seconds: u32 = std::env::args().nth(1).map_or(Ok(10), |seconds| seconds.parse())?;
    let config = std::env::var_os("BATCHER_CONFIG").map(PathBuf::from);
    let data = tempfile::tempdir()?;
    let batcher = Batcher::open(config.as_deref(), data.path()).await?;

    let clock = Arc::new(AtomicU32::new(0));
    let mut characters: Vec<_> = (0..CHARACTERS)
        .map(|number| Character { number, in_combat: false, thought: None })
        .collect();
    let mut ticker = tokio::time::interval(Duration::from_secs(1) / TICKS_A_SECOND);
    let mut commands = 0;
    for tick in 0..seconds * TICKS_A_SECOND {
        ticker.tick().await;
        clock.store(tick, Relaxed);
        for character in &mut characters {
            commands += character.act(tick).await;
            let was_in_combat = std::mem::replace(
                &mut character.in_combat,
                Character::sees_wolf(character.number, tick),
            );
            if character.thought.is_none() || character.in_combat && !was_in_combat {
                character.think(&batcher, &clock).await?;
            }
        }
        for world in 0..WORLDS {
            batcher.flush(Some(&format!("world {world}")), "decisions").await?;
        }
    }
    batcher.shutdown(Duration::ZERO).await;
    println!("{commands} commands in {seconds} s");
    Ok(())
}
