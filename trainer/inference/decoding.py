"""Generates text for many prompts at once: greedily, by sampling or by beam search.

Greedy decoding and sampling are in `sampler.py`. The rest of this module is beam search, in which a *beam* is one
candidate continuation of a prompt.

Attention's keys and values are cached, with one row of *slots* for each prompt. The prompt fills the first slots, and
each later step fills one for each beam. A mask shows a beam only the prompt and its own tokens, so no entry is ever
copied when beams branch or die.

Shapes in names: B rows, S tokens of one pass through the model, K beams, N best next tokens, C slots, D the model's
width, V the vocabulary.
"""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from trainer.inference.layered import LayerCache, LayeredModel
from trainer.inference.sampler import Sampler, default_rows
from trainer.inference.settings import DecodingSettings
from trainer.models.attention import over_cache
from trainer.models.storage import Model

__all__ = ["MAX_BEAMS", "DecodingSettings", "decode"]

log = logging.getLogger("usertune")

MAX_BEAMS = 64
# Prompts are padded to a multiple of this many tokens.
_PROMPT_ALIGNMENT = 8


class _Beam(NamedTuple):
    """One candidate continuation of a prompt."""

    tokens: tuple[int, ...]
    log_probability: float
    # The cache slots of all its tokens but the last, which has not been through the model yet.
    slots: tuple[int, ...]

    @property
    def score(self) -> float:
        """The mean log probability of its tokens, by which finished beams are ranked."""
        return self.log_probability / len(self.tokens)


class _PassInputs(NamedTuple):
    """What one pass through the model reads."""

    tokens_BxS: np.ndarray
    positions_BxS: np.ndarray
    # The cache slots that each token may attend to.
    visible_BxSxC: np.ndarray
    # The indices, among a row's S tokens, of those whose next token is wanted.
    last_indices_BxK: np.ndarray


# (the inputs, the first slot that they fill, each layer's cache) -> the best next (log probabilities, tokens).
_Predict = Callable[[_PassInputs, int, list[LayerCache]], Sequence[jax.Array]]


class _BeamSearch:
    """One prompt's search. It follows transformers' defaults: a length penalty of 1, and its rule for when to stop."""

    def __init__(self, prompt_length: int, max_new_tokens: int, settings: DecodingSettings) -> None:
        self.prompt_length = prompt_length
        # Both lists have the best beam first. The search is over when no beam is live.
        self.live = [_Beam(tokens=(), log_probability=0.0, slots=())]
        self.finished: list[_Beam] = []
        self._max_new_tokens = max_new_tokens
        self._settings = settings

    def extend(self, log_probabilities_KxN: np.ndarray, tokens_KxN: np.ndarray, first_slot: int) -> None:
        """Extends each live beam by each of its best next tokens, and keeps the best of the results.

        The live beams' last tokens have just been cached, in order, from `first_slot` on.
        """
        width = self._settings.beams
        candidates = []
        for index, beam in enumerate(self.live):
            # The empty beam that starts the search has no token to cache.
            slots = (*beam.slots, first_slot + index) if beam.tokens else ()
            next_tokens = zip(tokens_KxN[index].tolist(), log_probabilities_KxN[index].tolist(), strict=True)
            for token, log_probability in next_tokens:
                candidates.append(_Beam((*beam.tokens, token), beam.log_probability + log_probability, slots))
        candidates.sort(key=lambda beam: -beam.log_probability)

        newly_finished = [beam for beam in candidates[:width] if self._has_ended(beam)]
        self.finished = sorted(self.finished + newly_finished, key=lambda beam: -beam.score)[:width]
        self.live = [beam for beam in candidates if not self._has_ended(beam)][:width]
        # Stop when enough beams have finished, and the best live one scores no better than the worst of them.
        if self.live and len(self.finished) == width and self.live[0].score <= self.finished[-1].score:
            self.live = []

    def answer(self) -> list[int]:
        """Returns the tokens of the best finished beam, without its stop token."""
        return [token for token in self.finished[0].tokens if token not in self._settings.stops]

    def _has_ended(self, beam: _Beam) -> bool:
        return beam.tokens[-1] in self._settings.stops or len(beam.tokens) == self._max_new_tokens


class _BatchDecoder:
    """Decodes batches of prompts. Each is padded to `rows` prompts of `prompt_slots` tokens, so all compile alike."""

    def __init__(self, model: Model, settings: DecodingSettings, rows: int, prompt_slots: int) -> None:
        self._model = LayeredModel(model)
        self._vocabulary_size = model.tokenizer.size
        self._max_positions = model.architecture.sizes.positions
        self._settings = settings
        self._rows = rows
        self._prompt_slots = prompt_slots
        self._cache_slots = prompt_slots + settings.beams * min(settings.max_new_tokens, self._max_positions)
        self._cache_shape = (rows, self._cache_slots, *self._model.keys.shape)
        self._read_prompts = self._compile(self._inputs_for_prompts([]))
        self._read_beams = self._compile(self._inputs_for_beams([], prompt_slots))

    def decode_batch(self, prompts: Sequence[np.ndarray]) -> list[list[int]]:
        """Returns each prompt's new tokens."""
        searches = [self._start_search(len(prompt)) for prompt in prompts]
        caches = self._model.empty_caches(self._cache_shape)

        def advance(predict: _Predict, inputs: _PassInputs, first_slot: int) -> None:
            log_probabilities_BxKxN, tokens_BxKxN = jax.device_get(predict(inputs, first_slot, caches))
            for row, search in enumerate(searches):
                search.extend(log_probabilities_BxKxN[row], tokens_BxKxN[row], first_slot)

        advance(self._read_prompts, self._inputs_for_prompts(prompts), first_slot=0)
        first_slot = self._prompt_slots
        while any(search.live for search in searches):
            advance(self._read_beams, self._inputs_for_beams(searches, first_slot), first_slot)
            first_slot += self._settings.beams
        return [search.answer() for search in searches]

    def _start_search(self, prompt_length: int) -> _BeamSearch:
        # The last new token never goes through the model, so it needs no position.
        room = self._max_positions + 1 - prompt_length
        return _BeamSearch(prompt_length, min(self._settings.max_new_tokens, room), self._settings)

    def _inputs_for_prompts(self, prompts: Sequence[np.ndarray]) -> _PassInputs:
        """Returns the inputs of the first pass, which reads the whole prompts."""
        tokens_BxS = np.zeros((self._rows, self._prompt_slots), np.int32)
        last_indices_Bx1 = np.zeros((self._rows, 1), np.int32)
        for row, prompt in enumerate(prompts):
            tokens_BxS[row, : len(prompt)] = prompt
            last_indices_Bx1[row] = len(prompt) - 1
        # Padding repeats the last real position, so that it is never past the model's limit.
        positions_BxS = np.minimum(np.arange(self._prompt_slots, dtype=np.int32), last_indices_Bx1)
        causal_SxC = np.tri(self._prompt_slots, self._cache_slots, dtype=bool)
        visible_BxSxC = np.tile(causal_SxC, (self._rows, 1, 1))
        return _PassInputs(tokens_BxS, positions_BxS, visible_BxSxC, last_indices_Bx1)

    def _inputs_for_beams(self, searches: Sequence[_BeamSearch], first_slot: int) -> _PassInputs:
        """Returns the inputs of a later pass, which reads the last token of each live beam."""
        width = self._settings.beams
        tokens_BxK = np.zeros((self._rows, width), np.int32)
        positions_BxK = np.zeros((self._rows, width), np.int32)
        # Every token, padding included, sees the slot that it is about to be cached in.
        own_slot_KxC = np.eye(width, self._cache_slots, first_slot, dtype=bool)
        visible_BxKxC = np.tile(own_slot_KxC, (self._rows, 1, 1))
        for row, search in enumerate(searches):
            for index, beam in enumerate(search.live):
                tokens_BxK[row, index] = beam.tokens[-1]
                positions_BxK[row, index] = search.prompt_length + len(beam.slots)
                visible_BxKxC[row, index, [*range(search.prompt_length), *beam.slots]] = True
        last_indices_BxK = np.tile(np.arange(width, dtype=np.int32), (self._rows, 1))
        return _PassInputs(tokens_BxK, positions_BxK, visible_BxKxC, last_indices_BxK)

    def _compile(self, example: _PassInputs) -> _Predict:
        """Returns the pass through the model for inputs that are shaped like these."""
        length, layout = example.tokens_BxS.size, (np.int32(0), example.visible_BxSxC)
        run_blocks = self._model.compile_pass(_attend_in_each_row, length, self._cache_shape, layout)
        best_next = self._model.compile_head(self._best_next, length, example.last_indices_BxK)

        def predict(inputs: _PassInputs, first_slot: int, caches: list[LayerCache]) -> Sequence[jax.Array]:
            layout = np.int32(first_slot), inputs.visible_BxSxC
            outputs = run_blocks(inputs.tokens_BxS.ravel(), inputs.positions_BxS.ravel(), caches, layout)
            return best_next(outputs, inputs.last_indices_BxK)

        return predict

    def _best_next(
        self, logits_of: Callable[[jax.Array], jax.Array], outputs: jax.Array, last_indices_BxK: jax.Array
    ) -> Sequence[jax.Array]:
        """Returns each beam's best next tokens, as (log probabilities, tokens). `outputs` has the rows end to end."""
        x_BxSxD = outputs.reshape(self._rows, -1, outputs.shape[-1])
        logits_BxKxV = jax.vmap(logits_of)(x_BxSxD[jnp.arange(self._rows)[:, None], last_indices_BxK])
        # The model may have more outputs than the tokenizer has tokens.
        scores_BxKxV = jax.nn.log_softmax(logits_BxKxV)[..., : self._vocabulary_size]
        # Keep enough tokens that a beam's stop tokens cannot crowd out its continuations.
        tokens_to_keep = min(self._settings.beams + len(self._settings.stops), self._vocabulary_size)
        return jax.lax.top_k(scores_BxKxV, tokens_to_keep)


def _attend_in_each_row(
    cache: LayerCache, layout: tuple[jax.Array, jax.Array], *arrays: jax.Array, window: int | None = None
) -> tuple[jax.Array, LayerCache]:
    """Attends within each row's own cache. `arrays` are the queries, keys and values, with the rows end to end."""
    first_slot, visible_BxSxC = layout

    def attend_in_row(cache: LayerCache, visible_SxC: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, LayerCache]:
        caches = [cache]
        mixed = over_cache(caches, first_slot, visible_SxC)(*arrays, window)
        return mixed, caches[0]

    by_row = (array.reshape(*visible_BxSxC.shape[:2], *array.shape[1:]) for array in arrays)
    mixed, cache = jax.vmap(attend_in_row)(cache, visible_BxSxC, *by_row)
    return mixed.reshape(arrays[0].shape), cache


def decode(
    model: Model, prompts: Sequence[np.ndarray], settings: DecodingSettings, title: str = "Decoding"
) -> list[list[int]]:
    """Returns each prompt's new tokens, without the stop token. `title` labels the progress bar.

    A prompt must have at least 1 token, and at most as many as the model has positions.
    """
    rows = min(len(prompts), max(1, default_rows() // settings.beams))
    complete = _sample if settings.beams == 1 else _search
    show_progress = rows < len(prompts) and log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    numbered_answers = complete(model, prompts, settings, rows)
    answers = dict(tqdm(numbered_answers, desc=title, total=len(prompts), unit="text", disable=not show_progress))
    return [answers[index] for index in range(len(prompts))]


def _sample(
    model: Model, prompts: Sequence[np.ndarray], settings: DecodingSettings, rows: int
) -> Iterator[tuple[int, list[int]]]:
    """Yields each prompt's index with its greedy or sampled answer, as they end."""
    for completion in Sampler(model, settings, max(map(len, prompts)), rows)(enumerate(prompts)):
        yield completion.number, completion.tokens


def _search(
    model: Model, prompts: Sequence[np.ndarray], settings: DecodingSettings, rows: int
) -> Iterator[tuple[int, list[int]]]:
    """Yields each prompt's index with its best beam, a batch at a time."""
    prompt_slots = math.ceil(max(map(len, prompts)) / _PROMPT_ALIGNMENT) * _PROMPT_ALIGNMENT
    decoder = _BatchDecoder(model, settings, rows, prompt_slots)
    # A batch takes as long as its longest answer, and prompts of similar length tend to get answers of similar length.
    indices_by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for start in range(0, len(prompts), rows):
        batch_indices = indices_by_length[start : start + rows]
        yield from zip(batch_indices, decoder.decode_batch([prompts[index] for index in batch_indices]), strict=True)
