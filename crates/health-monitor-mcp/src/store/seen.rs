//! Remembers every event ID exactly. A batcher numbers its events, so its IDs merge into one row.

use std::collections::{BTreeMap, BTreeSet};

use llm_batcher_store::{Result, Sql, values};

/// Stands for the number of an ID that has none. It is next to no real number, so it never merges.
const UNNUMBERED: i64 = -2;

/// By its source and lowest number, the highest number of each range.
type Ranges = BTreeMap<(String, i64), i64>;

/// The ranges that some IDs could fall in or join.
pub struct Seen {
    stored: Ranges,
    ranges: Ranges,
}

impl Seen {
    pub fn around<'a>(sql: Sql<'_>, ids: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut spans = BTreeMap::new();
        for (source, number) in ids.map(split) {
            let (least, most) = spans.entry(source).or_insert((number, number));
            (*least, *most) = (number.min(*least), number.max(*most));
        }
        let stored = sql.query_set(
            "WITH wanted (name, low_end, high_end) AS ($rows) SELECT source, low, high
             FROM wanted CROSS JOIN seen WHERE source = name AND low <= high_end AND high >= low_end",
            &[],
            spans.into_iter().map(|(source, (least, most))| values![source, least - 1, most + 1]),
            |row| ((row.take(), row.take()), row.take()),
        )?;
        let stored = Ranges::from_iter(stored);
        Ok(Self { ranges: stored.clone(), stored })
    }

    /// Remembers one of the IDs, and says whether it was new.
    pub fn insert(&mut self, id: &str) -> bool {
        let (source, number) = split(id);
        let key = |number: i64| (source.to_owned(), number);
        let low = match self.ranges.range(key(UNNUMBERED)..=key(number)).next_back() {
            Some((_, high)) if *high >= number => return false,
            Some(((_, low), high)) if high + 1 == number => *low,
            _ => number,
        };
        let high = self.ranges.remove(&key(number + 1)).unwrap_or(number);
        self.ranges.insert(key(low), high);
        true
    }

    pub fn save(self, sql: Sql<'_>) -> Result<()> {
        let [before, after] = [&self.stored, &self.ranges].map(BTreeSet::from_iter);
        for ((source, low), _) in before.difference(&after) {
            sql.execute("DELETE FROM seen WHERE source = ?1 AND low = ?2", &values![source, *low])?;
        }
        let new =
            after.difference(&before).map(|((source, low), high)| values![source, *low, **high]);
        sql.execute_set("INSERT INTO seen (source, low, high) $rows", new)
    }
}

/// Reads `SOURCE:N`, with `N` in its one plain spelling: `s:01` is another ID than `s:1`.
fn split(id: &str) -> (&str, i64) {
    let numbered = id.rsplit_once(':').and_then(|(source, digits)| {
        let number: i64 = digits.parse().ok()?;
        ((0..i64::MAX).contains(&number) && number.to_string() == digits)
            .then_some((source, number))
    });
    numbered.unwrap_or((id, UNNUMBERED))
}
