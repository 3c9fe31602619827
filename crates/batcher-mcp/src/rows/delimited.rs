//! Tables of comma-, semicolon- or tab-separated text.

use std::collections::HashSet;

use llm_batcher_base::text::excerpt;

use super::records::{Record, Records};
use super::{Contents, Fault, Row, SizeLimit, header, snake_case};

pub(super) fn parse(
    text: &str,
    wanted: &[String],
    mut limit: SizeLimit,
) -> Result<Contents, Fault> {
    let layout = header::locate(text, wanted)?;
    let mut records = Records::new(text, layout.delimiter)
        .skip_while(|record| record.as_ref().is_ok_and(|record| record.line < layout.header_line));
    let header = records.next().ok_or(Fault::NoRows)??;
    // Exports that were joined end to end repeat their header.
    let may_repeat = layout.delimiter.is_some() && header.extent() > 1;
    let records = records
        .filter(|record| !(may_repeat && record.as_ref().is_ok_and(|r| r.cells == header.cells)))
        .take(limit.most_rows.saturating_add(1))
        .collect::<Result<Vec<_>, _>>()?;
    if let Some(delimiter) = layout.delimiter
        && let Some(record) = first_overfull(&header, &records)
    {
        return Err(Fault::ExtraCells { line: record.line, header: header.line, delimiter });
    }
    let columns = name_columns(&header, &records)?;
    let rows = records.into_iter().map(|record| {
        let cell = |position: usize| record.cells.get(position).map_or("", |cell| cell).into();
        let cells = columns.iter().map(|(position, name)| (name.clone(), cell(*position)));
        limit.admit(Row { line: record.line, cells: cells.collect() })
    });
    let rows = rows.collect::<Result<_, _>>()?;
    Ok((columns.into_iter().map(|(_, name)| name).collect(), rows))
}

/// The first record that an unquoted delimiter may have pushed to the right. An extra cell shows
/// that even when it is empty, unless every record has it.
fn first_overfull<'a>(header: &Record, records: &'a [Record]) -> Option<&'a Record<'a>> {
    let width = records.iter().map(|record| record.cells.len()).min()?.max(header.cells.len());
    let named = header.extent();
    records.iter().find(|record| record.extent() > named || record.cells.len() > width)
}

/// The position and name of each column in use. One without a name, such as the index that
/// pandas writes, is named by its position.
fn name_columns(header: &Record, records: &[Record]) -> Result<Vec<(usize, String)>, Fault> {
    let mut in_use = vec![false; header.extent()];
    for (position, _) in records.iter().chain([header]).flat_map(Record::filled) {
        in_use[position] = true;
    }
    let (mut columns, mut seen) = (Vec::new(), HashSet::new());
    for position in (0..in_use.len()).filter(|position| in_use[*position]) {
        let name = match header.cells[position].trim() {
            "" => format!("column {}", position + 1),
            name => name.into(),
        };
        if !seen.insert(snake_case(&name)) {
            let name = excerpt(&name, 40).into();
            return Err(Fault::DuplicateColumn { line: header.line, name });
        }
        columns.push((position, name));
    }
    Ok(columns)
}
