"""Prints the table of `tests/benches/frames.rs`."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llm_batcher
import pandas as pd
import polars as pl

TEMPLATE = "{{ item.text }}"
texts = [f"Ticket {row}: my order has not come yet, and nobody answers." for row in range(100_000)]
pd.DataFrame({"id": range(len(texts)), "text": texts}).to_csv("in.csv", index=False)


def command(data_dir):
    flags = ["--template", TEMPLATE, "--choices", "bug,idea", "--data-dir", data_dir]
    program = Path(sys.executable).with_name("batcher-mcp")
    subprocess.run([program, "run", "in.csv", "-o", "out.csv", *flags], check=True)


def package(frame):
    return lambda it: llm_batcher.run(
        frame, template=TEMPLATE, choices=["bug", "idea"], data_dir=it
    )


def seconds(work):
    with tempfile.TemporaryDirectory() as data_dir:
        started = time.perf_counter()
        work(data_dir)
        return time.perf_counter() - started


ways = {"run": command, "pandas": package(pd.read_csv("in.csv"))}
ways["polars"] = package(pl.read_csv("in.csv"))
rounds = [[seconds(work) for work in ways.values()] for _ in range(3)]
medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
print("| 100,000 rows by | Seconds | Against `run` |\n|---|--:|--:|")
for name, median in zip(ways, medians, strict=True):
    print(f"| {name} | {median:.1f} | {median / medians[0]:.2f} |")
