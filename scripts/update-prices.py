"""Rewrites the bundled table of prices and context sizes from Pydantic's genai-prices.

pip install genai-prices && python scripts/update-prices.py
"""

import importlib
import re
from datetime import UTC, date, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

VENDORS = ["anthropic", "deepseek", "google", "groq", "mistral", "openai", "x-ai"]
FIELDS = ["input_mtok", "cache_read_mtok", "cache_write_mtok", "output_mtok"]
NOT_CHAT = re.compile("audio|banana|ft[-:]|image|live|maas|realtime|transcribe|tts")
TABLE = Path(__file__).parent.parent / "crates/core/src/provider/prices.tsv"


def dollars(price: Any) -> str:
    """A tiered price counts at its first tier."""
    return "" if price is None else f"{float(getattr(price, 'base', price)):g}"


def aliases(clause: Any) -> list[str]:
    """The names that a model's matching rule spells out in full."""
    inner = [name for part in getattr(clause, "or_", []) for name in aliases(part)]
    return [clause.equals] if hasattr(clause, "equals") else inner


def timed_prices(model: Any, today: date) -> list[tuple[str, Any]]:
    """Each price with the time when it holds, less those that have been replaced for good."""
    if not isinstance(model.prices, list):
        return [("", model.prices)]
    found: list[tuple[str, Any]] = []
    for entry in model.prices:
        rule = entry.constraint
        if hasattr(rule, "start_time"):
            found.append((f"{rule.start_time:%H:%M} {rule.end_time:%H:%M}", entry.prices))
        elif rule is not None and rule.start_date > today:
            found.append((f"from {rule.start_date}", entry.prices))
        else:
            found = [("", entry.prices)]
    return found


def main() -> None:
    today = datetime.now(UTC).date()
    lines = [
        f"# From genai-prices {version('genai-prices')}, taken on {today}.",
        "# https://github.com/pydantic/genai-prices",
        "# MIT License, Copyright (c) Pydantic Services Inc. 2025 to present.",
        "# vendor, model and aliases, when (UTC; a later row wins), context tokens,",
        "# then USD per million tokens: input, cached input, cache write, output",
    ]
    for vendor in importlib.import_module("genai_prices.data").providers:
        for model in vendor.models if vendor.id in VENDORS else []:
            names = " ".join(dict.fromkeys([model.id, *aliases(model.match)]))
            for when, prices in timed_prices(model, today):
                figures = [dollars(getattr(prices, field, None)) for field in FIELDS]
                if figures[0] and figures[-1] and not NOT_CHAT.search(model.id):
                    context = str(model.context_window or "")
                    lines.append("\t".join([vendor.id, names, when, context, *figures]))
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
