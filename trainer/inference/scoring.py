"""A model's loss on each of some examples, on one device of this host."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from trainer.models import attention
from trainer.models.loss import cross_entropy
from trainer.models.network import Network, Rows, Tactics, Weights
from trainer.models.storage import Model
from trainer.privacy import batching
from trainer.privacy.batching import Shape, Unit

log = logging.getLogger("usertune")

_TOKENS_IN_A_ROW = 512
_ROW_LENGTHS = 8

# Audits and sweeps score many models of one shape, which then compile once.
_scorers: dict[tuple[str, int], "Scorer"] = {}


class Score(NamedTuple):
    loss: float  # summed over the example's targets, in nats
    targets: int
    last_guess: int


class Scorer:
    """Examples share rows, so each one's rounding may depend on the others of the same call."""

    def __init__(self, network: Network, length: int) -> None:
        self._device, self._capacity = jax.local_devices()[0], max(length, _TOKENS_IN_A_ROW)
        tactics = Tactics(
            attention=lambda positions, causal: attention.within_examples(positions, length, causal),
            scan=self._device.platform != "cpu",
        )

        def each_token(weights: Weights, row: Rows) -> tuple[jax.Array, jax.Array]:
            logits_SxV = network.logits(weights, row.tokens, row.positions, tactics)
            return cross_entropy(logits_SxV, row.targets), logits_SxV.argmax(axis=-1)

        self._each_token = jax.jit(each_token)

    def place(self, weights: Weights) -> Weights:
        return jax.device_put(weights, self._device)

    def __call__(self, weights: Weights, examples: Sequence[np.ndarray]) -> Iterator[Score]:
        stride = math.ceil(self._capacity / _ROW_LENGTHS)
        for unit in self._rows(examples):
            length = math.ceil(batching.tokens_in(unit) / stride) * stride
            row = Rows(*(array[0, 0] for array in batching.pack([unit], Shape(1, 1, length))))
            losses_S, guesses_S = jax.device_get(self._each_token(weights, row))
            start = 0
            for example in unit:
                end, counted = start + len(example) - 1, example[1:] >= 0
                loss = losses_S[start:end].sum(where=counted, dtype=np.float64)
                yield Score(float(loss), int(counted.sum()), int(guesses_S[end - 1]))
                start = end

    def _rows(self, examples: Sequence[np.ndarray]) -> Iterator[Unit]:
        row: Unit = ()
        for example in examples:
            if batching.tokens_in((*row, example)) > self._capacity:
                yield row
                row = ()
            row += (example,)
        if row:
            yield row


def scores_of(model: Model, examples: Sequence[np.ndarray], length: int, title: str) -> list[Score]:
    if (key := (repr(model.architecture), length)) not in _scorers:
        _scorers[key] = Scorer(Network(model.architecture), length)
    scorer, quiet = _scorers[key], not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty())
    scores = scorer(scorer.place(model.weights), examples)
    return list(tqdm(scores, title, len(examples), unit="example", disable=quiet, leave=False))


def mean_loss(scores: Sequence[Score]) -> float:
    """Per target."""
    return math.fsum(score.loss for score in scores) / sum(score.targets for score in scores)
