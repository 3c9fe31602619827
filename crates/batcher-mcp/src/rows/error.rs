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
    #[error("workbooks are not read; save the sheet as CSV and use that file")]
    Workbook,
    #[error("its format is unknown; use a .txt, .csv, .tsv, .json or .jsonl file")]
    UnknownFormat,
    #[error(transparent)]
    NotText(#[from] NotText),
    #[error("it holds no rows; add some (in a table, below the line that names the columns)")]
    NoRows,
    #[error("there is no column `{name}`, only {columns}; {remedy}")]
    NoColumn { name: String, columns: String, remedy: String },
    #[error("line {line} names the column `{name}` twice; rename one")]
    DuplicateColumn { line: usize, name: String },
    #[error(
        "line {first} and line {second} could each be the header; delete the lines above the \
         real one, or put double quotes around cells that hold `{}`",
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
    #[error("it is not a JSON array; put [ and ] around the rows, or name the file .jsonl")]
    NotAnArray,
    #[error("line {line} holds `{found}`, which is no row; write an object or a string")]
    NotARow { line: usize, found: String },
}

impl Fault {
    pub fn in_file(self, path: &Path) -> RowsError {
        RowsError { path: path.into(), fault: self }
    }

    pub fn no_column(name: &str, columns: &[String]) -> Self {
        const LISTED: usize = 20;
        let quoted = |column: &String| format!("`{}`", excerpt(column, 40));
        let mut listed: Vec<_> = columns.iter().take(LISTED).map(quoted).collect();
        if columns.len() > LISTED {
            listed.push(format!("and {} more", columns.len() - LISTED));
        }
        let mut remedy = match closest(name, columns.iter().map(String::as_str)) {
            Some(column) => format!("did you mean `{}`? If not, add it", excerpt(column, 40)),
            None => "add it".into(),
        };
        if name == PROMPT {
            remedy += ", or build the prompts from other columns with `--template`";
        }
        Self::NoColumn { name: name.into(), columns: listed.join(", "), remedy }
    }
}
