"""Computes a model's loss on each of some examples, on one device of this host."""

import logging
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from trainer.errors import TrainingError
from trainer.hardware import devices
from trainer.models import attention
from trainer.models.encoded import EncodedExample
from trainer.models.family import Architecture
from trainer.models.lazy_tensor import place
from trainer.models.loss import cross_entropy
from trainer.models.network import Network, Rows, Tactics, Weights
from trainer.models.storage import Model
from trainer.privacy import batching
from trainer.privacy.batching import Shape

log = logging.getLogger("usertune")

Result = TypeVar("Result")

_TOKENS_IN_A_ROW = 512
# A row is padded to one of this many lengths, each of which is compiled once.
_ROW_LENGTHS = 8

# Audits and sweeps score many models of one architecture, which then compile only once.
_scorers: dict[tuple[str, int], "Scorer"] = {}


class Score(NamedTuple):
    """What a model makes of one example."""

    loss: float  # summed over the example's targets, in nats
    targets: int
    last_prediction: int  # the likeliest output at the last input, which for a classifier is its label


class Scorer:
    """Scores examples of at most `length` inputs.

    Examples share rows, so each one's rounding may depend on the others in the same call.
    """

    def __init__(self, network: Network, length: int, on_cpu: bool = False) -> None:
        self._device = jax.local_devices(backend="cpu" if on_cpu else None)[0]
        self._row_capacity = max(length, _TOKENS_IN_A_ROW)
        parameters = network.count(network.base_names)
        tactics = Tactics(
            attention=lambda positions, causal: attention.within_examples(positions, length, causal),
            # A scan compiles faster, but copies the blocks' weights, for which a large model may leave no room.
            scan=self._device.platform != "cpu" and parameters < devices.LARGE_MODEL_PARAMETERS,
        )

        def score_tokens(weights: Weights, row: Rows) -> tuple[jax.Array, jax.Array]:
            logits_SxV = network.logits(weights, row.tokens, row.positions, tactics)
            return cross_entropy(logits_SxV, row.targets), logits_SxV.argmax(axis=-1)

        self._score_tokens = jax.jit(score_tokens, compiler_options=devices.inference_options(self._device, parameters))

    def place(self, weights: Weights) -> Weights:
        """Returns the weights on the scorer's device, so that repeated calls do not copy them again."""
        return place(weights, lambda weight: jax.device_put(weight, self._device))

    def __call__(self, weights: Weights, examples: Sequence[EncodedExample]) -> Iterator[Score]:
        """Yields each example's score, in order."""
        for losses, last_prediction in self.by_target(weights, examples):
            yield Score(float(losses.sum(dtype=np.float64)), len(losses), last_prediction)

    def by_target(self, weights: Weights, examples: Sequence[EncodedExample]) -> Iterator[tuple[np.ndarray, int]]:
        """Yields, for each example in order, the loss of each of its targets, and its last prediction."""
        stride = math.ceil(self._row_capacity / _ROW_LENGTHS)
        for members in self._fill_rows(examples):
            length = math.ceil(batching.input_count(members) / stride) * stride
            row = Rows(*(array[0, 0] for array in batching.pack([members], Shape(1, 1, length))))
            losses_S, predictions_S = jax.device_get(self._score_tokens(weights, row))
            start = 0
            for example in members:
                end = start + example.input_count
                yield losses_S[start:end][example.target_mask], int(predictions_S[end - 1])
                start = end

    def _fill_rows(self, examples: Sequence[EncodedExample]) -> Iterator[tuple[EncodedExample, ...]]:
        """Yields the examples in order, as many at a time as fit in a row."""
        members: tuple[EncodedExample, ...] = ()
        for example in examples:
            if batching.input_count((*members, example)) > self._row_capacity:
                yield members
                members = ()
            members += (example,)
        if members:
            yield members


def scorer_for(architecture: Architecture, length: int) -> Scorer:
    """Returns the scorer that all models of this architecture share."""
    key = repr(architecture), length
    if key not in _scorers:
        _scorers[key] = Scorer(Network(architecture), length)
    return _scorers[key]


def scores_of(model: Model, examples: Sequence[EncodedExample], length: int, title: str) -> list[Score]:
    """Returns each example's score under a model. In a terminal it shows a progress bar with the `title`."""
    scorer = scorer_for(model.architecture, length)
    scores = list(_with_progress(scorer(scorer.place(model.weights), examples), len(examples), title))
    _check_finite(score.loss for score in scores)
    return scores


def target_losses_of(model: Model, examples: Sequence[EncodedExample], length: int, title: str) -> np.ndarray:
    """Returns the loss of every target under a model, with the examples end to end. It shows progress as above."""
    scorer = scorer_for(model.architecture, length)
    scored = _with_progress(scorer.by_target(scorer.place(model.weights), examples), len(examples), title)
    losses = np.concatenate([example_losses for example_losses, _ in scored], dtype=np.float64)
    _check_finite(losses)
    return losses


def _with_progress(results: Iterator[Result], examples: int, title: str) -> Iterable[Result]:
    quiet = not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty())
    return tqdm(results, title, examples, unit="example", disable=quiet, leave=False)


def _check_finite(losses: Iterable[float]) -> None:
    if not all(map(math.isfinite, losses)):
        raise TrainingError("The model's loss is not finite, so its training diverged. Lower the learning rate.")


def mean_loss(scores: Sequence[Score]) -> float:
    """Returns the loss per target, over all the examples together."""
    return math.fsum(score.loss for score in scores) / sum(score.targets for score in scores)


def macro_f1(right_K: np.ndarray, true_K: np.ndarray, predicted_K: np.ndarray) -> np.ndarray:
    """Returns the mean F1 in percent, from each label's counts. A label that never occurs nor is given is left out."""
    mentions_K = true_K + predicted_K
    f1_K = np.divide(2 * right_K, mentions_K, out=np.zeros_like(mentions_K), where=mentions_K > 0)
    return 100 * f1_K.sum(axis=-1) / (mentions_K > 0).sum(axis=-1)
