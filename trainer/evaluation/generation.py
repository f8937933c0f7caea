"""`usertune generate`: continues a prompt, answers it or classifies it, as suits the model's task."""

import math
from collections.abc import Sequence
from typing import assert_never

import numpy as np

from pipelines.dataset import Example, Message
from trainer.data.tasks import ChatTask, ClassificationTask, Task, TextTask, with_label
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.inference.decoding import MAX_BEAMS, DecodingSettings, decode
from trainer.inference.scoring import Scorer
from trainer.models.chat_template import USER
from trainer.models.locate import MODEL_FILES, locate
from trainer.models.network import Network
from trainer.models.storage import Model, read_model
from trainer.training.release import TASK_MARK

_MAX_SAMPLES = 10_000


def generate(
    run: PathLike,
    prompt: str = "",
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    samples: int = 1,
    seed: int | None = None,
    beams: int = 1,
    chat: bool | None = None,
) -> list[str]:
    """Returns `samples` continuations, answers or labels. A continuation includes its prompt.

    Each text ends at the end token, after `max_new_tokens`, or at the model's last position.
    """
    check_decoding_settings(max_new_tokens, beams)
    if not 1 <= samples <= _MAX_SAMPLES or not 0 <= temperature < math.inf or (seed or 0) < 0:
        raise TrainingError(f"--samples runs from 1 to {_MAX_SAMPLES:,}, and --temperature and --seed start at 0.")
    if beams > 1 and temperature:
        raise TrainingError("--beams searches for the likeliest text, and --temperature samples. Give one of them.")
    model = read_model(locate(str(run), MODEL_FILES))
    task, tokenizer = _task_of(model, chat), model.tokenizer

    def complete(tokens: np.ndarray, stops: set[int]) -> list[list[int]]:
        if len(tokens) > task.length:
            raise TrainingError(
                f"The prompt has {len(tokens):,} tokens, and the model allows {task.length:,}. Shorten it."
            )
        return decode(model, [tokens] * samples, DecodingSettings(max_new_tokens, stops, beams, temperature, seed))

    match task.kind:
        case "text":
            without_end = tokenizer.encode([prompt])[0][:-1]
            return [tokenizer.decode([*without_end[1:], *new]) for new in complete(without_end, {tokenizer.end})]
        case "chat":
            (question,) = task.prompts([[Message(USER, prompt)]])
            return [tokenizer.decode(answer).strip() for answer in complete(question, task.stops)]
        case "classification":
            return classify(model, task, [Example(prompt)]) * samples
        case _:
            assert_never(task)


def check_decoding_settings(max_new_tokens: int, beams: int) -> None:
    """Refuses decoding options that are out of range."""
    if max_new_tokens < 1 or not 1 <= beams <= MAX_BEAMS:
        raise TrainingError(f"--max-new-tokens starts at 1, and --beams runs from 1 to {MAX_BEAMS}.")


def classify(model: Model, task: ClassificationTask, examples: Sequence[Example]) -> list[str]:
    """Returns the label that the model finds likeliest for each example."""
    scorer = Scorer(Network(model.architecture), task.length)
    # Scoring needs a label, but its prediction does not depend on it.
    encoded = [with_label(tokens, 0) for tokens in task.inputs(examples)]
    return [task.labels[score.last_prediction] for score in scorer(scorer.place(model.weights), encoded)]


def _task_of(model: Model, chat: bool | None) -> Task:
    """Returns the task of a model that comes without a config. `chat` overrides how a language model was trained."""
    tokenizer, length, labels = model.tokenizer, model.architecture.sizes.positions, model.architecture.labels
    if labels:
        return ClassificationTask(tokenizer, length, labels)
    if chat is None:
        chat = model.notes.get(TASK_MARK) == "chat"
    return ChatTask(tokenizer, length) if chat else TextTask(tokenizer, length)
