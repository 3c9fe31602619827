//! Prices and context sizes of the main models. `scripts/update-prices.py` writes the table.

use llm_batcher_base::config::Price;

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

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Listing {
    pub price: Price,
    pub context_tokens: Option<u32>,
}

/// What the table says of `model` at `host`. A near miss is no match: `gpt-5-pro` is not `gpt-5`.
pub fn look_up(host: &str, model: &str) -> Option<Listing> {
    let known = HOSTS.into_iter().find(|(known, _)| *known == host).map(|(_, vendor)| vendor);
    let short = plain(model.rsplit('/').next().unwrap_or(model));
    let vendor = known.or_else(|| sole_seller(&short))?;
    let names = [plain(model), short.clone(), undated(&short).to_owned()];
    names.iter().find_map(|name| {
        let mut rows = TABLE
            .lines()
            .filter_map(|line| line.strip_prefix(vendor)?.strip_prefix('\t')?.split_once('\t'));
        listing(rows.find(|(id, _)| plain(id) == *name)?.1)
    })
}

/// Behind a gateway, a closed model still has its maker's price. An open one could be anybody's.
fn sole_seller(model: &str) -> Option<&'static str> {
    let makers = [
        ("gpt-", "openai"),
        ("o1", "openai"),
        ("o3", "openai"),
        ("o4", "openai"),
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

fn listing(figures: &str) -> Option<Listing> {
    let mut figures = figures.split('\t').map(|figure| figure.parse::<f64>().ok());
    let [context, input, cached_input, cache_write, output] =
        std::array::from_fn(|_| figures.next().flatten());
    let price = Price { input: input?, cached_input, cache_write, output: output? };
    Some(Listing { price, context_tokens: context.map(|tokens| tokens as u32) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshots_and_gateways_find_their_model() {
        let haiku = look_up("api.anthropic.com", "claude-haiku-4-5").unwrap();
        assert_eq!(look_up("127.0.0.1", "claude-haiku-4-5-20251001"), Some(haiku));
        assert_eq!(look_up("openrouter.ai", "anthropic/claude-haiku-4.5"), Some(haiku));
        assert_eq!(
            look_up("gateway", "gpt-5-mini-2025-08-07"),
            look_up("api.openai.com", "gpt-5-mini")
        );
    }

    #[test]
    fn an_unlisted_or_self_hosted_model_has_no_price() {
        for model in ["gpt-5-unheard-of", "gpt-oss-20b", "llama-3.3-70b-versatile", ""] {
            assert_eq!(look_up("localhost", model), None, "{model}");
        }
    }

    #[test]
    fn every_row_can_be_read() {
        for row in TABLE.lines().filter(|line| !line.starts_with('#')) {
            assert!(row.splitn(3, '\t').nth(2).and_then(listing).is_some(), "{row}");
        }
    }
}
