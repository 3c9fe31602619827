//! Which of a lane's first tasks fit into one request, and what that request may cost.

use std::iter::Sum;

use llm_batcher_base::terminal::dollars;
use serde::{Deserialize, Serialize};

use super::credits::{CHARACTERS_PER_CREDIT, RateCost};
use super::reasoning::Reasoning;
use super::spending::{Funds, LONGEST_OUTPUT};
use super::tokens::Estimate;
use crate::failure::{Code, TaskFailure};

/// Upper estimates of what the chat format, the envelope's instructions and its tags take.
const CHAT_TOKENS: u32 = 12;
pub const WRAPPER_TOKENS: u32 = 160;
pub const TAG_TOKENS: u32 = 16;
/// A request with less room than this for its answer is not worth sending.
const LEAST_OUTPUT: u32 = 32;
/// Where callers gave no allowance, the output cap is at least this. Only tokens written cost
/// money, but rate limiters charge the whole cap. 4,000 is within what older models accept.
pub const OPEN_CAP: u32 = 4_000;
const METERED_CAP: u32 = 512;
/// A call may go without a cap while its company's budget would pay for so many of the longest replies.
/// With less, such calls would mostly wait for each other.
const UNCAPPED_CALLS: u32 = 8;
/// Enough for a word, and within what a reasoning model insists on. It does not matter if it is hit.
pub const PROBE_CAP: u32 = 16;

/// How the tasks of a request are laid out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Layout {
    /// One task, one request.
    #[default]
    Alone,
    /// One prompt holds them all.
    Envelope,
    /// One request holds a prompt for each.
    Multiplexed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Size {
    pub tokens: u32,
    pub characters: u32,
}

impl Size {
    pub fn of(text: &str) -> Self {
        Self { tokens: Estimate::of(text).at_most(), characters: text.chars().count() as u32 }
    }
}

impl Sum for Size {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, more| Self {
            tokens: sum.tokens.saturating_add(more.tokens),
            characters: sum.characters.saturating_add(more.characters),
        })
    }
}

/// A waiting task, as far as packing cares.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Candidate {
    pub size: Size,
    /// The output to expect of it.
    pub allowance: u32,
    /// The allowance is a bound, not a guess.
    pub bounded: bool,
    /// The largest batch it may join. Retries get smaller ones, and go only with their like.
    pub batch_limit: Option<u32>,
}

/// The bounds on one request.
#[derive(Debug, Clone, Copy)]
pub struct BatchLimits {
    pub layout: Layout,
    pub tasks: u32,
    /// The system text, and whatever else every prompt carries.
    pub shared: Size,
    /// The tokens that follow the tasks of a prompt.
    pub reminder: u32,
    /// The output that a lone answer takes besides itself.
    pub lone_key: u32,
    pub context: u32,
    pub output: u32,
    /// Rate limits, which no wait can stretch.
    pub tokens_per_minute: Option<u32>,
    pub input_per_minute: Option<u32>,
    pub output_per_minute: Option<u32>,
    pub credits: Option<u32>,
    /// The provider charges `llm-batch` credits.
    pub charges_credits: bool,
    /// The most text that tasks may have together, or they would pay the price of a longer prompt.
    pub below_price_step: Option<u32>,
    /// What is left of the company's `dailyTokens`.
    pub daily_tokens_left: Option<Funds>,
    /// What is left under the job's cap.
    pub job_usd_left: Option<Funds>,
    /// What is left of the company's `dailyUsd`.
    pub daily_usd_left: Option<Funds>,
    /// Answers are a word or two, so a generous cap would only let a weak model ramble.
    pub terse: bool,
    /// The most that any one answer may take, however little is expected of it.
    pub answer: Option<u32>,
    /// The cap where nothing is metered and no allowance was given.
    pub open_cap: u32,
    pub reasoning: Reasoning,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Packed {
    /// Positions among the candidates.
    pub members: Vec<usize>,
    pub layout: Layout,
    pub cap: OutputCap,
    pub cost: RateCost,
}

impl Packed {
    /// A request that holds no task, and asks for a word.
    pub fn probe() -> Self {
        let cost = RateCost {
            requests: 1.0,
            input: 2.0 * f64::from(CHAT_TOKENS),
            output: PROBE_CAP.into(),
            credits: 0.0,
        };
        let cap = OutputCap { total: PROBE_CAP, answers: PROBE_CAP, ..OutputCap::default() };
        Self { members: Vec::new(), layout: Layout::Alone, cap, cost }
    }
}

/// The bound on a request's output.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputCap {
    pub total: u32,
    /// The part of it that is meant for the answers. The rest is for reasoning.
    pub answers: u32,
    /// `answers` is what the callers allow, not a guess.
    pub is_bound: bool,
    /// No limit keeps `total` from being larger next time.
    pub can_grow: bool,
}

/// Why the first candidate cannot be sent even alone.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Misfit {
    Context { needs: u32, limit: u32 },
    Rate { needs: u32, limit: u32 },
    DailyTokens { needs: u32, left: u32 },
    DailyUsd { left: f64 },
    JobCap,
}

impl From<Misfit> for TaskFailure {
    fn from(misfit: Misfit) -> Self {
        match misfit {
            Misfit::Context { needs, limit } => Code::TooLarge
                .because(format!(
                    "the prompt needs about {needs} tokens but the model's context holds {limit}"
                ))
                .remedy("shorten it, or raise the provider's `contextTokens`"),
            Misfit::Rate { needs, limit } => Code::TooLarge
                .because(format!(
                    "the prompt needs about {needs} tokens but the provider allows {limit} a \
                     minute, so waiting cannot help"
                ))
                .remedy("shorten it, or raise the limit (`tokensPerMinute`)"),
            Misfit::DailyTokens { needs, left } => Code::BudgetExceeded
                .because(format!(
                    "the task needs about {needs} tokens but the company has {left} left today"
                ))
                .remedy(
                    "lower any `max_tokens`, raise its `dailyTokens`, or submit again after 00:00 \
                     UTC",
                ),
            Misfit::DailyUsd { left } => Code::BudgetExceeded
                .because(format!(
                    "the task could cost more than the {} that the company has left today",
                    dollars(left.max(0.0))
                ))
                .remedy("raise its `dailyUsd`, or submit again after 00:00 UTC"),
            Misfit::JobCap => Code::BudgetExceeded
                .because("the job reached its cap on cost while this task's answer was in doubt")
                .remedy("submit it again"),
        }
    }
}

/// Packs the first of `candidates`, which must not be empty, and as many of the next as fit.
pub fn pack(candidates: &[Candidate], limits: &BatchLimits) -> Result<Packed, Misfit> {
    let head = &candidates[0];
    limits.admit(head)?;
    let most = match limits.layout {
        Layout::Alone => 1,
        _ => limits.tasks.min(head.batch_limit.unwrap_or(u32::MAX)) as usize,
    };
    let (mut members, mut load) = (vec![0], Load::default().with(head, limits));
    for (at, next) in candidates.iter().enumerate().skip(1) {
        if members.len() >= most {
            break;
        }
        // One that can never go is passed over here, and fails when it reaches the head.
        if next.batch_limit != head.batch_limit || limits.admit(next).is_err() {
            continue;
        }
        let heavier = load.with(next, limits);
        if !limits.holds(&heavier) {
            break;
        }
        load = heavier;
        members.push(at);
    }
    let layout = load.layout(limits);
    let (input, expected) = (load.input(limits), load.output(limits));
    let is_metered = limits.all_funds().next().is_some()
        || limits.tokens_per_minute.or(limits.output_per_minute).is_some();
    let lone_bound = limits.answer.filter(|_| layout == Layout::Alone);
    let wanted = lone_bound.unwrap_or(match () {
        () if !load.guessed => expected,
        () if !is_metered && !limits.terse => expected.max(limits.open_cap),
        () => expected.max(METERED_CAP),
    });
    let is_bound = !load.guessed || lone_bound.is_some();
    let most = limits.output_beside(input, layout);
    let total = wanted.saturating_add(limits.reasoning.room()).min(most);
    let cap = OutputCap { total, answers: wanted.min(most), is_bound, can_grow: total < most };
    let credits = if limits.charges_credits { load.credits(limits) } else { 0 };
    let cost = RateCost {
        requests: 1.0,
        input: input.into(),
        output: total.into(),
        credits: credits.into(),
    };
    Ok(Packed { members, layout, cap, cost })
}

/// The request of a `task` that is sent as its caller wrote it. Its size is only roughly known, so
/// whether it fits the model is left to the provider. `needs_cap`: its API takes no request without one.
pub fn pack_raw(
    task: &Candidate,
    limits: &BatchLimits,
    choices: f64,
    needs_cap: bool,
) -> Result<Packed, Misfit> {
    let input = task.size.tokens.saturating_add(CHAT_TOKENS);
    if let Some(limit) = limits.input_rate().filter(|limit| input > *limit) {
        return Err(Misfit::Rate { needs: input, limit });
    }
    limits.admit_to_budgets(input, if task.bounded { task.allowance } else { LEAST_OUTPUT })?;
    // With less, the job's cap would cut its reply short.
    let whole = if task.bounded { task.allowance } else { limits.output };
    if limits.job_usd_left.is_some_and(|funds| funds.output_beside(input) < whole) {
        return Err(Misfit::JobCap);
    }
    let longest = LONGEST_OUTPUT.min(limits.context).max(limits.output);
    let is_ample = |funds: Funds| {
        Funds { reserved: 0.0, ..funds }.output_beside(input) / UNCAPPED_CALLS >= longest
    };
    let is_bound = task.bounded || needs_cap || !limits.all_funds().all(is_ample);
    let wanted = match is_bound {
        true if task.bounded => task.allowance,
        true => limits.output,
        false => longest,
    };
    let total = limits.all_funds().map(|funds| funds.output_beside(input)).fold(wanted, u32::min);
    let output = choices * f64::from(task.allowance.min(total));
    Ok(Packed {
        members: vec![0],
        layout: Layout::Alone,
        cap: OutputCap { total, answers: total, is_bound, can_grow: false },
        cost: RateCost { requests: 1.0, input: input.into(), output, credits: 0.0 },
    })
}

impl BatchLimits {
    fn all_funds(&self) -> impl Iterator<Item = Funds> {
        [self.daily_tokens_left, self.job_usd_left, self.daily_usd_left].into_iter().flatten()
    }

    fn input_rate(&self) -> Option<u32> {
        self.tokens_per_minute.into_iter().chain(self.input_per_minute).min()
    }

    fn admit_to_budgets(&self, input: u32, output: u32) -> Result<(), Misfit> {
        let is_short = |funds: &Funds| funds.output_beside(input) < output.max(1);
        if let Some(Funds { left, worst, .. }) = self.daily_tokens_left.filter(is_short) {
            let needs = worst.of(input.into(), output).tokens as u32;
            return Err(Misfit::DailyTokens { needs, left: left as u32 });
        }
        match self.daily_usd_left.filter(is_short) {
            Some(Funds { left, .. }) => Err(Misfit::DailyUsd { left }),
            None => Ok(()),
        }
    }

    fn admit(&self, task: &Candidate) -> Result<(), Misfit> {
        let input = Load::default().with(task, self).input(self);
        let least = task.allowance.min(LEAST_OUTPUT);
        let needs = input.saturating_add(least);
        if needs > self.context {
            return Err(Misfit::Context { needs, limit: self.context });
        }
        if let Some(limit) = self.input_rate().filter(|limit| needs > *limit) {
            return Err(Misfit::Rate { needs, limit });
        }
        // With less, a reply would be paid for and then cut off.
        let allowance = task.allowance.min(self.answer.unwrap_or(u32::MAX));
        let output = allowance.saturating_add(self.reasoning.room()).min(self.output);
        if self.job_usd_left.is_some_and(|funds| funds.output_beside(input) < output) {
            return Err(Misfit::JobCap);
        }
        self.admit_to_budgets(
            input,
            if task.bounded { task.allowance.min(self.output) } else { least },
        )
    }

    fn holds(&self, load: &Load) -> bool {
        let input = load.input(self);
        let output = self.output_beside(input, self.layout);
        // Some is always left to the answers: smaller batches would only reason more often.
        let reasoning = self.reasoning.expected().min(output / 4 * 3);
        load.output(self) <= output - reasoning
            && self.input_per_minute.is_none_or(|limit| input <= limit)
            && self.below_price_step.is_none_or(|limit| {
                load.text.tokens.saturating_add(load.tasks * TAG_TOKENS) <= limit
            })
            && self.credits.is_none_or(|limit| load.credits(self) <= limit)
    }

    fn output_beside(&self, input: u32, layout: Layout) -> u32 {
        let model = match layout {
            // The model's bounds hold for each prompt, and each was admitted.
            Layout::Multiplexed => u32::MAX,
            Layout::Envelope => self.output.min(self.context.saturating_sub(input)),
            // A caller's own cap is the provider's to judge.
            Layout::Alone => {
                self.answer.unwrap_or(0).max(self.output).min(self.context.saturating_sub(input))
            }
        };
        let rate = self.tokens_per_minute.map(|total| total.saturating_sub(input));
        (rate.into_iter().chain(self.output_per_minute))
            .chain(self.all_funds().map(|funds| funds.output_beside(input)))
            .fold(model, u32::min)
    }
}

/// Sums over the tasks packed so far.
#[derive(Debug, Clone, Copy, Default)]
struct Load {
    tasks: u32,
    text: Size,
    allowance: u32,
    credits_apart: u32,
    guessed: bool,
}

impl Load {
    fn with(self, task: &Candidate, limits: &BatchLimits) -> Self {
        let characters =
            task.size.characters.saturating_add(limits.shared.characters + 4 * limits.reminder);
        let allowance = task.allowance.min(limits.output).min(limits.answer.unwrap_or(u32::MAX));
        Self {
            tasks: self.tasks + 1,
            text: [self.text, task.size].into_iter().sum(),
            allowance: self.allowance.saturating_add(allowance),
            credits_apart: self.credits_apart + characters.div_ceil(CHARACTERS_PER_CREDIT),
            guessed: self.guessed || !task.bounded,
        }
    }

    fn layout(&self, limits: &BatchLimits) -> Layout {
        if self.tasks == 1 { Layout::Alone } else { limits.layout }
    }

    fn input(&self, limits: &BatchLimits) -> u32 {
        let frame = CHAT_TOKENS.saturating_add(limits.shared.tokens);
        self.text.tokens.saturating_add(match self.layout(limits) {
            Layout::Envelope => {
                frame.saturating_add(WRAPPER_TOKENS + limits.reminder + self.tasks * TAG_TOKENS)
            }
            _ => frame.saturating_add(limits.reminder).saturating_mul(self.tasks),
        })
    }

    fn output(&self, limits: &BatchLimits) -> u32 {
        let tags = if self.layout(limits) == Layout::Envelope {
            self.tasks * TAG_TOKENS
        } else {
            limits.lone_key
        };
        self.allowance.saturating_add(tags)
    }

    fn credits(&self, limits: &BatchLimits) -> u32 {
        if self.layout(limits) != Layout::Envelope {
            return self.credits_apart;
        }
        let envelope = 4 * (WRAPPER_TOKENS + limits.reminder + self.tasks * TAG_TOKENS)
            + limits.shared.characters;
        self.text.characters.saturating_add(envelope).div_ceil(CHARACTERS_PER_CREDIT)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ROOM: BatchLimits = BatchLimits {
        layout: Layout::Envelope,
        tasks: 10,
        shared: Size { tokens: 500, characters: 2_000 },
        context: 128_000,
        output: 8_192,
        tokens_per_minute: None,
        input_per_minute: None,
        output_per_minute: None,
        credits: None,
        charges_credits: false,
        below_price_step: None,
        daily_tokens_left: None,
        job_usd_left: None,
        daily_usd_left: None,
        reminder: 0,
        lone_key: 0,
        terse: false,
        answer: None,
        open_cap: OPEN_CAP,
        reasoning: Reasoning::NONE,
    };

    fn task(tokens: u32, allowance: u32) -> Candidate {
        let size = Size { tokens, characters: 4 * tokens };
        Candidate { size, allowance, bounded: true, batch_limit: None }
    }

    fn members(tasks: &[Candidate], limits: BatchLimits) -> Vec<usize> {
        pack(tasks, &limits).unwrap().members
    }

    #[test]
    fn count_context_output_and_rate_each_bound_a_batch() {
        let tasks = [task(1_000, 400); 20];
        assert_eq!(members(&tasks, ROOM).len(), 10);
        assert_eq!(members(&tasks, BatchLimits { context: 5_000, ..ROOM }).len(), 3);
        assert_eq!(members(&tasks, BatchLimits { output: 1_000, ..ROOM }).len(), 2);
        assert_eq!(
            members(&tasks, BatchLimits { tokens_per_minute: Some(7_000), ..ROOM }).len(),
            4
        );
    }

    #[test]
    fn a_generous_allowance_shrinks_to_the_rate_limit() {
        let packed =
            pack(&[task(20, 16_000)], &BatchLimits { tokens_per_minute: Some(6_000), ..ROOM });
        let cost = packed.unwrap().cost;
        assert_eq!(cost.input + cost.output, 6_000.0);
    }

    #[test]
    fn a_task_that_can_never_go_fails_alone() {
        let limits = BatchLimits { tokens_per_minute: Some(5_000), ..ROOM };
        let tasks = [task(10, 10), task(7_000, 10), task(10, 10)];
        assert_eq!(members(&tasks, limits), [0, 2]);
        assert!(matches!(pack(&tasks[1..], &limits), Err(Misfit::Rate { limit: 5_000, .. })));
    }

    #[test]
    fn retries_go_only_with_their_like() {
        let retry = Candidate { batch_limit: Some(2), ..task(10, 10) };
        assert_eq!(members(&[retry, task(10, 10), retry, retry], ROOM), [0, 2]);
    }

    proptest! {
        #[test]
        fn a_packed_request_is_within_every_bound(
            sizes in prop::collection::vec((0..4_000u32, 1..3_000u32, any::<bool>()), 1..30),
            context in 600..20_000u32, output in 1..9_000u32, rate in prop::option::of(600..20_000u32),
        ) {
            let tasks: Vec<_> = sizes.iter().map(|&(a, b, bounded)| Candidate { bounded, ..task(a, b) }).collect();
            if let Ok(packed) = pack(&tasks, &BatchLimits { context, output, tokens_per_minute: rate, ..ROOM }) {
                let total = (packed.cost.input + packed.cost.output) as u32;
                prop_assert!(packed.members[0] == 0 && packed.members.len() <= 10);
                prop_assert!((1..=output).contains(&packed.cap.total));
                prop_assert!(total <= context.min(rate.unwrap_or(u32::MAX)));
            }
        }
    }
}
