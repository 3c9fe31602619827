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
# gpt-image is kept, since a chat model can call it as a tool.
LEFT_OUT = re.compile("audio|banana|ft[-:]|(?<!^gpt-)image|live|maas|realtime|transcribe|tts")
TABLE = Path(__file__).parent.parent / "crates/core/src/provider/prices.tsv"


def base(prices: Any, field: str) -> float | None:
    """The price for short prompts."""
    price = getattr(prices, field, None)
    return None if price is None else float(getattr(price, "base", price))


def step(prices: Any) -> list[float | None]:
    """The length past which a prompt costs more, and the prices of input and output there."""
    if not hasattr(prices.input_mtok, "tiers"):
        return [None] * 3
    [input_step], [output_step] = prices.input_mtok.tiers, prices.output_mtok.tiers
    return [input_step.start, float(input_step.price), float(output_step.price)]


def service_tier(model: Any, names: set[str], today: date) -> Any:
    """Today's prices at the tier of one of these names, if the model has it."""
    found = None
    for variant in model.price_variants or []:
        has_begun = variant.constraint is None or variant.constraint.start_date <= today
        if has_begun and names & set(variant.when.values()):
            found = variant.prices
    return found


def figures(model: Any, prices: Any, today: date) -> list[float | None]:
    """The numbers of one row."""
    input_, cached, written, output = (base(prices, field) for field in FIELDS)
    output = base(prices, "output_image_mtok") or output
    if output is None and "embed" in model.id:
        output = 0
    priority = base(service_tier(model, {"priority", "fast"}, today), "input_mtok")
    standard = base(timed_prices(model, today)[0][1], "input_mtok")
    premium = round(priority / standard, 4) if priority and standard else None
    searches = base(prices, "web_searches_kcount")
    return [input_, cached, written, output, *step(prices), premium, searches]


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
            # Only DeepSeek has peak hours. genai-prices cannot say that they spare weekends.
            hours = f"{rule.start_time:%H:%M}-{rule.end_time:%H:%M}"
            found.append((f"weekdays {hours}", entry.prices))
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
        "# vendor, model and aliases, when (UTC; a later row wins), flex tier, context tokens;",
        "# USD per million tokens: input, cached input, cache write, output;",
        "# the prompt length past which they rise, and input and output there;",
        "# the priority tier's factor; USD per 1,000 web searches",
    ]
    for vendor in importlib.import_module("genai_prices.data").providers:
        for model in vendor.models if vendor.id in VENDORS else []:
            names = " ".join(dict.fromkeys([model.id, *aliases(model.match)]))
            flex = "flex" if service_tier(model, {"flex"}, today) else ""
            for when, prices in timed_prices(model, today):
                if LEFT_OUT.search(model.id) or not base(prices, "input_mtok"):
                    continue
                row = figures(model, prices, today)
                if row[3] is not None:
                    cells = ["" if n is None else f"{n:.10g}" for n in [model.context_window, *row]]
                    lines.append("\t".join([vendor.id, names, when, flex, *cells]).rstrip())
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
