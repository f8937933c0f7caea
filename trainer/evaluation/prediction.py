"""The labels or the responses that a release and its starting model give on held-out data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipelines.dataset import Message
from trainer.data.tasks import Chat, Classification, spread
from trainer.errors import TrainingError
from trainer.evaluation.generation import classify
from trainer.evaluation.held_out import HeldOut
from trainer.inference.decoding import Search, decode
from trainer.models.chat_template import ASSISTANT
from trainer.models.storage import Model

_EXAMPLES_AT_ONCE = 1024


class Predictions(NamedTuple):
    """By the examples' numbers in the split. Of examples that share a prompt, only the first is answered."""

    release: dict[int, str]
    base: dict[int, str]
    inputs_in_split: int


def predict(held_out: HeldOut, limit: int, max_new_tokens: int, beams: int) -> Predictions:
    task, split = held_out.task, held_out.split
    if isinstance(task, Classification):
        total, numbers = split.examples, spread(split.examples, limit)
        examples = split.read_flat(numbers)
        return _by_both(held_out, numbers, total, lambda model: classify(model, task, examples))
    if not isinstance(task, Chat):
        raise TrainingError("This run was trained on plain text, which has no answers to score. Use `evaluate`.")
    asked = list(_distinct_prompts(held_out).items())
    conversations, firsts = zip(*(asked[place] for place in spread(len(asked), limit)), strict=True)
    room = max(task.length // 4, 1, held_out.release.architecture.sizes.positions - max_new_tokens)
    # A conversation too long for the model loses its beginning, and one that the template refuses all of it.
    prompts = [
        tokens[-room:] if len(tokens) else np.array([task.tokenizer.begin]) for tokens in task.prompts(conversations)
    ]
    search = Search(max_new_tokens, task.stops, beams)

    def respond(model: Model) -> list[str]:
        return [task.tokenizer.decode(tokens).strip() for tokens in decode(model, prompts, search)]

    return _by_both(held_out, list(firsts), len(asked), respond)


def _by_both(held_out: HeldOut, numbers: list[int], total: int, answer: Callable[[Model], list[str]]) -> Predictions:
    base, release = (dict(zip(numbers, answer(model), strict=True)) for model in (held_out.base(), held_out.release))
    return Predictions(release, base, total)


def _distinct_prompts(held_out: HeldOut) -> dict[tuple[Message, ...], int]:
    """The turns before an example's last response, with the number of the first example that has them."""
    prompts: dict[tuple[Message, ...], int] = {}
    numbers = range(held_out.split.examples)
    for start in numbers[::_EXAMPLES_AT_ONCE]:
        for number, example in enumerate(held_out.split.read_flat(numbers[start : start + _EXAMPLES_AT_ONCE]), start):
            turns = example.messages or ()
            if responses := [place for place, turn in enumerate(turns) if turn.role == ASSISTANT]:
                prompts.setdefault(turns[: responses[-1]], number)
    return prompts
