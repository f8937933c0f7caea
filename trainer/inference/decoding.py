"""Greedy, sampled and beam decoding of many prompts at once, over a cache of keys and values.

A prompt's beams share one row of the cache. Each sees the prompt and its own ancestors, so no entry is ever copied.
"""

import logging
import math
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from trainer.models.attention import Cache, over_cache
from trainer.models.layers import Stacking
from trainer.models.network import Network, Weights
from trainer.models.storage import Model

log = logging.getLogger("usertune")

MAX_BEAMS = 64
_BEAMS_AT_ONCE_ON_CPUS, _BEAMS_AT_ONCE = 64, 512
_ALIGNMENT = 8


class Search(NamedTuple):
    max_new_tokens: int
    stops: Collection[int]
    beams: int = 1
    temperature: float = 0.0
    seed: int | None = None


class _Beam(NamedTuple):
    tokens: tuple[int, ...]
    log_probability: float
    slots: tuple[int, ...]  # in the cache, of all its tokens but the last

    @property
    def score(self) -> float:
        return self.log_probability / len(self.tokens)


class _Prompt:
    """One prompt's search, with transformers' defaults: a length penalty of 1, and its rule for stopping."""

    def __init__(self, length: int, limit: int, search: Search) -> None:
        self.length, self._limit, self._search = length, limit, search
        self.live, self.finished = [_Beam((), 0.0, ())], list[_Beam]()

    def extend(self, log_probabilities_KxN: np.ndarray, tokens_KxN: np.ndarray, first_slot: int) -> None:
        width = self._search.beams
        candidates = [
            _Beam((*beam.tokens, token), beam.log_probability + more, (*beam.slots, slot) if beam.tokens else ())
            for slot, beam, values, tokens in zip(
                range(first_slot, first_slot + width), self.live, log_probabilities_KxN, tokens_KxN, strict=False
            )
            for more, token in zip(values.tolist(), tokens.tolist(), strict=True)
        ]
        candidates.sort(key=lambda beam: -beam.log_probability)
        ended = [*self.finished, *filter(self._has_ended, candidates[:width])]
        self.finished = sorted(ended, key=lambda beam: -beam.score)[:width]
        self.live = [beam for beam in candidates if not self._has_ended(beam)][:width]
        if self.live and len(self.finished) == width and self.live[0].score <= self.finished[-1].score:
            self.live = []

    def _has_ended(self, beam: _Beam) -> bool:
        return beam.tokens[-1] in self._search.stops or len(beam.tokens) == self._limit


class _Decoder:
    def __init__(self, model: Model, search: Search, prompt_slots: int) -> None:
        self._network, self._weights = Network(model.architecture), jax.device_put(model.weights)
        self._search, self._entries, self._prompt_slots = search, model.tokenizer.size, prompt_slots
        self._positions = model.architecture.sizes.positions
        self._capacity = prompt_slots + search.beams * min(search.max_new_tokens, self._positions)
        self._seeds = np.random.default_rng(search.seed)
        self._advance = jax.jit(jax.vmap(self._advance_row, (None, None, 0, 0, 0, 0, 0, 0)), donate_argnums=2)

    def __call__(self, prompts: Sequence[np.ndarray], rows: int) -> Iterator[list[int]]:
        search, start = self._search, self._prompt_slots
        # The last token needs no position.
        limits = (min(search.max_new_tokens, self._positions + 1 - len(prompt)) for prompt in prompts)
        states = [_Prompt(len(prompt), limit, search) for prompt, limit in zip(prompts, limits, strict=True)]
        cache = self._extend(states, [], 0, *self._opening(prompts, rows))
        while any(state.live for state in states):
            cache = self._extend(states, cache, start, *self._sequel(states, rows, start))
            start += search.beams
        for state in states:
            yield [token for token in state.finished[0].tokens if token not in search.stops]

    def _opening(self, prompts: Sequence[np.ndarray], rows: int) -> tuple[np.ndarray, ...]:
        tokens_BxS, last_Bx1 = np.zeros((rows, self._prompt_slots), np.int32), np.zeros((rows, 1), np.int32)
        for row, prompt in enumerate(prompts):
            tokens_BxS[row, : len(prompt)], last_Bx1[row] = prompt, len(prompt) - 1
        visible_SxC = np.tri(self._prompt_slots, self._capacity, dtype=bool)
        positions_BxS = np.minimum(np.arange(self._prompt_slots, dtype=np.int32), last_Bx1)
        return tokens_BxS, positions_BxS, np.tile(visible_SxC, (rows, 1, 1)), last_Bx1

    def _sequel(self, states: Sequence[_Prompt], rows: int, start: int) -> tuple[np.ndarray, ...]:
        width = self._search.beams
        tokens_BxK, positions_BxK = np.zeros((2, rows, width), np.int32)
        visible_BxKxC = np.tile(np.eye(width, self._capacity, start, dtype=bool), (rows, 1, 1))
        for row, state in enumerate(states):
            for place, beam in enumerate(state.live):
                tokens_BxK[row, place], positions_BxK[row, place] = beam.tokens[-1], state.length + len(beam.slots)
                visible_BxKxC[row, place, [*range(state.length), *beam.slots]] = True
        return tokens_BxK, positions_BxK, visible_BxKxC, np.tile(np.arange(width, dtype=np.int32), (rows, 1))

    def _extend(self, states: Sequence[_Prompt], cache: Cache, start: int, *inputs: np.ndarray) -> Cache:
        seeds_B = self._seeds.integers(2**31, size=len(inputs[0]), dtype=np.int32)
        best, cache = self._advance(self._weights, start, cache, seeds_B, *inputs)
        for state, log_probabilities_KxN, tokens_KxN in zip(states, *jax.device_get(best), strict=False):
            state.extend(log_probabilities_KxN, tokens_KxN, start)
        return cache

    def _advance_row(
        self,
        weights: Weights,
        start: jax.Array,
        cache: Cache,
        seed: jax.Array,
        tokens_S: jax.Array,
        positions_S: jax.Array,
        visible_SxC: jax.Array,
        wanted_K: jax.Array,
    ) -> tuple[Sequence[jax.Array], Cache]:
        model, search = self._network.bind(weights), self._search
        x_SxD = model(tokens_S, positions_S, over_cache(cache, start, visible_SxC), Stacking())
        scores_KxV = jax.nn.log_softmax(model.logits(x_SxD[wanted_K]))[:, : self._entries]
        if search.temperature:
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            scores_KxV += search.temperature * jax.random.gumbel(jax.random.key(seed), scores_KxV.shape)
        # Enough that a beam's stops cannot crowd out its continuations.
        return jax.lax.top_k(scores_KxV, min(search.beams + len(search.stops), self._entries)), cache


def decode(model: Model, prompts: Sequence[np.ndarray], search: Search, title: str = "Decoding") -> list[list[int]]:
    """Each prompt's new tokens, without the stop. A prompt has from 1 token to as many as the model has positions."""
    at_once = _BEAMS_AT_ONCE_ON_CPUS if jax.default_backend() == "cpu" else _BEAMS_AT_ONCE
    rows = min(len(prompts), max(1, at_once // search.beams))
    decoder = _Decoder(model, search, math.ceil(max(map(len, prompts)) / _ALIGNMENT) * _ALIGNMENT)
    # Prompts of like length get answers of like length, and a batch lasts as long as its longest.
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    answers: dict[int, list[int]] = {}
    quiet = rows == len(prompts) or not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty())
    for start in tqdm(range(0, len(prompts), rows), desc=title, unit="batch", disable=quiet):
        some = order[start : start + rows]
        answers |= zip(some, decoder([prompts[number] for number in some], rows), strict=True)
    return [answers[number] for number in range(len(prompts))]
