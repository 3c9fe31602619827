"""Runs the bundled program."""

import contextlib
import errno
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

CAP_REACHED = 3
INTERRUPTED = 130


class BatcherError(Exception):
    """Why there are no answers. `code` is that of the rows' failure, if they were sent."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


def run(source: Path, answers: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the summary. What the program tells meanwhile goes to `sys.stderr`."""
    command = [_locate(), "run", str(source), f"--output={answers}", "--json", *_flags(options)]
    told: list[str] = []
    with _start(command) as process:
        printed: list[str] = []
        reader = threading.Thread(target=printed.extend, args=[process.stdout], daemon=True)
        reader.start()
        try:
            _relay(process.stderr, source, told)
        except KeyboardInterrupt:
            # On Windows the console has sent it to the program too.
            if sys.platform != "win32":
                with contextlib.suppress(ProcessLookupError):
                    process.send_signal(signal.SIGINT)
            _relay(process.stderr, source, told)
            raise
        finally:
            reader.join()
    if process.returncode == INTERRUPTED:
        raise KeyboardInterrupt
    if not printed:
        raise BatcherError(_cause(told) or f"batcher-mcp ended with code {process.returncode}")
    summary: dict[str, Any] = json.loads(printed[0])
    return summary


def _start(command: list[str]) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, encoding="utf-8"
        )
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
        remedy = "give it in a file, as `system_file`, `template_file`, `schema` or `recipe`"
        raise BatcherError(f"an option is too long for a command line; {remedy}") from error


def _locate() -> str:
    """The program of this very installation, whose folder need not be on a notebook's PATH."""
    for file in importlib.metadata.files("llm-batcher") or []:
        if file.stem == "batcher-mcp":
            return str(file.locate())
    raise BatcherError("batcher-mcp is missing; install llm-batcher again")


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        is_list = hasattr(given, "__iter__") and not isinstance(given, (str, Mapping))
        for value in given if is_list else [given]:
            if is_list and name == "choices":
                # The flag takes a row of CSV.
                yield '{}="{}"'.format(flag, str(value).replace('"', '""'))
            elif value is True:
                yield flag
            elif isinstance(value, Mapping):
                yield f"{flag}={json.dumps(dict(value))}"
            elif value is not None and value is not False:
                yield f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}"


def _relay(stream: IO[str] | None, source: Path, told: list[str]) -> None:
    for line in stream or []:
        told.append(line.replace(str(source), "the rows"))
        print(told[-1], end="", file=sys.stderr, flush=True)


def _cause(told: list[str]) -> str:
    """The program's last words, without the warnings before them or its usage after."""
    starts = [at for at, line in enumerate(told) if line.startswith(("batcher-mcp: ", "error: "))]
    words = "".join(told[starts[-1] if starts else 0 :])
    return words.removeprefix("batcher-mcp: ").split("\nUsage:")[0].strip()
