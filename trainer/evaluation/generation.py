"""`usertune generate`: continues prompts, answers them or classifies them, as suits the model's task."""

import logging
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar, assert_never

import numpy as np
from upath import UPath

from pipelines.dataset import Example, Message
from trainer.data.tasks import ChatTask, ClassificationTask, Task, TextTask, with_label
from trainer.data.whole_text_task import WholeTextTask
from trainer.errors import TrainingError
from trainer.evaluation.prompts_file import read_prompts
from trainer.files import PathLike, as_path
from trainer.inference.decoding import MAX_BEAMS, DecodingSettings, decode
from trainer.inference.scoring import Scorer
from trainer.models.chat_template import USER
from trainer.models.locate import MODEL_FILES, locate
from trainer.models.network import Network
from trainer.models.storage import Model, read_model
from trainer.models.storage.model import LABELS_MARK, TASK_MARK

log = logging.getLogger("usertune")

_Item = TypeVar("_Item")

_MAX_SAMPLES = 10_000
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


def generate(
    run: PathLike,
    prompts: Sequence[str],
    settings: DecodingSettings,
    samples: int = 1,
    chat: bool | None = None,
    label: str | None = None,
) -> list[str]:
    """Returns `samples` continuations, answers or labels for each prompt in turn. A continuation includes its prompt.

    Each text ends at the end token, after `settings.max_new_tokens`, or at the model's last position. The model's task
    decides the stop tokens, whatever `settings.stops` holds. A text's random numbers follow from the seed and its place
    in the result.

    As in transformers, a repetition penalty falls on the prompt's special tokens too. GPT-2 begins a text with its end
    token, and a chat's prompt holds the token that ends a turn, so a penalty makes such texts run longer.
    """
    check_decoding_settings(settings.max_new_tokens, settings.beams)
    check_sampling_settings(settings)
    if not 1 <= samples <= _MAX_SAMPLES:
        raise TrainingError(f"--samples runs from 1 to {_MAX_SAMPLES:,}.")
    location = locate(str(run), MODEL_FILES)
    log.info("Loading the model.")
    model = read_model(location)
    task, tokenizer = _task_of(model, chat), model.tokenizer
    opening = _tokens_before_a_text(model, task, label)

    def for_each_sample(items: Sequence[_Item]) -> list[_Item]:
        return [item for item in items for _ in range(samples)]

    def complete(encoded: Sequence[np.ndarray], stops: set[int]) -> list[list[int]]:
        _check_lengths(encoded, task.length)
        log.info("Compiling the model, and generating.")
        return decode(model, for_each_sample(encoded), settings._replace(stops=stops))

    match task.kind:
        case "text":
            starts = [tokens[1:-1] for tokens in tokenizer.encode(prompts)]
            endings = complete([np.concatenate([opening, start]) for start in starts], {tokenizer.end})
            return [
                tokenizer.decode([*start, *new]) for start, new in zip(for_each_sample(starts), endings, strict=True)
            ]
        case "chat":
            questions = task.prompts([[Message(USER, prompt)] for prompt in prompts])
            return [tokenizer.decode(answer).strip() for answer in complete(questions, task.stops)]
        case "classification":
            log.info("Compiling the model, and classifying.")
            return for_each_sample(classify(model, task, [Example(prompt) for prompt in prompts]))
        case _:
            assert_never(task)


def gather_prompts(prompt: str | Iterable[str], prompts: PathLike | Iterable[str] | None) -> list[str]:
    """Returns the prompts as a list. `prompt` is one or several, and `prompts` is several or the path of their file."""
    if prompts is None:
        given = [prompt] if isinstance(prompt, str) else prompt
    elif not isinstance(prompt, str) or prompt:
        raise TrainingError("Give either --prompt or --prompts, and not both.")
    else:
        given = read_prompts(as_path(prompts)) if isinstance(prompts, str | os.PathLike | UPath) else prompts
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping) else []
    if not texts:
        raise TrainingError("There are no prompts. Give a text or a list of texts, or their file as `prompts`.")
    for number, text in enumerate(texts, start=1):
        if not isinstance(text, str):
            raise TrainingError(f"Prompt {number:,} is of type {type(text).__name__}. Give each prompt as a string.")
        if _LONE_SURROGATE.search(text):
            raise TrainingError(
                f"Prompt {number:,} has half of a Unicode surrogate pair, as in a cut emoji. Remove it."
            )
    return texts


def check_sampling_settings(settings: DecodingSettings) -> None:
    """Refuses sampling options that are out of range, or that the others would leave without effect."""
    if not 0 <= settings.temperature < math.inf or (settings.seed or 0) < 0:
        raise TrainingError("--temperature and --seed start at 0, and must be finite.")
    if not 0 < settings.top_p <= 1:
        raise TrainingError(f"--top-p is {settings.top_p:g}. Give a share above 0 and up to 1, such as 0.95.")
    if not isinstance(settings.top_k, numbers.Integral) or settings.top_k < 0:
        raise TrainingError(f"--top-k is {settings.top_k}. Give a whole number of tokens, or 0 for no limit.")
    if not 0 < settings.repetition_penalty < math.inf:
        raise TrainingError(
            f"--repetition-penalty is {settings.repetition_penalty:g}. Give a number above 0: 1 is no penalty, and "
            "more discourages repeats."
        )
    limits_the_tokens = settings.top_p < 1 or settings.top_k > 0
    if settings.beams > 1 and settings.temperature:
        raise TrainingError("--beams searches for the likeliest text, and --temperature samples. Give one of them.")
    if settings.beams > 1 and (limits_the_tokens or settings.repetition_penalty != 1):
        raise TrainingError("--beams takes no --top-p, --top-k or --repetition-penalty. Leave out one or the other.")
    if limits_the_tokens and not settings.temperature:
        raise TrainingError("--top-p and --top-k apply only when sampling. Add a temperature, as in --temperature 1.")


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


def _check_lengths(prompts: Sequence[np.ndarray], limit: int) -> None:
    for number, tokens in enumerate(prompts, start=1):
        which = "The prompt" if len(prompts) == 1 else f"Prompt {number:,}"
        if not len(tokens):
            raise TrainingError(f"{which} is refused by the model's chat template. Change it, or add --no-chat.")
        if len(tokens) > limit:
            raise TrainingError(f"{which} has {len(tokens):,} tokens, and the model allows {limit:,}. Shorten it.")


def _tokens_before_a_text(model: Model, task: Task, label: str | None) -> np.ndarray:
    """Returns the begin token, with the label's line if the model was trained to write to a label."""
    labels = model.notes.get(LABELS_MARK) if task.kind == "text" else None
    if label is not None and not labels:
        raise TrainingError("--label is for a model that was trained with task.kind=text and labels. Leave it out.")
    writer = WholeTextTask(model.tokenizer, task.length, labels)
    number = writer.prompt_number(Example("", label=None if label is None else str(label)))
    if number is None:
        raise TrainingError(f"This model writes to a label. Give --label one of: {', '.join(writer.labels)}.")
    return writer.prompts[number]


def _task_of(model: Model, chat: bool | None) -> Task:
    """Returns the task of a model that comes without a config. `chat` overrides how a language model was trained."""
    tokenizer, length, labels = model.tokenizer, model.architecture.sizes.positions, model.architecture.labels
    if labels:
        return ClassificationTask(tokenizer, length, labels)
    if chat is None:
        chat = model.notes.get(TASK_MARK) == "chat"
    return ChatTask(tokenizer, length) if chat else TextTask(tokenizer, length)
