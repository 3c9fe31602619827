//! Templates that were meant to use a row, and do not.

use llm_batcher_core::internal::ItemUse;

use crate::rows::snake_case;

/// What is wrong with a template that never reads its item, whose rows have these `columns`.
pub fn unused_item(source: &str, uses: &ItemUse, columns: &[String]) -> Option<String> {
    (uses.fields.is_empty() && !uses.is_whole).then(|| {
        let meant = in_braces(source).find_map(|name| column(name, columns));
        let example = meant.or(columns.first()).map_or("text", String::as_str);
        format!(
            "the template never uses the row, so every row gets the same prompt. Write a column as {}",
            spelling(example)
        )
    })
}

/// What is wrong with a template that names one of the `columns` in single braces, as Python would.
pub fn single_braces(source: &str, columns: &[String]) -> Option<String> {
    let is_single = |name: &&str| !source.contains(&format!("{{{{{name}}}"));
    let (name, meant) =
        in_braces(source).filter(is_single).find_map(|it| Some((it, column(it, columns)?)))?;
    Some(format!(
        "the template's {{{name}}} is sent as it stands. For that column, write {}",
        spelling(meant)
    ))
}

/// What stands between each innermost pair of braces.
fn in_braces(source: &str) -> impl Iterator<Item = &str> {
    source.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
}

fn column<'a>(name: &str, columns: &'a [String]) -> Option<&'a String> {
    let name = snake_case(name.trim().trim_start_matches("item.").trim_start_matches("row."));
    columns.iter().find(|column| snake_case(column) == name)
}

fn spelling(column: &str) -> String {
    let name = snake_case(column);
    let is_word = !name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_word { format!("{{{{ item.{name} }}}}") } else { format!("{{{{ item[{column:?}] }}}}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_column_that_was_meant_is_shown_in_its_right_spelling() {
        let columns = ["id", "Ticket Text", "Why?"].map(String::from);
        for (source, right) in [
            ("Classify: {ticket text}", "{{ item.ticket_text }}"),
            ("{{ Ticket_Text }}", "{{ item.ticket_text }}"),
            ("${Why?}", "{{ item[\"Why?\"] }}"),
            ("Classify it", "{{ item.id }}"),
        ] {
            assert!(unused_item(source, &ItemUse::default(), &columns).unwrap().ends_with(right));
        }
        assert!(single_braces("{{ item.id }}: {Why?}", &columns).unwrap().contains("{Why?}"));
        assert_eq!(single_braces("{{ item.id }} {{item.id}} as {\"a\": 1}", &columns), None);
    }
}
