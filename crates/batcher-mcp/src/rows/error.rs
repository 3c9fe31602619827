//! Why a file is refused, and what to do about it.

use std::path::{Path, PathBuf};

use llm_batcher_base::text::{NotText, closest, excerpt};

use super::PROMPT;

#[derive(Debug, thiserror::Error)]
#[error("{}: {fault}", path.display())]
pub struct RowsError {
    path: PathBuf,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("cannot read it: {0}; check the path and its permissions")]
    Unreadable(#[from] std::io::Error),
    #[error("it is over {max_bytes} bytes; split it, or raise `limits.maxFileBytes`")]
    TooLarge { max_bytes: usize },
    #[error(
        "it holds over {most} rows, the most for a job; split it, or raise `limits.maxJobTasks`"
    )]
    TooManyRows { most: usize },
    #[error(
        "by line {line} its rows and columns make too large a table; split it, remove columns, or \
         raise `limits.maxFileBytes`"
    )]
    TooManyCells { line: usize },
    #[error(
        "it unpacks to over {max_bytes} bytes; copy the sheet to a workbook of its own, or raise \
         `limits.maxFileBytes`"
    )]
    UnpacksTooLarge { max_bytes: usize },
    #[error("its rows cannot be kept in a temporary file ({0}); free some space, or set TMPDIR")]
    Spool(std::io::Error),
    #[error(
        "it cannot be read as a workbook ({cause}); remove its password if it has one, or save it \
         again as .xlsx or CSV"
    )]
    BadWorkbook { cause: String },
    #[error("it is not a workbook, whatever its name; save it again as .xlsx, or as CSV")]
    NotAWorkbook,
    #[error(
        "a team's server reads only .xlsx workbooks without a password; save it as one, or as CSV"
    )]
    OnlyXlsx,
    #[error("it is no workbook, and has no sheets; leave out --sheet (`sheet`)")]
    NoWorkbook,
    #[error("there is no sheet `{name}`, only {sheets}; name one of those, or give its number")]
    NoSheet { name: String, sheets: String },
    #[error(
        "its format is unknown; save it as .xlsx or CSV, or use a .txt, .tsv, .json or .jsonl file"
    )]
    UnknownFormat,
    #[error("{0}, or state its encoding with --encoding (`encoding`)")]
    NotText(#[from] NotText),
    #[error("it holds no rows; add some (in a table, below the line that names the columns)")]
    NoRows,
    #[error("there is no column `{name}`, only {columns}; {remedy}")]
    NoColumn { name: String, columns: String, remedy: String },
    #[error("it names the column `{name}` twice or more, so which is meant is unclear; rename one")]
    RepeatedColumn { name: String },
    #[error(
        "line {first} and line {second} could each be the header; delete the lines above the \
         real one, or in a CSV put double quotes around cells that hold `{}`",
        delimiter.escape_default()
    )]
    TwoHeaders { first: usize, second: usize, delimiter: char },
    #[error(
        "line {line} opens a quote that is not closed at the end of its cell; close it, and \
         write each quote inside the cell twice (\"\")"
    )]
    UnclosedQuote { line: usize },
    #[error(
        "line {line} has more cells than the header on line {header} has names; put double \
         quotes around a cell that holds `{}`, or name the extra column",
        delimiter.escape_default()
    )]
    ExtraCells { line: usize, header: usize, delimiter: char },
    #[error("line {line} is not valid JSON ({cause}); correct it")]
    BadJson { line: usize, cause: String },
    #[error("it holds the lists {lists}, so which has the rows is unclear; keep only that one")]
    SeveralLists { lists: String },
    #[error(
        "it holds columns, not rows; write a list of objects, as pandas does with orient=\"records\""
    )]
    ByColumn,
    #[error("line {line} holds `{found}`, which is no row; write an object or a string")]
    NotARow { line: usize, found: String },
}

impl Fault {
    pub fn in_file(self, path: &Path) -> RowsError {
        RowsError { path: path.into(), fault: self }
    }

    /// The first few of some `names`.
    pub fn list(names: &[String]) -> String {
        const LISTED: usize = 20;
        let quoted = |name: &String| format!("`{}`", excerpt(name, 40));
        let more = (names.len() > LISTED).then(|| format!("and {} more", names.len() - LISTED));
        names.iter().take(LISTED).map(quoted).chain(more).collect::<Vec<_>>().join(", ")
    }

    pub fn no_column(name: &str, columns: &[String]) -> Self {
        let mut remedy = match closest(name, columns.iter().map(String::as_str)) {
            Some(column) => format!("did you mean `{}`? If not, add it", excerpt(column, 40)),
            None if name == PROMPT => "add it".into(),
            None => {
                "add it, or use one of those; in a template, `Ticket Text` is `item.ticket_text`"
                    .into()
            }
        };
        if name == PROMPT {
            remedy += ", or build the prompts from other columns with `--template`";
        }
        Self::NoColumn { name: name.into(), columns: Self::list(columns), remedy }
    }
}
