"""Model-written tasks."""

import itertools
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


def tickets():
    """72 prompts, in no order."""
    complaints = itertools.chain.from_iterable(COMPLAINTS.values())
    prompts = [text.format(book) for text, book in itertools.product(complaints, BOOKS)]
    random.Random(1).shuffle(prompts)
    return prompts
