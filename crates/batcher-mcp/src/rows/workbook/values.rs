//! A workbook's values as text, the way that people would write them.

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
        bits: value.to_bits(),
        format: format.or(usual).map(String::from),
    };
    match data {
        Data::Empty => Cell::EMPTY,
        Data::String(text) | Data::DateTimeIso(text) | Data::DurationIso(text) => Cell::Text(text),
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

/// In full and without a needless `.0`. A format of only zeros, as for postcodes, adds leading ones.
fn spell_number(value: f64, format: Option<&str>) -> String {
    let rounded: f64 = format!("{value:.*e}", SIGNIFICANT_DIGITS - 1).parse().unwrap_or(value);
    let width = format.filter(|format| format.bytes().all(|byte| byte == b'0')).map_or(0, str::len);
    if value.fract() == 0.0 { format!("{value:0width$}") } else { rounded.to_string() }
}

/// As ISO 8601 has it, and the format that shows the same in a workbook.
fn spell_moment(moment: ExcelDateTime) -> (String, &'static str) {
    let seconds = (moment.as_f64() * SECONDS_A_DAY).round() as i64;
    if moment.is_duration() || moment.as_f64() < 1.0 {
        let (sign, whole) = (if seconds < 0 { "-" } else { "" }, seconds.unsigned_abs());
        return (
            format!("{sign}{:02}:{:02}:{:02}", whole / 3_600, whole / 60 % 60, whole % 60),
            "[hh]:mm:ss",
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
