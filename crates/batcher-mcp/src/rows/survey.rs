//! The second and third header rows of survey exports, which must not be taken for people.

use super::records::Record;

/// What SurveyMonkey writes under a question that has a single column.
const KINDS_OF_ANSWER: [&str; 2] = ["Response", "Open-Ended Response"];
/// Fewer rows than this do not show what a column holds.
const LEAST_ROWS: usize = 2;

/// How many of the `rows` below the `header` surely belong to it.
pub(super) fn extra_header_rows(header: &Record, rows: &[Record]) -> usize {
    // Qualtrics: the questions' text, and then their IDs for importing.
    let is_ids = |row: &Record| {
        let mut cells = row.filled().peekable();
        cells.peek().is_some() && cells.all(|(_, cell)| cell.starts_with("{\"ImportId\""))
    };
    if let Some(at) = rows.iter().take(2).position(is_ids) {
        return at + 1;
    }
    let Some(first) = rows.first() else { return 0 };
    // The same without the IDs: `Start Date` under `StartDate`.
    let letters = |text: &str| text.replace(|c: char| !c.is_alphabetic(), "").to_lowercase();
    let respells = |(position, cell): &(usize, &str)| {
        letters(cell).len() > 3 && letters(cell) == letters(header.text(*position))
    };
    let is_qualtrics = first.filled().filter(respells).count() >= 2;
    // It has nothing under the respondent's ID.
    let is_survey_monkey = first.text(0).is_empty()
        && !header.text(0).is_empty()
        && (first.filled().any(|(_, cell)| KINDS_OF_ANSWER.contains(&cell))
            || ["respondentid", "collectorid"] == [0, 1].map(|at| letters(header.text(at))));
    usize::from(is_qualtrics || is_survey_monkey)
}

/// A warning if the first of the `rows` may be part of a header that was taken to have `header_rows`:
/// where all the others have numbers or dates, it has none.
pub(super) fn doubt(rows: &[Record], header_rows: usize) -> Option<String> {
    let is_figure = |cell: &str| {
        cell.contains(|c: char| c.is_ascii_digit())
            && cell.chars().all(|c| c.is_ascii_digit() || " .,:/+-TZ%$".contains(c))
    };
    let (first, others) = rows.split_first().filter(|(_, others)| others.len() >= LEAST_ROWS)?;
    let holds_figures = |position: &usize| others.iter().all(|row| is_figure(row.text(*position)));
    let firsts: Vec<&str> =
        (0..others[0].extent()).filter(holds_figures).map(|at| first.text(at)).collect();
    (!firsts.is_empty() && !firsts.into_iter().any(is_figure)).then(|| {
        format!(
            "line {} is taken for a row, but may be a second header, as it lacks the numbers or dates of \
             the rows below. If so, give --header-rows {} (`header_rows`); {header_rows} silences this",
            first.line,
            header_rows + 1
        )
    })
}
