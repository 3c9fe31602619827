"""Whether strings that a model copies out of similar notes land in the right rows.

    scripts/local-model.sh python3 tests/benches/model/extraction.py

The notes are generated. For your own provider, set BATCHER_CONFIG as for quality.py.
"""

import argparse
import json
import random

from common import header, row, run

FIELDS = ["name", "city", "code"]
FIRST = ["Anna", "Ben", "Chloe", "Dev", "Eva", "Femi", "Gus", "Hana", "Ivo", "Jana", "Kai", "Lena"]
LAST = ["Meier", "Roth", "Li", "Patel", "Novak", "Obi", "Berg", "Sato", "Costa", "Walsh"]
CITIES = ["Lyon", "Oslo", "Porto", "Leeds", "Graz", "Turin", "Ghent", "Malmo", "Cork", "Basel"]
NOTES = [
    "{name} from {city} called about order {code}.",
    "Order {code} is late, writes {name} in {city}.",
    "Please send order {code} to {name}, {city}.",
]
FORMS = {"alone": {"mode": "separate"}, "unchecked": {"auditEvery": 0}, "defaults": {}}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rows", type=int, default=60)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--forms", nargs="+", choices=FORMS, default=["alone", "defaults"])
args = parser.parse_args()

rng = random.Random(args.seed)
truths = [
    {
        "name": f"{rng.choice(FIRST)} {rng.choice(LAST)}",
        "city": rng.choice(CITIES),
        "code": f"K-{rng.randrange(1_000, 10_000)}",
    }
    for _ in range(args.rows)
]
notes = [rng.choice(NOTES).format(**truth) for truth in truths]
flags = ["--system", "Copy the customer's name, the city and the order code out of the note."]
flags += [f"--field={field}" for field in FIELDS]


def equal(answers, others):
    return sum(answer == other for answer, other in zip(answers, others, strict=True))


def is_borrowed(answer, note):
    """Whether a value stands in another note, and not in its own."""
    values = filter(None, answer.values())
    return any(value not in note and value in "\n".join(notes) for value in values)


header("Form", "Right", "As alone", "A neighbour's value", "Batched", "Requests", "Tokens")
alone = None
for form in (form for form in FORMS if form in args.forms):
    result = run(notes, flags, batching=FORMS[form])
    answers = [json.loads(answer or "{}") for answer in result.answers]
    row(
        form,
        equal(answers, truths),
        equal(answers, alone) if alone else "",
        sum(map(is_borrowed, answers, notes)),
        result.metrics["batched_prompts_total"],
        result.metrics["requests_total"],
        result.metrics["total_tokens"],
    )
    if form == "alone":
        alone = answers
