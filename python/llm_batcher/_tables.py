"""Writes each kind of table as JSON lines, and gives it new columns.

Neither pandas nor polars is imported unless the caller has done so.
"""

import datetime
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

Columns = dict[str, list[Any]]


class Frame(Protocol):
    @property
    def columns(self) -> Any: ...


class Table(Protocol):
    def write(self, file: Path) -> None: ...

    def extended(self, positions: list[int], columns: Columns) -> Any:
        """The rows at these `positions`, which a try has taken, with `columns` after their own."""


def of(rows: Any) -> Table:
    kinds: dict[str, Callable[[Any], Table]] = {"pandas": _Pandas, "polars": _Polars}
    for library, kind in kinds.items():
        if library in sys.modules and isinstance(rows, sys.modules[library].DataFrame):
            return kind(rows)
    if isinstance(rows, (list, tuple)):
        return _List(list(rows))
    problem = "give a pandas or polars DataFrame, or a list of strings or dicts"
    raise TypeError(f"the rows are a {type(rows).__name__}; {problem}")


def new_columns(
    tasks: Iterable[dict[str, Any]], added: list[dict[str, Any]]
) -> tuple[list[int], Columns]:
    """The positions of the rows that `tasks` are of, and their values in the `added` columns."""
    positions: list[int] = []
    columns: Columns = {column["name"]: [] for column in added}
    has_fields = any("field" in column for column in added)
    for task in tasks:
        positions.append(int(task["label"]) - 1)
        if error := task.get("error"):
            task["error"] = f"{error['code']}: {error['message']}"
        answer = json.loads(task.get("answer", "{}")) if has_fields else {}
        for column in added:
            value = task.get(column["key"]) if "key" in column else answer.get(column["field"])
            if value and column["is_date"]:
                # A model may write the year 0 for none, which Python lacks.
                value = None if value.startswith("0000") else datetime.date.fromisoformat(value)
            columns[column["name"]].append(value)
    return positions, columns


class _Pandas:
    def __init__(self, frame: Any) -> None:
        self.frame = frame

    def write(self, file: Path) -> None:
        # The program ignores padding, and so sees a repeated name that a dict could not hold.
        seen: Counter[str] = Counter()
        names = []
        for name in map(str, self.frame.columns):
            names.append(name + " " * seen[name])
            seen[name] += 1
        frame = self.frame.set_axis(names, axis="columns")
        # By way of its digits, a float32 of 0.1 does not become 0.10000000149.
        narrow = [name for name, kind in frame.dtypes.items() if kind == "float32"]
        frame = frame.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
        # The frame's own `to_json` rounds floats.
        cells = frame.astype(object).where(frame.notna(), None)
        _write(file, (dict(zip(names, row, strict=True)) for row in cells.to_numpy().tolist()))

    def extended(self, positions: list[int], columns: Columns) -> Any:
        frame = self.frame.iloc[positions].copy()
        for name, values in columns.items():
            frame[name] = sys.modules["pandas"].Series(values, dtype=object).convert_dtypes().array
        return frame


class _Polars:
    def __init__(self, frame: Any) -> None:
        self.frame = frame

    def write(self, file: Path) -> None:
        polars = sys.modules["polars"]
        widened = polars.col(polars.Float32).cast(polars.String).cast(polars.Float64)
        _write(file, self.frame.with_columns(widened).iter_rows(named=True))

    def extended(self, positions: list[int], columns: Columns) -> Any:
        polars = sys.modules["polars"]
        series = [polars.Series(name, values, strict=False) for name, values in columns.items()]
        typed = [it.cast(polars.String) if it.dtype == polars.Null else it for it in series]
        return self.frame[positions].with_columns(typed)


class _List:
    def __init__(self, rows: list[Any]) -> None:
        self.rows = [dict(it) if isinstance(it, Mapping) else {"prompt": it} for it in rows]

    def write(self, file: Path) -> None:
        _write(file, self.rows)

    def extended(self, positions: list[int], columns: Columns) -> Any:
        rows = [self.rows[at] for at in positions]
        for name, values in columns.items():
            for row, value in zip(rows, values, strict=True):
                row[name] = value
        return rows


def _write(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    encode = json.JSONEncoder(default=_plain).encode
    with file.open("w", encoding="utf-8") as out:
        out.writelines(f"{encode(row)}\n" for row in rows)


def _plain(value: Any) -> Any:
    """What JSON has no type for: NumPy's numbers and arrays, dates, decimals and the like."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    return value.tolist() if hasattr(value, "tolist") else str(value)
