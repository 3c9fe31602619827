"""Tasks with known answers. They are model-written and model-labelled."""

import itertools
import json
import random

from common import REPOSITORY

TICKETS_SYSTEM = (REPOSITORY / "tests/benches/model/tickets-system.txt").read_text().strip()
COMPLAINTS = {
    "billing": [
        "My card was charged twice for {}.",
        "I want a refund for {}.",
        "The invoice for {} shows the wrong price.",
        "My discount code was refused when I paid for {}.",
        "I never got a receipt for {}.",
        "There is an extra fee on the bill for {}.",
    ],
    "delivery": [
        "The parcel with {} is two weeks late.",
        "The courier left {} out in the rain.",
        "The tracking number for {} shows nothing.",
        "Please ship {} to my new address.",
        "The box with {} came crushed.",
        "The driver took {} to the wrong street.",
    ],
    "login": [
        "I forgot my password while looking at {}.",
        "My account got locked after I reviewed {}.",
        "The app logs me out whenever I open {}.",
        "I cannot sign in to read about {}.",
        "No reset email came, so I cannot see {}.",
        "My username is not accepted on the page of {}.",
    ],
}
BOOKS = ["the atlas", "my cookbook", "a poetry book", "the dictionary"]

ORDERS_SYSTEM = (
    "You read order notes for a stationery shop. For each note, give the quantity that the "
    "customer orders, and the colour that they ask for."
)
COLOURS = ["red", "blue", "green", "black"]
ORDER_SCHEMA = {
    "type": "object",
    "properties": {"quantity": {"type": "integer"}, "colour": {"enum": COLOURS}},
    "required": ["quantity", "colour"],
}
NOTES = [
    "Please send {0} {1} pens.",
    "We need {1} folders, {0} of them.",
    "I would like {0} notebooks in {1}.",
    "Order: envelopes, {1}, quantity {0}.",
]


def tickets():
    """72 prompts, their right answers, and the flags to ask with."""
    tasks = [
        (complaint.format(book), team)
        for team, complaints in COMPLAINTS.items()
        for complaint, book in itertools.product(complaints, BOOKS)
    ]
    random.Random(1).shuffle(tasks)
    prompts, answers = zip(*tasks, strict=True)
    return prompts, answers, ["--system", TICKETS_SYSTEM, "--choices", ",".join(COMPLAINTS)]


def orders():
    """50 prompts, their right answers as JSON, and the flags to ask with."""
    chance = random.Random(2)
    wanted = [(quantity, chance.choice(COLOURS)) for quantity in chance.sample(range(2, 99), 50)]
    prompts = [chance.choice(NOTES).format(*order) for order in wanted]
    answers = [{"quantity": quantity, "colour": colour} for quantity, colour in wanted]
    flags = ["--system", ORDERS_SYSTEM, "--schema", json.dumps(ORDER_SCHEMA), "--max-tokens", "40"]
    return prompts, answers, flags
