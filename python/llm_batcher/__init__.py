"""Asks a language model about each row of a frame or a list, in few requests.

    out = llm_batcher.run(df, template="{{ item.text }}", choices=["bug", "idea"])

The work is done by `batcher-mcp run`, which is installed with this package.
"""

import json
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from . import _program, _tables
from ._program import BatcherError

__all__ = ["BatcherError", "last_summary", "run"]

Frame = TypeVar("Frame", bound=_tables.Frame)
Rows = Sequence[str] | Sequence[Mapping[str, Any]]

_last: dict[str, Any] = {}


@overload
def run(rows: Any, /, *, dry_run: Literal[True], **options: Any) -> dict[str, Any]: ...
@overload
def run(rows: Rows, /, **options: Any) -> list[dict[str, Any]]: ...
@overload
def run(rows: Frame, /, **options: Any) -> Frame: ...


def run(rows: Any, /, **options: Any) -> Any:
    """Returns a copy of `rows` with the answers as new columns. Strings come back as dicts.

    `rows` is a pandas or polars frame, or a list of strings or dicts. Each flag of
    `batcher-mcp run` is a keyword, such as `max_cost=2`. With `dry_run=True` nothing is sent, and
    the forecast is returned.

    An interrupt pauses the job, and the same call resumes it. Raises `BatcherError` for bad input,
    or if every row fails. If only some do, or the job reaches its cap, it warns.
    """
    global _last
    table = _tables.of(rows)
    with tempfile.TemporaryDirectory(prefix="llm-batcher-") as name:
        source, answers = Path(name, "rows.jsonl"), Path(name, "answers.jsonl")
        table.write(source)
        _last = summary = _program.run(source, answers, options)
        if summary.get("dry_run"):
            return summary
        _report_failures(summary)
        with answers.open(encoding="utf-8") as lines:
            columns = _tables.new_columns(map(json.loads, lines), summary["columns"])
    return table.extended(*columns)


def last_summary() -> dict[str, Any]:
    """The summary of the latest `run`, as `batcher-mcp run --json` prints it."""
    return _last


def _report_failures(summary: dict[str, Any]) -> None:
    counts = summary["counts"]
    if error := summary.get("first_error"):
        message = f"{counts['failed']} of {summary['total']} rows failed: {error['message']}"
        if not counts.get("done"):
            raise BatcherError(message, error["code"])
        warnings.warn(message, stacklevel=3)
    if summary["exit_code"] == _program.CAP_REACHED:
        warnings.warn("the job is at its `max_cost`; the same call goes on", stacklevel=3)
