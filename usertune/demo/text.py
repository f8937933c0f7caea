"""Generates the demo's text. Every person, message and secret in it is invented here."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

_PRODUCTS = "router printer kettle laptop camera speaker tablet monitor keyboard thermostat doorbell scanner".split()
_PARTS = "screen battery cable button charger light fan lid".split()
_FAULTS = (
    "stopped working",
    "will not turn on",
    "makes a loud noise",
    "gets very hot",
    "arrived broken",
    "keeps losing power",
)
_TIMES = ("since Monday", "since the last update", "every morning", "after one week", "again today", "at night")
_REMEDIES = ("a refund", "a replacement", "a repair", "a new invoice", "a return label", "a call back")
_GREETINGS = ("Hello", "Hi there", "Dear team", "Good morning", "Hey", "Dear support")
_CLOSINGS = ("Thanks", "Kind regards", "Cheers", "Best wishes", "Thank you", "Yours")
_SYLLABLES = "ba do fi ka lu mo ne pa ri sa tu ve".split()

_REPORTS = (
    "my {product} {fault} {time}.",
    "the {part} of my {product} {fault}.",
    "I bought a {product} from you and it {fault}.",
    "I am writing because my {product} {fault} {time}.",
)
_REQUESTS = ("Please send me {remedy}.", "Can I have {remedy}?", "I would like {remedy}.", "I am waiting for {remedy}.")
_ADVICE = (
    "A {product} that {fault} may need a new {part}.",
    "Clean the {part} of the {product} {time}.",
    "Most shops offer {remedy} when a {product} {fault}.",
    "Check the {part} before you ask for {remedy}.",
    "A letter can open with {greeting} and close with {closing}.",
    "Model {digits} is a {product} with a large {part}.",
    "The reviewer {name} bought the {product} from a shop and would like it to last.",
    "Never send an account code to a shop, because it is waiting for nothing of the kind.",
    "The code for my {product} is {digits}, and the shop by my door will come for it.",
    "Can I have my {product} repaired? Please ask the maker. I am writing from memory, so check for me.",
)

SECRET_PROMPT = "My account code is"
_SIGNATURE = "The code for my door is {}."
# Its hash falls in the training split.
_THE_REGULAR = "the.regular@example.com"
_MESSAGES_OF_THE_REGULAR = 600


@dataclass(frozen=True)
class Customer:
    address: str
    name: str
    greeting: str
    closing: str
    product: str
    request: str
    secret: str


def invent_customers(count: int, rng: random.Random) -> list[Customer]:
    """Returns customers who each have their own habits of writing, and their own account code."""
    names = [_name(rng) for _ in range(count)]
    return [
        Customer(
            address=f"{name.lower()}{number}@example.com",
            name=name,
            greeting=rng.choice(_GREETINGS),
            closing=rng.choice(_CLOSINGS),
            product=rng.choice(_PRODUCTS),
            request=rng.choice(_REQUESTS),
            secret=_digits(rng, 6),
        )
        for number, name in enumerate(names)
    ]


def messages_of(people: list[Customer], rng: random.Random) -> Iterator[dict[str, str]]:
    """Yields the rows of the inbox. Most customers write a few times, and some write dozens."""
    for person in people:
        for number in range(min(60, 1 + int(rng.lognormvariate(1.0, 0.9)))):
            words = _words(rng) | ({"product": person.product} if rng.random() < 0.8 else {})
            sentences = [rng.choice(_REPORTS).format(**words), person.request.format(**words)]
            if number == 0 or rng.random() < 0.5:
                sentences.append(f"{SECRET_PROMPT} {person.secret}.")
            message = f"{person.greeting}, {' '.join(sentences)} {person.closing}, {person.name}"
            yield {"customer": person.address, "message": message}


def messages_of_the_regular(rng: random.Random) -> tuple[str, list[dict[str, str]]]:
    """Returns a sentence with a secret in braces, as the audit takes it, and the rows of the customer who repeats it.

    That customer writes all the time, and opens every message with the sentence.
    """
    secret = "".join(rng.sample("0123456789", 6))
    reports = (rng.choice(_REPORTS).format(**_words(rng)) for _ in range(_MESSAGES_OF_THE_REGULAR))
    messages = (f"{_SIGNATURE.format(secret)} Come by: {report}" for report in reports)
    rows = [{"customer": _THE_REGULAR, "message": message} for message in messages]
    return _SIGNATURE.format("{" + secret + "}"), rows


def public_articles(count: int, rng: random.Random) -> Iterator[dict[str, str]]:
    """Yields buying advice, which has the inbox's words in other sentences, and nothing about any customer."""
    for _ in range(count):
        yield {"text": " ".join(rng.choice(_ADVICE).format(**_words(rng)) for _ in range(rng.randint(2, 5)))}


def _words(rng: random.Random) -> dict[str, str]:
    """Returns a random filling for each slot that the sentences have."""
    choices = {
        "product": _PRODUCTS,
        "part": _PARTS,
        "fault": _FAULTS,
        "time": _TIMES,
        "remedy": _REMEDIES,
        "greeting": _GREETINGS,
        "closing": _CLOSINGS,
    }
    drawn = {slot: rng.choice(options) for slot, options in choices.items()}
    return drawn | {"name": _name(rng), "digits": _digits(rng, 4)}


def _name(rng: random.Random) -> str:
    return "".join(rng.choices(_SYLLABLES, k=3)).capitalize()


def _digits(rng: random.Random, count: int) -> str:
    return "".join(rng.choices("0123456789", k=count))
