//! Sorts the errors of tasks by their causes, in words that quote no prompt and no answer.
//!
//! An error's message opens with the batcher's own account. All that it quotes comes after a colon or in
//! brackets, so the cause is what stands before those. Errors of earlier releases read the same way.

use llm_batcher_base::job::Failures;

use crate::task::{Code, TaskError};

/// Beyond these, a job's causes are told apart only by their codes.
const MOST_CAUSES: usize = 8;
const STOPPED: &str = "the job was stopped, as ";
const EXPIRED: &str = "not sent within its `expires_in_ms`, or paused for longer than `retentionDays`; \
                       submit it again";

/// The failures of one job.
#[derive(Debug, Default)]
pub struct Causes(Vec<Failures>);

impl Causes {
    /// Counts a task that has failed with this `error`, or else expired. Returns the entry of its cause.
    pub fn count(&mut self, error: Option<&TaskError>) -> &mut Failures {
        let new = match error {
            Some(error) => failures(error),
            None => {
                Failures { code: "expired".into(), cause: EXPIRED.into(), ..Failures::default() }
            }
        };
        // Sizes and spans differ from task to task. A status is part of the cause.
        fn gist(cause: &str) -> impl Iterator<Item = char> {
            let has_status = cause.contains("(HTTP ");
            cause.chars().filter(move |c| has_status || !c.is_ascii_digit())
        }
        let of_code = || self.0.iter().enumerate().filter(|(_, known)| known.code == new.code);
        let same = of_code().find(|(_, known)| gist(&known.cause).eq(gist(&new.cause)));
        let nearest = || of_code().next_back().filter(|_| self.0.len() >= MOST_CAUSES);
        let at = same.or_else(nearest).map(|(at, _)| at).unwrap_or(self.0.len());
        if at == self.0.len() {
            self.0.push(new);
        }
        self.0[at].count += 1;
        &mut self.0[at]
    }

    pub fn commonest_first(mut self) -> Vec<Failures> {
        self.0.sort_by_key(|failures| std::cmp::Reverse(failures.count));
        self.0
    }
}

fn failures(TaskError { code, message }: &TaskError) -> Failures {
    // A task that a stopped job never sent has the cause that stopped it.
    let stopped = message.strip_prefix(STOPPED).and_then(|rest| rest.split_once(": "));
    let message = stopped.map_or(message.as_str(), |(_, cause)| cause);
    let is = |codes: &[Code]| codes.iter().any(|known| known.name() == code);
    let cause = match code.as_str() {
        "render_failed" => "its prompt could not be built; correct the template or the row".into(),
        "action_failed" => "the tool that the schedule calls failed".into(),
        "not_submitted" => "the schedule could not make its task".into(),
        _ => own_words(message),
    };
    let of_provider = is(&[Code::QuotaExhausted, Code::RateLimited])
        || is(&[Code::ProviderError]) && !cause.contains("rejected the request");
    Failures { code: code.clone(), cause, of_provider, ..Failures::default() }
}

fn own_words(message: &str) -> String {
    let end = [": ", " ("].iter().filter_map(|mark| message.find(mark)).min();
    let (head, rest) = message.split_at(end.unwrap_or(message.len()));
    let status = rest.strip_prefix(" (HTTP ").and_then(|rest| rest.get(..3));
    let status = status.map(|status| format!(" (HTTP {status})")).unwrap_or_default();
    // A provider's failure ends with a remedy of ours, after the bracket that holds its words.
    let is_described = head.starts_with("provider `") && rest.starts_with(" (");
    let remedy = rest.rsplit_once("); ").filter(|_| is_described).map(|(_, it)| format!("; {it}"));
    [head, &status, &remedy.unwrap_or_default()].concat()
}

#[cfg(test)]
mod tests {
    use llm_batcher_base::config::Config;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::provider::{Endpoints, Failure};
    use crate::queue::prognosis::Stop;

    #[test]
    fn tasks_of_one_cause_are_counted_together_whatever_their_sizes() {
        let too_large =
            |tokens| Code::TooLarge.because(format!("the prompt needs about {tokens} tokens"));
        let failed = |status| {
            Code::ProviderError.because(format!("provider `p` failed (HTTP {status}: x); wait"))
        };
        let stopped = Stop::Settings(failed(500)).into();
        let mut causes = Causes::default();
        for error in
            [too_large(9_000), failed(500), failed(503), too_large(12_345), stopped, failed(500)]
        {
            causes.count(Some(&error));
        }
        let found = causes.commonest_first();
        assert_eq!(found.iter().map(|it| it.count).collect::<Vec<_>>(), [3, 2, 1]);
        assert_eq!(found[0].cause, "provider `p` failed (HTTP 500); wait");
    }

    proptest! {
        #[test]
        fn no_cause_quotes_a_provider(status in 400..600u16, quote in "(SECRET|\\); |: | \\(|HTTP |; |`){1,12}") {
            let config = Config::parse(r#"{"providers": {"p": {"model": "m"}}}"#, "c".as_ref()).unwrap();
            let endpoints = Endpoints::resolve(&config, "", &|_| None);
            let (failure, endpoint) = (Failure::reported(Some(status), &json!(quote)), endpoints.get(None).unwrap());
            for message in [failure.describe(endpoint), failure.relay(endpoint)] {
                let error = Code::ProviderError.because(message);
                for error in [error.clone(), Stop::Account(error).into()] {
                    prop_assert!(!failures(&error).cause.contains("SECRET"), "{error}");
                }
            }
        }
    }
}
