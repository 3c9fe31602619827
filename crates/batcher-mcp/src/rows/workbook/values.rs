//! A workbook's values as text, the way that people would write them.

use std::rc::Rc;

use calamine::{Data, ExcelDateTime, ExcelDateTimeType};

use crate::rows::Cell;

/// Excel's, which hides the noise of binary fractions.
const SIGNIFICANT_DIGITS: usize = 15;
/// From 1900 to 1904, in days: the two years that dates count from.
const EPOCH_GAP: f64 = 1_462.0;
const SECONDS_A_DAY: f64 = 86_400.0;

/// `format` is its number format, if that is known.
pub(super) fn cell(data: Data, format: Option<&str>) -> Cell {
    let number = |text, value: f64, usual: Option<&str>| Cell::Number {
        text,
        with_unit: format
            .filter(|_| usual.is_none())
            .and_then(|it| telling(value, &ssfmt::format_default(value, it).ok()?)),
        bits: value.to_bits(),
        format: format.or(usual).map(String::from),
    };
    match data {
        Data::Empty => Cell::EMPTY,
        Data::String(text) => Cell::Text(text),
        Data::DateTimeIso(text) | Data::DurationIso(text) => match serial_of(&text) {
            Some(days) => {
                let moment = ExcelDateTime::new(days, ExcelDateTimeType::DateTime, false);
                cell(Data::DateTime(moment), format)
            }
            None => Cell::Text(text),
        },
        Data::Error(error) => Cell::Text(error.to_string()),
        Data::Bool(truth) => Cell::Bool(truth),
        Data::Int(whole) => number(spell_number(whole as f64, format), whole as f64, None),
        Data::Float(value) => number(spell_number(value, format), value, None),
        Data::DateTime(moment) => {
            let (text, usual) = spell_moment(moment);
            // What is written back counts from 1900.
            let as_1900 = ExcelDateTime::new(moment.as_f64(), ExcelDateTimeType::DateTime, false);
            let is_1904 = moment.is_datetime()
                && moment.as_f64() >= 1.0
                && as_1900.to_ymd_hms_milli() != moment.to_ymd_hms_milli();
            number(text, moment.as_f64() + if is_1904 { EPOCH_GAP } else { 0.0 }, Some(usual))
        }
    }
}

/// How a number looks, in a workbook whose reader does not say.
#[derive(Clone)]
pub(super) enum Look {
    Format(Rc<str>),
    Shown(Rc<str>),
}

impl Look {
    pub fn apply(&self, plain: &mut Cell) {
        // Dates have a format already.
        let Cell::Number { bits, with_unit, format: None, .. } = plain else { return };
        let value = f64::from_bits(*bits);
        let is_part_of_number =
            |c: char| c.is_ascii_digit() || c.is_whitespace() || ".,'’+-−E#".contains(c);
        match self {
            Self::Format(code) => *plain = cell(Data::Float(value), Some(code)),
            // Its separators are those of its writer's country, and `###` is a column that was too narrow.
            Self::Shown(shown)
                if !is_code(value, shown) && shown.chars().all(is_part_of_number) => {}
            Self::Shown(shown) => *with_unit = telling(value, shown),
        }
    }
}

/// The days that a date stands for, or a time of day as OpenDocument writes it: `PT09H30M00S`.
fn serial_of(iso: &str) -> Option<f64> {
    let clock = |time: &str| time.trim_end_matches('S').replace(['H', 'M'], ":");
    let text = iso.strip_prefix("PT").map_or(iso.into(), clock);
    Some(rust_xlsxwriter::ExcelDateTime::parse_from_str(&text).ok()?.to_excel())
}

/// In full and without a needless `.0`. A format of only zeros, as for postcodes, adds leading ones.
fn spell_number(value: f64, format: Option<&str>) -> String {
    let rounded: f64 = format!("{value:.*e}", SIGNIFICANT_DIGITS - 1).parse().unwrap_or(value);
    let width = format.filter(|format| format.bytes().all(|byte| byte == b'0')).map_or(0, str::len);
    if value.fract() == 0.0 { format!("{value:0width$}") } else { rounded.to_string() }
}

/// How a number is `shown`, if that says more than its `value`: a currency, a per cent sign, or a telephone number's start.
fn telling(value: f64, shown: &str) -> Option<String> {
    let bare = shown.trim_matches([' ', '(', ')', '-']).replace(',', "");
    // Some formats tell a negative number only by its colour.
    let sign = if value < 0.0 && !shown.contains(['-', '(']) { "-" } else { "" };
    (is_code(value, shown) || !bare.is_empty() && bare.parse::<f64>().is_err())
        .then(|| format!("{sign}{}", shown.trim()))
}

fn is_code(value: f64, shown: &str) -> bool {
    let has_prefix = matches!(shown.trim().as_bytes(), [b'+', ..] | [b'0', b'0'..=b'9', ..]);
    has_prefix && value.fract() == 0.0 && !shown.contains(['.', ','])
}

/// As ISO 8601 has it, and the format that shows the same in a workbook.
fn spell_moment(moment: ExcelDateTime) -> (String, &'static str) {
    let seconds = (moment.as_f64() * SECONDS_A_DAY).round() as i64;
    if moment.is_duration() || moment.as_f64() < 1.0 {
        let (sign, whole) = (if seconds < 0 { "-" } else { "" }, seconds.unsigned_abs());
        return (
            format!("{sign}{:02}:{:02}:{:02}", whole / 3_600, whole / 60 % 60, whole % 60),
            if moment.is_duration() { "[hh]:mm:ss" } else { "hh:mm:ss" },
        );
    }
    match moment.to_ymd_hms_milli() {
        (year, month, day, 0, 0, 0, _) => (format!("{year:04}-{month:02}-{day:02}"), "yyyy-mm-dd"),
        (year, month, day, hour, minute, second, _) => (
            format!("{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}"),
            "yyyy-mm-dd hh:mm:ss",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_workbooks_dates_read_alike_and_count_from_1900() {
        let from_1904 = ExcelDateTime::new(44_620.0, ExcelDateTimeType::DateTime, true);
        for (data, expected, days) in [
            (Data::DateTime(from_1904), "2026-03-01", 46_082.0),
            (Data::DateTimeIso("2026-03-01T12:00:00".into()), "2026-03-01T12:00:00", 46_082.5),
            (Data::DurationIso("PT06H00M00S".into()), "06:00:00", 0.25),
        ] {
            let Cell::Number { text, bits, .. } = cell(data, None) else { panic!("{expected}") };
            assert_eq!((text.as_str(), f64::from_bits(bits)), (expected, days));
        }
    }

    #[test]
    fn only_a_unit_or_a_codes_start_replaces_a_number() {
        for (value, shown, seen) in [
            (0.125, "0,125", "0.125"),
            (1_234_567.0, "1.234.567", "1234567"),
            (0.004, "+0.00", "0.004"),
            (123_456.0, "###", "123456"),
            (2_134.0, "02134", "02134"),
            (0.125, "12,5 %", "12,5 %"),
        ] {
            let mut number = cell(Data::Float(value), None);
            Look::Shown(shown.into()).apply(&mut number);
            assert_eq!(number.into_seen().text(), seen);
        }
    }
}
