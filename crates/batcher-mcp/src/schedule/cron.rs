//! Cron expressions in a time zone. Where dialects differ, this reads them as node-cron does.

use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use llm_batcher_base::text::excerpt;
use llm_batcher_base::time::{MINUTE, Millis, SECOND};

struct Field {
    name: &'static str,
    first: usize,
    last: usize,
    /// Words for the values, from the first on.
    words: &'static [&'static str],
}

const MONTHS: [&str; 12] =
    ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"];
const WEEKDAYS: [&str; 7] = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];
const FIELDS: [Field; 6] = [
    Field { name: "second", first: 0, last: 59, words: &[] },
    Field { name: "minute", first: 0, last: 59, words: &[] },
    Field { name: "hour", first: 0, last: 23, words: &[] },
    Field { name: "day of the month", first: 1, last: 31, words: &[] },
    Field { name: "month", first: 1, last: 12, words: &MONTHS },
    Field { name: "day of the week", first: 0, last: 6, words: &WEEKDAYS },
];

#[derive(Debug, Clone)]
pub struct Cron {
    pattern: croner::Cron,
    pub zone: TimeZone,
}

impl Cron {
    pub fn parse(expression: &str, zone: TimeZone) -> Result<Self, String> {
        let mut fields: Vec<&str> = expression.split_whitespace().collect();
        if fields.len() == 5 {
            fields.insert(0, "0");
        }
        let pattern = match fields[..] {
            [nickname] if nickname.starts_with('@') => parse(nickname),
            [_, _, _, _, _, _] => {
                let fields = fields.iter().enumerate().map(|(at, text)| checked(at, text));
                parse(&fields.collect::<Result<Vec<_>, _>>()?.join(" "))
            }
            _ => None,
        };
        let pattern = pattern.ok_or(
            "write five fields (minute, hour, day of the month, month, day of the week), such as \
             \"0 9 * * 1-5\"; or six, with seconds first",
        )?;
        Ok(Self { pattern, zone })
    }

    /// The first time later than `after`.
    pub fn next(&self, after: Millis) -> Option<Millis> {
        let start = Timestamp::from_millisecond(after - after.rem_euclid(SECOND)).ok()?;
        let next =
            self.pattern.find_next_occurrence(&start.to_zoned_datetime(self.zone.clone()), false);
        Some(next.ok()?.timestamp().as_millisecond()).filter(|next| *next > after)
    }

    /// The last time later than `after`, up to and including `until`.
    pub fn latest(&self, after: Millis, until: Millis) -> Option<Millis> {
        // Only ever searching forwards keeps one account of clock changes. Trying the last minute
        // first spares a frequent schedule the walk through all that it missed.
        [after.max(until - MINUTE), after].into_iter().find_map(|start| {
            let times = std::iter::successors(self.next(start), |at| self.next(*at));
            times.take_while(|at| *at <= until).last()
        })
    }
}

/// The zone of that name, or else the machine's.
pub fn zone(name: Option<&str>) -> Result<TimeZone, String> {
    let Some(name) = name else { return Ok(TimeZone::try_system().unwrap_or(TimeZone::UTC)) };
    TimeZone::get(name).map_err(|_| {
        format!("`{}` is not known; write a name such as Europe/Berlin or UTC", excerpt(name, 60))
    })
}

/// A moment as RFC 3339 writes it, to the second.
pub fn timestamp(at: Millis, zone: &TimeZone) -> String {
    let at = Timestamp::from_millisecond(at - at.rem_euclid(SECOND)).unwrap_or_default();
    at.display_with_offset(zone.to_offset(at)).to_string()
}

fn parse(expression: &str) -> Option<croner::Cron> {
    let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
    parser.dom_and_dow(true).sloppy_ranges(true).build().parse(expression).ok()
}

/// One field as croner takes it. It is tried by itself, since croner's errors name no field.
fn checked(at: usize, text: &str) -> Result<String, String> {
    let field = &FIELDS[at];
    let parts = text.split(',').map(|part| field.unwrap_range(part).unwrap_or(part.into()));
    let plain = parts.collect::<Vec<_>>().join(",");
    let mut alone = ["*"; 6];
    alone[at] = &plain;
    if parse(&alone.join(" ")).is_some() {
        return Ok(plain);
    }
    let Field { name, first, last, .. } = field;
    Err(format!(
        "`{}` is no {name}; write {first} to {last}, *, a list, a range or a step such as */2",
        excerpt(text, 60)
    ))
}

impl Field {
    /// The values of a range that passes the field's end, such as the hours `22-2`.
    fn unwrap_range(&self, part: &str) -> Option<String> {
        let (range, step) = part.split_once('/').unwrap_or((part, "1"));
        let (from, to) = range.split_once('-')?;
        let (from, to) = (self.value(from)?, self.value(to)?);
        let step = step.parse().ok().filter(|step| *step > 0 && from > to)?;
        let values = (from..=self.last).chain(self.first..=to).step_by(step);
        Some(values.map(|value| value.to_string()).collect::<Vec<_>>().join(","))
    }

    fn value(&self, text: &str) -> Option<usize> {
        let word = self.words.iter().position(|word| word.eq_ignore_ascii_case(text));
        let value = word.map(|at| self.first + at).or_else(|| text.parse().ok());
        value.filter(|value| (self.first..=self.last).contains(value))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn at(time: &str) -> Millis {
        time.parse::<Timestamp>().unwrap().as_millisecond()
    }

    pub fn berlin(expression: &str) -> Cron {
        Cron::parse(expression, zone(Some("Europe/Berlin")).unwrap()).unwrap()
    }

    fn runs<const N: usize>(expression: &str, after: &str) -> [String; N] {
        let (cron, mut time) = (berlin(expression), at(after));
        std::array::from_fn(|_| {
            time = cron.next(time).unwrap();
            timestamp(time, &cron.zone)
        })
    }

    const FRIDAY: &str = "2026-12-25T09:00:00.250+01:00";

    #[test]
    fn weekdays_count_from_sunday_as_0_or_7() {
        assert_eq!(runs("0 8 * * 1-5", FRIDAY), ["2026-12-28T08:00:00+01:00"]);
        for sunday in ["0 8 * * 0", "0 8 * * 7", "0 8 * * sun"] {
            assert_eq!(runs(sunday, FRIDAY), ["2026-12-27T08:00:00+01:00"]);
        }
    }

    #[test]
    fn five_fields_start_with_minutes_and_six_with_seconds() {
        let daily = ["2026-12-26T04:15:00+01:00", "2026-12-27T04:15:00+01:00"];
        assert_eq!(runs("15 4 * * *", FRIDAY), daily);
        assert_eq!(runs("15 4 * * * *", FRIDAY), ["2026-12-25T09:04:15+01:00"]);
        assert_eq!(runs("@daily", FRIDAY), ["2026-12-26T00:00:00+01:00"]);
    }

    #[test]
    fn ranges_wrap_and_both_day_fields_must_match() {
        let night = ["2026-12-25T22:00:00+01:00", "2026-12-26T00:00:00+01:00"];
        assert_eq!(runs("0 22-2/2 * * *", FRIDAY), night);
        let days = runs("0 8 * * SAT-MON", FRIDAY).map(|run| run[8..10].to_owned());
        assert_eq!(days, ["26", "27", "28", "02"]);
        assert_eq!(runs("0 8 13 * 5", FRIDAY), ["2027-08-13T08:00:00+02:00"]);
    }

    #[test]
    fn a_bad_expression_is_refused_with_its_field() {
        for (expression, words) in [
            ("0 25 * * *", "`25` is no hour; write 0 to 23"),
            ("61 * * * * *", "is no second"),
            ("*/0 * * * *", "is no minute"),
            ("0 9 * * 8", "is no day of the week"),
            ("0 9 * é *", "is no month"),
            ("0 9 * *", "five fields"),
            ("@reboot", "five fields"),
            ("", "five fields"),
        ] {
            let problem = Cron::parse(expression, TimeZone::UTC).unwrap_err();
            assert!(problem.contains(words), "{expression}: {problem}");
        }
    }

    proptest::proptest! {
        #[test]
        fn any_expression_is_read_or_refused_without_a_panic(
            fields in proptest::collection::vec("\\*|[0-9*/,#LW?é+-]{1,4}", 5..7),
        ) {
            let _ = Cron::parse(&fields.join(" "), TimeZone::UTC);
        }
    }
}
