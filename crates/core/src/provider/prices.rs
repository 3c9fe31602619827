//! Prices and context sizes of the main models. `scripts/update-prices.py` writes the table.

use llm_batcher_base::config::{Price, PriceStep};
use llm_batcher_base::time::{DAY, Millis};

const TABLE: &str = include_str!("prices.tsv");

const HOSTS: [(&str, &str); 7] = [
    ("api.anthropic.com", "anthropic"),
    ("api.deepseek.com", "deepseek"),
    ("api.groq.com", "groq"),
    ("api.mistral.ai", "mistral"),
    ("api.openai.com", "openai"),
    ("api.x.ai", "x-ai"),
    ("generativelanguage.googleapis.com", "google"),
];

#[derive(Debug, Clone, PartialEq)]
pub struct Listing {
    /// Of those that hold at a time, the last counts.
    prices: Vec<(When, Price)>,
    pub context_tokens: Option<u32>,
    /// OpenAI does not sell it at the flex tier. For other vendors the table does not say.
    pub lacks_flex: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum When {
    Always,
    From(Millis),
    /// From one time of the day in UTC to another, Monday to Friday.
    Weekdays(Millis, Millis),
}

impl Listing {
    pub fn price_at(&self, time: Millis) -> Option<Price> {
        let holds = |when: When| match when {
            When::Always => true,
            When::From(start) => start <= time,
            When::Weekdays(start, end) => {
                // Day 0 was a Thursday.
                let days_since_monday = (time / DAY + 3) % 7;
                days_since_monday < 5 && (start..end).contains(&(time % DAY))
            }
        };
        self.prices.iter().rfind(|(when, _)| holds(*when)).map(|(_, price)| *price)
    }
}

/// What the table says of `model` at `host`. A near miss is no match: `gpt-5-pro` is not `gpt-5`.
pub fn look_up(host: &str, model: &str) -> Option<Listing> {
    let known = HOSTS.into_iter().find(|(known, _)| *known == host).map(|(_, vendor)| vendor);
    let short = plain(model.rsplit('/').next().unwrap_or(model));
    let vendor = known.or_else(|| sole_seller(&short))?;
    let rows = TABLE
        .lines()
        .filter_map(|line| line.strip_prefix(vendor)?.strip_prefix('\t')?.split_once('\t'));
    let names = [plain(model), short.clone(), undated(&short).to_owned()];
    // A model's own name comes first in its row, and before another's alias.
    let find = |name: &String, most: usize| {
        rows.clone().find(|(ids, _)| ids.split(' ').take(most).any(|id| plain(id) == *name))
    };
    let (ids, _) =
        names.iter().find_map(|name| find(name, 1).or_else(|| find(name, usize::MAX)))?;
    let own: Vec<_> =
        rows.filter(|(other, _)| *other == ids).filter_map(|(_, it)| row(it)).collect();
    let first = own.first()?;
    Some(Listing {
        prices: own.iter().map(|row| (row.when, row.price)).collect(),
        context_tokens: first.context_tokens,
        lacks_flex: vendor == "openai" && !first.has_flex,
    })
}

/// Behind a gateway, a closed model still has its maker's price. An open one could be anybody's.
fn sole_seller(model: &str) -> Option<&'static str> {
    let makers = [
        ("gpt-", "openai"),
        ("o1", "openai"),
        ("o3", "openai"),
        ("o4", "openai"),
        ("text-embedding-3", "openai"),
        ("text-embedding-ada", "openai"),
        ("claude-", "anthropic"),
        ("gemini-", "google"),
        ("grok-", "x-ai"),
    ];
    let maker = makers.into_iter().find(|(prefix, _)| model.starts_with(prefix));
    maker.filter(|_| !model.starts_with("gpt-oss")).map(|(_, vendor)| vendor)
}

fn plain(model: &str) -> String {
    model.trim_end_matches("-latest").to_lowercase().replace('.', "-")
}

/// Without a snapshot's date, as in `-20251001` or `-2024-07-18`.
fn undated(model: &str) -> &str {
    let is_date = |date: &str| {
        matches!(date.len(), 6 | 8) && date.bytes().all(|b| b.is_ascii_digit() || b == b'-')
    };
    model.rsplit_once("-20").filter(|(_, date)| is_date(date)).map_or(model, |(name, _)| name)
}

struct Row {
    when: When,
    has_flex: bool,
    context_tokens: Option<u32>,
    price: Price,
}

fn row(text: &str) -> Option<Row> {
    let mut cells = text.split('\t');
    let (when, flex) = (cells.next()?, cells.next()?);
    let moment = |text: String| text.parse::<jiff::Timestamp>().ok().map(|it| it.as_millisecond());
    let time_of_day = |time: &str| moment(format!("1970-01-01T{time}:00Z"));
    let when = match when.split_once(' ') {
        None => When::Always,
        Some(("from", date)) => When::From(moment(format!("{date}T00:00:00Z"))?),
        Some((_, hours)) => {
            let (start, end) = hours.split_once('-')?;
            When::Weekdays(time_of_day(start)?, time_of_day(end)?)
        }
    };
    let mut figure = || cells.next()?.parse::<f64>().ok();
    let context_tokens = figure().map(|tokens| tokens as u32);
    let price = Price {
        input: figure()?,
        cached_input: figure(),
        cache_write: figure(),
        output: figure()?,
        step: match [figure(), figure(), figure()] {
            [Some(tokens), Some(input), Some(output)] => {
                Some(PriceStep { above_tokens: tokens as u32, input, output })
            }
            _ => None,
        },
        priority: figure(),
        searches: figure(),
    };
    Some(Row { when, has_flex: !flex.is_empty(), context_tokens, price })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshots_and_gateways_find_their_model() {
        let haiku = look_up("api.anthropic.com", "claude-haiku-4-5").unwrap();
        assert_eq!(look_up("127.0.0.1", "claude-haiku-4-5-20251001"), Some(haiku.clone()));
        assert_eq!(look_up("openrouter.ai", "anthropic/claude-haiku-4.5"), Some(haiku));
        assert_eq!(
            look_up("gateway", "gpt-5.4-mini-2026-03-17"),
            look_up("api.openai.com", "gpt-5.4-mini")
        );
    }

    #[test]
    fn an_unlisted_or_self_hosted_model_has_no_price() {
        for model in ["gpt-5-unheard-of", "gpt-oss-20b", "llama-3.3-70b-versatile", ""] {
            assert_eq!(look_up("localhost", model), None, "{model}");
        }
    }

    #[test]
    fn an_alias_has_the_price_of_its_model() {
        for (alias, model) in
            [("gpt-5.6", "gpt-5.6-sol"), ("gemini-flash-latest", "gemini-3.8-flash")]
        {
            assert_eq!(look_up("gateway", alias).unwrap(), look_up("gateway", model).unwrap());
        }
    }

    #[test]
    fn a_price_follows_the_date_and_the_hour() {
        let input = |host, model, time: &str| {
            let time = time.parse::<jiff::Timestamp>().unwrap().as_millisecond();
            look_up(host, model).unwrap().price_at(time).unwrap().input
        };
        let gemini = |time: &str| input("gateway", "gemini-3.8-flash", time);
        assert_eq!(["2026-12-31T23:59:59Z", "2027-01-01T00:00:00Z"].map(gemini), [0.75, 1.5]);
        let deepseek = |time: &str| input("api.deepseek.com", "deepseek-flash", time);
        assert_eq!(["2027-01-05T09:59:59Z", "2027-01-05T10:00:00Z"].map(deepseek), [0.3, 0.15]);
        let friday_to_monday =
            ["08", "09", "10", "11"].map(|day| format!("2027-01-{day}T09:00:00Z"));
        assert_eq!(friday_to_monday.each_ref().map(|it| deepseek(it)), [0.3, 0.15, 0.15, 0.3]);
    }

    #[test]
    fn every_row_can_be_read() {
        for line in TABLE.lines().filter(|line| !line.starts_with('#')) {
            assert!(line.splitn(3, '\t').nth(2).and_then(row).is_some(), "{line}");
        }
    }
}
