"""Rewrites the bundled table of prices and context sizes from Pydantic's genai-prices.

pip install genai-prices && python scripts/update-prices.py
"""

import importlib
import re
from datetime import UTC, datetime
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


def main() -> None:
    now = datetime.now(UTC)
    lines = [
        f"# From genai-prices {version('genai-prices')}, taken on {now:%Y-%m-%d}.",
        "# https://github.com/pydantic/genai-prices",
        "# MIT License, Copyright (c) Pydantic Services Inc. 2025 to present.",
        "# vendor, model, context tokens, then USD per million tokens:",
        "# input, cached input, cache write, output",
    ]
    for vendor in importlib.import_module("genai_prices.data").providers:
        for model in vendor.models if vendor.id in VENDORS else []:
            prices = model.get_prices(now)
            figures = [dollars(getattr(prices, field, None)) for field in FIELDS]
            if figures[0] and figures[-1] and not NOT_CHAT.search(model.id):
                context = str(model.context_window or "")
                lines.append("\t".join([vendor.id, model.id, context, *figures]))
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
