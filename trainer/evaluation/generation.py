"""Continues a prompt, answers it, or classifies it, as suits the model."""

import math
from collections.abc import Sequence

import numpy as np

from pipelines.dataset import Example, Message
from trainer.data.tasks import Chat, Classification
from trainer.errors import TrainingError
from trainer.files import PathLike, read_json
from trainer.inference.decoding import MAX_BEAMS, Search, decode
from trainer.inference.scoring import Scorer
from trainer.models.chat_template import USER
from trainer.models.locate import MODEL_FILES, locate
from trainer.models.network import Network
from trainer.models.storage import Model, read_model
from trainer.privacy.batching import given
from trainer.training.release import TASK_MARK

_MOST_SAMPLES = 10_000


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
    """A continuation includes its prompt. Each text ends at the end marker or the model's last position."""
    check_search(max_new_tokens, beams)
    if not 1 <= samples <= _MOST_SAMPLES or not 0 <= temperature < math.inf or (seed or 0) < 0:
        raise TrainingError(f"--samples runs from 1 to {_MOST_SAMPLES:,}, and --temperature and --seed start at 0.")
    if beams > 1 and temperature:
        raise TrainingError("--beams searches for the likeliest text, and --temperature samples. Give one of them.")
    folder = locate(str(run), MODEL_FILES).folder
    model = read_model(folder)
    tokenizer, limit = model.tokenizer, model.architecture.sizes.positions
    if labels := model.architecture.labels:
        return classify(model, Classification(tokenizer, limit, labels), [Example(prompt)]) * samples
    search = Search(max_new_tokens, {tokenizer.end}, beams, temperature, seed)
    if chat is None:
        chat = read_json(folder / "config.json").get(TASK_MARK) == "chat"
    if chat:
        task = Chat(tokenizer, limit)
        (start,), search = task.prompts([[Message(USER, prompt)]]), search._replace(stops=task.stops)
    else:
        start = tokenizer.encode([prompt])[0][:-1]
    if len(start) > limit:
        raise TrainingError(f"The prompt has {len(start):,} tokens, and the model allows {limit:,}. Shorten it.")
    answers = decode(model, [start] * samples, search)
    return [tokenizer.decode(new).strip() if chat else tokenizer.decode([*start[1:], *new]) for new in answers]


def check_search(max_new_tokens: int, beams: int) -> None:
    if max_new_tokens < 1 or not 1 <= beams <= MAX_BEAMS:
        raise TrainingError(f"--max-new-tokens starts at 1, and --beams runs from 1 to {MAX_BEAMS}.")


def classify(model: Model, task: Classification, examples: Sequence[Example]) -> list[str]:
    labels, scorer = model.architecture.labels or (), Scorer(Network(model.architecture), task.length)
    unlabelled = [np.append(given(tokens), 0) for tokens in task.inputs(examples)]
    return [labels[score.last_guess] for score in scorer(scorer.place(model.weights), unlabelled)]
