"""Whether a model's fields come from the right invoice, and are empty where it has none.

    scripts/local-model.sh python3 tests/benches/model/invoices.py

The invoices are invented PDFs, for which fpdf2 must be installed.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import fpdf
from common import header, row, run

NAMES = ["Alder", "Birch", "Cedar", "Delta", "Ember", "Fjord", "Garnet", "Heron", "Iris", "Juno"]
TRADES = ["Tools Ltd", "Paper GmbH", "Foods Inc"]
FLAGS = ["--system", "Read the invoice.", "--field=supplier:quote", "--field=total:number"]

rng = random.Random(0)
truths = [
    {
        "supplier": supplier,
        "total": rng.randrange(2_000, 99_000) / 100,
        "due": f"2027-{rng.randint(2, 12):02}-{rng.randint(13, 28)}" if number % 3 else None,
    }
    for number, supplier in enumerate(f"{name} {trade}" for name in NAMES for trade in TRADES)
]


def write(truth, number, folder):
    pdf = fpdf.FPDF()
    pdf.add_page()
    pdf.set_font("helvetica", size=11)
    pdf.write(8, f"{truth['supplier']}\nInvoice {700 + number}\n")
    with pdf.table([["Item", "Amount"], ["Goods as ordered", f"{truth['total']:.2f}"]]):
        pass
    due = f"Due date: {truth['due']}" if truth["due"] else "Paid by card. Thank you."
    pdf.write(8, f"\nTotal: {truth['total']:.2f} EUR\n{due}")
    pdf.output(folder / f"{number:02}.pdf")


def count(holds):
    """How many values of the answers `holds` is true of, given the field and the truth."""
    pairs = zip(answers, truths, strict=True)
    return sum(holds(field, it, truth[field]) for one, truth in pairs for field, it in one.items())


header(
    "Form", "Rows right", "Failed", "Another's value", "Invented quote", "Invented date", "Tokens"
)
with tempfile.TemporaryDirectory() as name:
    for number, truth in enumerate(truths):
        write(truth, number, Path(name))
    for form, batching in {"defaults": {}, "alone": {"mode": "separate"}}.items():
        result = run(Path(name), [*FLAGS, "--field=due:date"], batching=batching)
        answers = [json.loads(answer or "{}") for answer in result.answers]
        row(
            form,
            sum(answer == truth for answer, truth in zip(answers, truths, strict=True)),
            answers.count({}),
            count(
                lambda field, it, own: it not in (own, None) and it in [t[field] for t in truths]
            ),
            count(lambda field, it, own: field == "supplier" and (it or own) not in own),
            count(lambda field, it, own: field == "due" and it not in (own, None)),
            result.metrics["total_tokens"],
        )
        print(result.summary, flush=True, file=sys.stderr)
