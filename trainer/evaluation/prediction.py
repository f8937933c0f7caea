"""The labels or the responses that a release and its starting model give on held-out data."""

from collections.abc import Callable
from typing import NamedTuple, assert_never

import numpy as np

from pipelines.dataset import Example, Message, Split
from trainer.data.long_chats import ending_of
from trainer.data.tasks import ChatTask, ClassificationTask
from trainer.data.usability import evenly_spaced
from trainer.errors import TrainingError
from trainer.evaluation.generation import classify
from trainer.evaluation.held_out import HeldOut
from trainer.inference.decoding import DecodingSettings, decode
from trainer.models.chat_template import ASSISTANT
from trainer.models.storage import Model


class Predictions(NamedTuple):
    """Each model's predictions, by the examples' numbers in the split.

    Among examples that share a prompt, only the first is answered.
    """

    release: dict[int, str]
    base: dict[int, str]
    inputs_in_split: int


def predict(held_out: HeldOut, limit: int, max_new_tokens: int, beams: int) -> Predictions:
    """Returns the predictions on up to `limit` inputs, evenly spaced over the split."""
    task = held_out.task
    match task.kind:
        case "classification":
            return _predict_labels(held_out, task, limit)
        case "chat":
            return _predict_responses(held_out, task, limit, DecodingSettings(max_new_tokens, task.stops, beams))
        case "text":
            raise TrainingError("This run was trained on plain text, which has no answers to score. Use `evaluate`.")
        case _:
            assert_never(task)


def _predict_labels(held_out: HeldOut, task: ClassificationTask, limit: int) -> Predictions:
    split = held_out.split
    numbers = evenly_spaced(split.examples, limit)
    examples = split.read_flat(numbers)
    return _predict_with_both(held_out, numbers, split.examples, lambda model: classify(model, task, examples))


def _predict_responses(held_out: HeldOut, task: ChatTask, limit: int, search: DecodingSettings) -> Predictions:
    distinct = _distinct_prompts(held_out.split)
    if not distinct:
        raise TrainingError("These conversations have tool calls, and no replies in words to score. Use `evaluate`.")
    numbers, conversations = zip(*(distinct[index] for index in evenly_spaced(len(distinct), limit)), strict=True)
    max_prompt_length = max(task.length // 4, 1, held_out.release.architecture.sizes.positions - search.max_new_tokens)
    # A conversation too long for the model loses its beginning. One that the template refuses loses everything.
    empty_prompt = np.array([task.tokenizer.begin])
    endings = [ending_of(conversation, max_prompt_length) for conversation in conversations]
    prompts = [tokens[-max_prompt_length:] if len(tokens) else empty_prompt for tokens in task.prompts(endings)]

    def respond(model: Model) -> list[str]:
        return [task.tokenizer.decode(tokens).strip() for tokens in decode(model, prompts, search)]

    return _predict_with_both(held_out, list(numbers), len(distinct), respond)


def _predict_with_both(
    held_out: HeldOut, numbers: list[int], inputs_in_split: int, predict_with: Callable[[Model], list[str]]
) -> Predictions:
    base = dict(zip(numbers, predict_with(held_out.load_base()), strict=True))
    release = dict(zip(numbers, predict_with(held_out.release), strict=True))
    return Predictions(release, base, inputs_in_split)


def _distinct_prompts(split: Split) -> list[tuple[int, Example]]:
    """Returns the conversations up to their last reply in words, each with the first example's number that has it."""
    prompts: dict[tuple[Message, ...], tuple[int, Example]] = {}
    for number, example in enumerate(split.stream(range(split.examples))):
        turns = example.messages or ()
        replies = [index for index, turn in enumerate(turns) if turn.role == ASSISTANT and not turn.tool_calls]
        if replies:
            before = turns[: replies[-1]]
            prompts.setdefault(before, (number, example._replace(text="", messages=before)))
    return list(prompts.values())
