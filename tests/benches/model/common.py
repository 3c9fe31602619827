"""Runs `batcher-mcp run` on the provider of BATCHER_CONFIG, a fresh data directory each time."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
PROGRAMS = Path(os.environ.get("BATCHER_PROGRAMS", REPOSITORY / "target/release"))


@dataclass
class Run:
    answers: list
    metrics: dict
    summary: str


def run(prompts, flags, provider=None, batching=None, mini=None):
    """Answers `prompts`, or a folder, with these changes to the default provider and to `batching`.

    Provider `mini` is the default one with those changes.
    """
    config = json.loads(Path(os.environ["BATCHER_CONFIG"]).read_text())
    config["providers"]["default"].update(provider or {})
    if mini:
        config["providers"]["mini"] = config["providers"]["default"] | mini
    config["batching"] = batching or {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        source = prompts if isinstance(prompts, Path) else folder / "prompts.json"
        if source != prompts:
            source.write_text(json.dumps(prompts))
        places = ["--config", folder / "config.json", "--data-dir", folder / "data"]

        command = [PROGRAMS / "batcher-mcp", "run", source, *flags, *places]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 1):
            raise SystemExit(done.stderr)
        report = [PROGRAMS / "health-monitor-mcp", "report", "--json", *places]
        metrics = json.loads(subprocess.check_output(report))["total"]
    answers = [json.loads(line).get("answer") for line in done.stdout.splitlines()]
    return Run(answers, metrics, done.stderr)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))
