"""How right the answers are: alone, in tags, with an enforced schema, and with the defaults.

scripts/local-model.sh python3 tests/benches/model/quality.py [KIND | FORM ...]

For your own provider, set BATCHER_CONFIG to a plain JSON file that names it as `default`.
"""

import json
import sys

from common import header, row, run
from tasks import orders, tickets

KINDS = {"choices": tickets, "schema": orders}
FORMS = {
    "alone": ({}, {"mode": "separate"}),
    "defaults": ({}, {}),
    "enforced": ({"structuredOutput": True}, {"auditEvery": 0}),
    "tags": ({"structuredOutput": False}, {"auditEvery": 0}),
}


def chosen(names):
    return [name for name in names if name in sys.argv] or list(names)


def is_right(answer, expected):
    if answer is None or isinstance(expected, str):
        return answer == expected
    return expected.items() <= json.loads(answer).items()


header("Tasks", "Form", "Right", "Failed", "Batched", "Requests", "Tokens", "Warned", "Seconds")
for kind in chosen(KINDS):
    prompts, expected, flags = KINDS[kind]()
    for form in chosen(FORMS):
        result = run(prompts, flags, *FORMS[form])
        right = sum(map(is_right, result.answers, expected))
        row(
            f"{len(prompts)} `{kind}`",
            form,
            f"{right} ({right / len(prompts):.0%})",
            result.answers.count(None),
            result.metrics["batched_prompts_total"],
            result.metrics["requests_total"],
            f"{result.metrics['total_tokens']:,}",
            "yes" if result.warned else "no",
            round(result.seconds),
        )
