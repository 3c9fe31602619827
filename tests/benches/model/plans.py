"""Sorts generated orders by colour under a guarantee, with every cheaper plan in play.

    scripts/local-model.sh python3 tests/benches/model/plans.py --cheaper MODEL

MODEL is another of the same server, which an earlier LOCAL_MODEL has imported.
"""

import argparse
import random

from common import REPOSITORY, run

COLOURS = ["red", "blue", "green", "black"]
GOODS = ["pens", "folders", "notebooks", "envelopes", "markers", "binders", "pencils", "stickers"]
NOTES = ["{count} {goods} in {colour}", "{count} {colour} {goods}", "{goods} in {colour}, {count}"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rows", type=int, default=2_000)
parser.add_argument("--cheaper", metavar="MODEL")
args = parser.parse_args()

rng = random.Random(0)
colours = rng.choices(COLOURS, k=args.rows)
notes = [
    rng.choice(NOTES).format(count=rng.randrange(2, 99), goods=rng.choice(GOODS), colour=colour)
    for colour in colours
]
flags = ["--system-file", REPOSITORY / "examples/orders-system.txt", "--choices", ",".join(COLOURS)]
flags += ["--guarantee", "0.95", "--learn", *(["--cheaper", "mini"] if args.cheaper else [])]
result = run(notes, flags, mini=args.cheaper and {"model": args.cheaper})
print(result.summary[result.summary.rindex(f" of {args.rows} done") - len(str(args.rows)) :])
right = sum(answer == colour for answer, colour in zip(result.answers, colours, strict=True))
print(f"{right} of {args.rows} have the colour that their note names.")
