"""How right a model's answers to a labelled CSV are, and what they cost, alone and batched.

    scripts/local-model.sh python3 tests/benches/model/quality.py FILE --question TEXT

For your own provider, set BATCHER_CONFIG to a plain JSON file that names it as `default`.
"""

import argparse
import csv

from common import header, row, run

# Changes to the provider and to `batching`, and further flags.
FORMS = {
    "alone": ({}, {"mode": "separate"}, []),
    "enforced": ({"structuredOutput": True}, {"mode": "consolidate", "auditEvery": 0}, []),
    "tags": ({"structuredOutput": False}, {"mode": "consolidate", "auditEvery": 0}, []),
    "defaults": ({}, {}, []),
    "guarantee": ({}, {}, ["--guarantee", "0.95"]),
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file", help="a CSV with a header")
parser.add_argument("--question", required=True, help="the system text")
parser.add_argument("--text", default="text", help="the column to ask about")
parser.add_argument("--label", default="label", help="the column of right answers")
parser.add_argument("--rows", type=int, help="take only the first so many")
parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS)[:4])
parser.add_argument(
    "--price",
    nargs=2,
    type=float,
    default=[1, 5],
    metavar=("INPUT", "OUTPUT"),
    help="USD for a million tokens, with no discount for the cache (default: 1 5)",
)
args = parser.parse_args()

with open(args.file, newline="", encoding="utf-8-sig") as file:
    reader = csv.DictReader(file)
    for column in {args.text, args.label} - set(reader.fieldnames or []):
        parser.error(f"{args.file} has no column {column}; name it with --text or --label")
    rows = [(line[args.text], line[args.label].strip()) for line in reader]
rows = [(text, label) for text, label in rows if text.strip() and label]
choices = ",".join(
    f'"{label}"' for label in sorted({label.replace('"', '""') for _, label in rows})
)
prompts, labels = zip(*rows[: args.rows], strict=True)
price = {"price": dict(zip(["input", "output"], args.price, strict=True))}


def matches(answers, others):
    count = sum(a is not None and a == b for a, b in zip(answers, others, strict=True))
    return f"{count} ({count / len(answers):.0%})"


header("Form", "Right", "As alone", "Failed", "Batched", "Requests", "Tokens", "USD for 1,000")
alone = None
for form in (form for form in FORMS if form in args.forms):
    provider, batching, flags = FORMS[form]
    flags = ["--system", args.question, f"--choices={choices}", *flags]
    result = run(prompts, flags, provider | price, batching)
    row(
        form,
        matches(result.answers, labels),
        matches(result.answers, alone) if alone else "",
        result.answers.count(None),
        result.metrics["batched_prompts_total"],
        result.metrics["requests_total"],
        result.metrics["total_tokens"],
        f"{1_000 * result.metrics.get('estimated_cost_usd', 0) / len(prompts):.3f}",
    )
    if form == "alone":
        alone = result.answers
