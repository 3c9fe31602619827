//! What the answers of a consolidated request would have used, one request each.
//!
//! Real lone requests are the measure where there have been any. Otherwise the parts of the request
//! are estimated, and scaled to the usage that the provider reported.

use crate::policy::calibration::{Sample, Work};
use crate::policy::tokens::Estimate;
use crate::policy::usage::{PriceList, Usage};

const END_OF_REPLY: Estimate = Estimate::special(1.0);
/// How much more an estimate errs outside ASCII, where tokenizers differ severalfold.
const OTHER_DOUBT: f64 = 32.0;
/// A count that is further above the estimate than this has room for the schema.
const MOST_SCALE_WITHOUT_SCHEMA: f64 = 1.05;

/// Estimates of the parts of a request and its reply.
#[derive(Debug, Clone, Default)]
pub struct TokenEstimates {
    pub messages: Estimate,
    /// The one that the provider was to enforce.
    pub schema: Option<Estimate>,
    pub reply: Estimate,
    /// The text of each task.
    pub texts: Vec<Estimate>,
}

/// How a provider has counted one request.
#[derive(Debug, Clone, Copy)]
pub struct Fit {
    input: Scale,
    output: Scale,
    /// Its count leaves no room for the schema. A local server turns that into a grammar.
    pub schema_is_free: bool,
}

/// What is known of the lone requests that a batch stands for.
#[derive(Debug, Clone, Copy)]
pub struct Lone<'a> {
    /// What each would carry besides its task.
    pub frame: Estimate,
    /// What each reply would hold besides its answer.
    pub key: Estimate,
    pub sample: &'a Sample,
    /// The first would have found the cache empty.
    pub starts_cold: bool,
    pub prices: PriceList,
}

impl TokenEstimates {
    /// A request is mostly prose and its reply mostly tags, and the two ways of counting differ on
    /// those. So the provider's way is the blend that explains both totals with one scale.
    pub fn fit(&self, used: Usage) -> Fit {
        let (reply, visible) = (self.reply + END_OF_REPLY, used.output - used.reasoning);
        let fit = |step: u8, schema_is_free: bool| {
            let lean = f64::from(step) / 10.0;
            let schema = self.schema.filter(|_| !schema_is_free).unwrap_or_default();
            let mut input = Scale::fit(self.messages + schema, lean, used.input);
            if self.schema.is_some() && !schema_is_free {
                // A vendor adds instructions of its own to a schema, which no lone request carries.
                // So only the reply can show that its tokens are smaller than ours.
                let shown = visible / f64::from(reply.at_most());
                input.ascii = input.ascii.min(if shown < 2.0 { shown.max(1.0) } else { 1.0 });
            }
            Fit { input, output: Scale::fit(reply, lean, visible), schema_is_free }
        };
        let misfit = |Fit { input, output, .. }: &Fit| {
            let disagreement = (output.ascii / input.ascii).clamp(0.5, 2.0).ln();
            disagreement.powi(2) + input.ascii.ln().powi(2) / 4.0
        };
        let free = (0..=10).filter(|_| self.schema.is_some()).map(|step| fit(step, true));
        (0..=10)
            .map(|step| fit(step, false))
            .chain(free.filter(|fit| fit.input.ascii <= MOST_SCALE_WITHOUT_SCHEMA))
            .min_by(|a, b| misfit(a).total_cmp(&misfit(b)))
            .unwrap_or_else(|| fit(0, false))
    }

    /// What the `answered` tasks would have used alone, where the request `used` so much.
    pub fn alone(&self, answered: Work, used: Usage, fit: Fit, lone: Lone<'_>) -> Usage {
        let Fit { input, output, .. } = fit;
        // Output far above the reply's length is reasoning that the provider did not itemise.
        let output = if output.ascii > 2.0 * input.ascii { input } else { output };
        let (count, text) = (answered.tasks, input.apply(answered.text));
        let (frame, besides_answers) = match lone.sample.fit_for(answered, lone.frame.total()) {
            Some(Sample { work, used, .. }) => (
                used.input - input.apply(work.text),
                count * (used.output - output.apply(work.answers)),
            ),
            None => {
                // Alone, the tasks would have reasoned at least as much between them.
                let reasoning = (used.output - output.apply(self.reply + END_OF_REPLY)).max(0.0);
                let ends = count * output.apply(lone.key + END_OF_REPLY);
                (input.apply(lone.frame), ends + reasoning * count.min(1.0))
            }
        };
        let input = (count * frame + text).max(0.0);
        let cached = lone.cached(frame, used).min(input / count.max(1.0));
        let cold = if lone.starts_cold && used.cached == 0.0 { count.min(1.0) } else { 0.0 };
        Usage {
            input,
            cached: (count - cold) * cached,
            written: if used.written > 0.0 { cold * cached } else { 0.0 },
            output: (output.apply(answered.answers) + besides_answers).max(0.0),
            reasoning: 0.0,
        }
    }
}

impl Lone<'_> {
    /// What a warm cache would serve of a lone request's `frame`, given how a `batch` fared.
    fn cached(&self, frame: f64, batch: Usage) -> f64 {
        let (seen, minimum) = (batch.cached + batch.written, self.prices.cache_minimum);
        match self.sample.cached() {
            Some(cached) if cached > 0.0 => cached,
            known if seen == 0.0 => known.unwrap_or(self.prices.discounted(frame)),
            // Only the batch's longer prefix is long enough. Audits that come far apart miss the
            // cache too, so theirs is no proof.
            _ if frame < minimum && seen >= minimum => 0.0,
            // The rest is the error of our estimate, which must not pass for a saving.
            _ if seen > 0.75 * frame => frame,
            _ => seen,
        }
    }
}

/// Turns estimates into a provider's tokens.
#[derive(Debug, Clone, Copy)]
struct Scale {
    lean: f64,
    ascii: f64,
    other: f64,
}

impl Scale {
    /// The scale at which `estimate` comes to `reported`. The less certain part moves more.
    fn fit(estimate: Estimate, lean: f64, reported: f64) -> Self {
        let count = estimate.blend(lean);
        if count.total() <= 0.0 {
            return Self { lean, ascii: 1.0, other: 1.0 };
        }
        let step = (reported - count.total()) / (count.ascii + OTHER_DOUBT * count.other);
        let even = reported.max(0.0) / count.total();
        match (1.0 + step, 1.0 + OTHER_DOUBT * step) {
            (ascii, other) if count.other > 0.0 && (0.2..5.0).contains(&other) => {
                Self { lean, ascii, other }
            }
            _ => Self { lean, ascii: even, other: even },
        }
    }

    fn apply(self, estimate: Estimate) -> f64 {
        let count = estimate.blend(self.lean);
        self.ascii * count.ascii + self.other * count.other
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::tokens::Count;
    use crate::policy::usage::MESSAGE_FRAME;
    use crate::policy::usage::tests::PRICE;

    /// ASCII text of so many tokens by pieces, and so many by length.
    fn text(pieces: f64, length: f64) -> Estimate {
        Estimate {
            pieces: Count { ascii: pieces, other: 0.0 },
            length: Count { ascii: length, other: 0.0 },
        }
    }

    fn used(input: f64, output: f64) -> Usage {
        Usage { input, output, ..Usage::default() }
    }

    /// Ten tasks of 20 tokens, with answers of 2.
    #[derive(Default)]
    struct Case {
        shared: Estimate,
        schema: Option<Estimate>,
        sample: Sample,
        starts_cold: bool,
    }

    impl Case {
        fn sharing(shared: Estimate) -> Self {
            Self { shared, ..Self::default() }
        }

        fn work() -> Work {
            Work { tasks: 10.0, text: text(200.0, 200.0), answers: text(20.0, 20.0) }
        }

        fn alone(&self, used: Usage) -> Usage {
            let estimates = TokenEstimates {
                messages: self.shared + text(200.0, 150.0) + Self::work().text,
                schema: self.schema,
                reply: text(119.0, 80.0),
                texts: Vec::new(),
            };
            let lone = Lone {
                key: Estimate::default(),
                frame: self.shared,
                sample: &self.sample,
                starts_cold: self.starts_cold,
                prices: PriceList { price: Some(PRICE), cache_minimum: 1_024.0 },
            };
            estimates.alone(Self::work(), used, estimates.fit(used), lone)
        }
    }

    #[track_caller]
    fn assert_near(found: f64, truth: f64, error: f64) {
        assert!((found / truth - 1.0).abs() < error, "{found} against {truth}");
    }

    #[test]
    fn the_baseline_follows_however_the_provider_counts() {
        let case = Case::sharing(text(400.0, 500.0));
        for (usage, truth) in [
            (used(800.0, 120.0), 4_230.0),
            (used(850.0, 80.0), 5_220.0),
            (used(1_700.0, 160.0), 10_440.0),
        ] {
            assert_near(case.alone(usage).tokens(), truth, 0.01);
        }
    }

    #[test]
    fn no_charge_for_a_schema_raises_the_baseline() {
        let case = Case { schema: Some(text(200.0, 150.0)), ..Case::sharing(text(400.0, 500.0)) };
        for charge in [0.0, 200.0, 500.0] {
            assert_near(case.alone(used(800.0 + charge, 120.0)).tokens(), 4_230.0, 0.03);
        }
    }

    #[test]
    fn real_lone_requests_overrule_the_estimate() {
        let mut case = Case::sharing(MESSAGE_FRAME);
        case.sample.observe(Case::work().of_one(), 5.0, used(37.0, 300.0));
        assert_near(case.alone(used(405.0, 120.0)).tokens(), 3_370.0, 0.001);
    }

    #[test]
    fn nothing_shared_is_a_loss() {
        assert!(Case::sharing(MESSAGE_FRAME).alone(used(405.0, 120.0)).tokens() < 525.0);
    }

    #[test]
    fn a_costly_script_is_not_blamed_on_the_wrapper() {
        let alone = Case::sharing(Estimate::of(&"я".repeat(1_000))).alone(used(1_400.0, 120.0));
        assert_near(alone.input, 10_200.0, 0.05);
    }

    #[test]
    fn hidden_reasoning_is_neither_a_saving_nor_a_loss() {
        let case = Case::sharing(text(400.0, 500.0));
        let saved = |output| case.alone(used(800.0, output)).tokens() - 800.0 - output;
        assert_eq!(saved(3_120.0), saved(120.0));
    }

    #[test]
    fn the_baseline_has_the_cache_even_where_the_batch_misses_it() {
        let (mut case, miss) = (Case::sharing(text(4_000.0, 5_000.0)), used(4_400.0, 120.0));
        for batch in [miss, Usage { cached: 4_000.0, ..miss }] {
            assert_eq!((case.alone(batch).cached, case.alone(batch).input), (40_000.0, 40_200.0));
        }
        case.starts_cold = true;
        let first = case.alone(Usage { written: 4_000.0, ..miss });
        assert_eq!((first.cached, first.written), (36_000.0, 4_000.0));
    }
}
