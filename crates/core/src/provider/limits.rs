//! Reads what providers say about their limits in headers and error bodies.

use std::time::UNIX_EPOCH;

use llm_batcher_base::time::{DAY, HOUR, MINUTE, Millis, SECOND};
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::policy::credits::{Meter, MeterReport, Report};

/// Spans are capped here, far past any wait we would sit out, so that sums cannot overflow.
const LONGEST: Millis = 3_650 * DAY;

pub fn report(headers: &HeaderMap, now: Millis) -> Report {
    if !headers.keys().any(|name| name.as_str().contains("ratelimit")) {
        return Report::new();
    }
    let meters = [
        (Meter::Requests, "requests"),
        (Meter::Tokens, "tokens"),
        (Meter::InputTokens, "input-tokens"),
        (Meter::OutputTokens, "output-tokens"),
    ];
    let read = |(meter, name): (Meter, &str)| {
        let mistrals = if meter == Meter::Requests { "req" } else { name };
        let field = |field: &str| {
            header(headers, &format!("x-ratelimit-{field}-{name}"))
                .or_else(|| header(headers, &format!("anthropic-ratelimit-{name}-{field}")))
                .or_else(|| header(headers, &format!("x-ratelimit-{field}-{mistrals}-minute")))
        };
        let limit = field("limit").and_then(amount).filter(|limit| *limit > 0.0);
        let remaining = field("remaining").and_then(amount);
        let reset = field("reset").and_then(|text| span(text, now));
        limit.or(remaining).map(|_| (meter, reading(limit, remaining, reset, now)))
    };
    meters.into_iter().filter_map(read).collect()
}

/// Most limits refill steadily, over a minute or (Groq's requests) a day, and `reset` is the time
/// until they are full. When the figures fit neither, assume the worst: nothing comes back until then.
fn reading(
    limit: Option<f64>,
    remaining: Option<f64>,
    reset: Option<Millis>,
    now: Millis,
) -> MeterReport {
    let fits = |period: &Millis| match (limit, remaining, reset) {
        (Some(limit), Some(remaining), Some(reset)) => {
            let expected = (limit - remaining) / limit * *period as f64;
            (expected - reset as f64).abs() <= SECOND as f64 + expected / 10.0
        }
        _ => true,
    };
    let period = [MINUTE, DAY].into_iter().find(fits);
    let rate = limit.zip(period).map(|(limit, period)| limit / (period / SECOND) as f64);
    let resets_at = reset.filter(|_| rate.is_none()).map(|reset| now + reset);
    MeterReport { limit, remaining, rate, resets_at }
}

/// How long a provider asked us to wait, if it did and made sense.
pub fn retry_delay(headers: &HeaderMap, error: &Value, now: Millis) -> Option<Millis> {
    let in_body =
        || error["details"].as_array()?.iter().find_map(|detail| detail["retryDelay"].as_str());
    // Azure sends a zero beside the real delay.
    let is_wait = |delay: &Millis| *delay > 0;
    let in_ms = header(headers, "retry-after-ms").and_then(amount).map(whole).filter(is_wait);
    in_ms.or_else(|| {
        let reset = error["metadata"]["headers"]["X-RateLimit-Reset"].as_str();
        let texts = [
            header(headers, "retry-after"),
            in_body(),
            header(headers, "x-ratelimit-reset"),
            reset,
        ];
        texts.into_iter().flatten().find_map(|text| span(text, now).filter(is_wait))
    })
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

fn amount(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

fn whole(millis: f64) -> Millis {
    (millis.ceil() as Millis).clamp(0, LONGEST)
}

/// The time from `now` that `text` means: seconds, a span such as `2m3.5s`, or a moment.
fn span(text: &str, now: Millis) -> Option<Millis> {
    let until = |moment: f64| whole(moment - now as f64);
    if let Some(number) = amount(text) {
        return Some(match number {
            1e9..1e10 => until(number * 1e3),
            1e12..1e13 => until(number),
            _ => whole(number * 1e3),
        });
    }
    let http_date = || httpdate::parse_http_date(text).ok()?.duration_since(UNIX_EPOCH).ok();
    with_units(text)
        .map(whole)
        .or_else(|| Some(until(text.parse::<jiff::Timestamp>().ok()?.as_millisecond() as f64)))
        .or_else(|| Some(until(http_date()?.as_millis() as f64)))
}

fn with_units(mut text: &str) -> Option<f64> {
    let mut total = None;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(char::is_alphabetic)?);
        let (unit, rest) =
            rest.split_at(rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()));
        let units = [("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", SECOND), ("ms", 1)];
        let (_, millis) = units.into_iter().find(|(name, _)| *name == unit)?;
        total = Some(total.unwrap_or(0.0) + amount(number)? * millis as f64);
        text = rest;
    }
    total
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// 2026-12-25 00:00:00 UTC.
    const NOW: Millis = 1_798_156_800_000;

    #[test]
    fn spans_and_moments_are_read_in_every_spelling() {
        for (text, expected) in [
            ("2m3.5s", Some(123_500)),
            ("250ms", Some(250)),
            ("12.5ms", Some(13)),
            ("9", Some(9_000)),
            ("23h47m36.648s", Some(85_656_648)),
            ("2026-12-25T00:00:02Z", Some(2_000)),
            ("Fri, 25 Dec 2026 00:00:05 GMT", Some(5_000)),
            ("1798156803000", Some(3_000)),
            ("1798156798", Some(0)),
            ("1e99", Some(LONGEST)),
            ("-1", None),
            ("NaN", None),
            ("", None),
        ] {
            assert_eq!(span(text, NOW), expected, "{text}");
        }
    }

    #[test]
    fn a_delay_in_the_body_counts() {
        let error = json!({"details": [{}, {"retryDelay": "12.25s"}]});
        assert_eq!(retry_delay(&HeaderMap::new(), &error, NOW), Some(12_250));
    }

    #[test]
    fn only_figures_that_fit_a_minute_or_a_day_refill_steadily() {
        assert_eq!(reading(Some(600.0), Some(300.0), Some(30_000), NOW).rate, Some(10.0));
        assert_eq!(reading(Some(8_640.0), Some(0.0), Some(DAY), NOW).rate, Some(0.1));
        let fixed = reading(Some(1_000.0), Some(0.0), Some(HOUR), NOW);
        assert_eq!((fixed.rate, fixed.resets_at), (None, Some(NOW + HOUR)));
    }

    proptest! {
        #[test]
        fn no_text_gives_a_wild_span(text in "[0-9.e+\\-smhé]{0,12}") {
            prop_assert!(span(&text, NOW).is_none_or(|span| (0..=LONGEST).contains(&span)));
        }
    }
}
