//! Which rows a try takes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema, clap::Args)]
pub struct Selection {
    /// Take only the first so many rows
    #[arg(long, value_name = "N", conflicts_with = "sample")]
    #[schemars(range(min = 1))]
    limit: Option<usize>,
    /// Take only so many rows at random, the same ones each time
    #[arg(long, value_name = "N")]
    #[schemars(range(min = 1))]
    sample: Option<usize>,
    /// Draws another sample
    #[arg(long, value_name = "N", requires = "sample")]
    #[serde(skip)]
    seed: Option<u64>,
}

impl Selection {
    /// Whether each row is taken, given whether it is `eligible` for a sample.
    pub fn of(self, eligible: &[bool]) -> Result<Vec<bool>, String> {
        match (self.limit, self.sample) {
            (Some(_), Some(_)) => Err("`limit` and `sample` exclude each other; give one".into()),
            (Some(0), _) | (_, Some(0)) => Err("`limit` and `sample` must be 1 or more".into()),
            (limit, None) => {
                Ok((0..eligible.len()).map(|at| limit.is_none_or(|it| at < it)).collect())
            }
            (None, Some(_)) if !eligible.contains(&true) => {
                Err("no row can be sampled, as each is empty or has no label to score against"
                    .into())
            }
            (None, Some(count)) => {
                // All are shuffled, so that a larger sample holds a smaller one, and reuses its answers.
                let mut order: Vec<usize> = (0..eligible.len()).collect();
                fastrand::Rng::with_seed(self.seed.unwrap_or(1)).shuffle(&mut order);
                let mut taken = vec![false; eligible.len()];
                order
                    .into_iter()
                    .filter(|at| eligible[*at])
                    .take(count)
                    .for_each(|at| taken[at] = true);
                Ok(taken)
            }
        }
    }

    pub fn is_sample(self) -> bool {
        self.sample.is_some()
    }
}

/// Those of `all` that are `taken`.
pub fn taken<T>(all: impl IntoIterator<Item = T>, taken: &[bool]) -> impl Iterator<Item = T> {
    all.into_iter().zip(taken).filter_map(|(one, is_taken)| is_taken.then_some(one))
}
