"""Completes a stream of prompts, greedily or by sampling. A row that ends takes the next prompt at once.

Two passes through the model are compiled. One *reads* new prompts into the cache, all but their last tokens: it takes
a fixed number of *segments*, so it holds several short prompts or a large piece of a long one. The other is a *step*,
which reads the last token of every row and chooses the next.

Shapes in names: B rows, C slots of a row, G segments, L tokens of a segment, D the model's width, V the vocabulary.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.inference.layered import LayerCache, LayeredModel
from trainer.inference.next_token import choose_tokens
from trainer.inference.row_cache import attend_over_rows
from trainer.inference.settings import DecodingSettings
from trainer.models.storage import Model

_ROWS_ON_CPUS = 64
_ROWS_ON_ACCELERATORS = 512
# A pass that reads prompts has a segment for every 8 rows, and the longest prompt fills 8 segments if they can hold it.
_ROWS_PER_SEGMENT = 8
_SEGMENTS_PER_PROMPT = 8
_SHORTEST_SEGMENT = 4
_LONGEST_SEGMENT = 32


class Completion(NamedTuple):
    """What the model added to one prompt."""

    # The number that came with the prompt.
    number: int
    # The new tokens, without the stop token.
    tokens: list[int]
    # Whether the model chose a stop token. If not, it ran out of room.
    has_ended: bool


@dataclasses.dataclass
class _Row:
    """A completion in progress."""

    number: int
    prompt: np.ndarray
    # The most new tokens that it may have, a stop token included.
    room: int
    key_data: np.ndarray
    new_tokens: list[int] = dataclasses.field(default_factory=list)


def default_rows() -> int:
    """Returns how many texts to decode at once on this machine."""
    return _ROWS_ON_CPUS if jax.default_backend() == "cpu" else _ROWS_ON_ACCELERATORS


class Sampler:
    """Completes prompts of 1 to `longest_prompt` tokens, `rows` at a time. Making one compiles all it needs.

    A completion's randomness follows from `settings.seed` and its number alone. Its row, its neighbours and the number
    of rows change only how its logits are rounded. Without a seed, the sampler draws one for all its calls.
    """

    def __init__(self, model: Model, settings: DecodingSettings, longest_prompt: int, rows: int | None = None) -> None:
        self._max_positions = model.architecture.sizes.positions
        if not 1 <= longest_prompt <= self._max_positions:
            raise ValueError(f"The model takes prompts of 1 to {self._max_positions} tokens, not {longest_prompt}.")
        self._rows = default_rows() if rows is None else rows
        if self._rows < 1 or settings.max_new_tokens < 1 or settings.beams != 1:
            raise ValueError("A sampler needs at least one row and one new token, and exactly one beam.")
        self._settings = settings
        self._longest_prompt = longest_prompt
        self._seed = np.random.SeedSequence(settings.seed).entropy
        self._model = LayeredModel(model)
        self._vocabulary_size = model.tokenizer.size

        # The last new token never goes through the model, so it needs no slot and no position.
        self._slots = min(longest_prompt + settings.max_new_tokens - 1, self._max_positions)
        heads, head_width = self._model.keys.shape
        self._cache_shape = (self._rows, heads, self._slots, head_width)
        self._segments_shape = _segments_shape(longest_prompt - 1, self._rows)

        texts_BxC, positions_B, key_data_Bx2 = self._inputs_for_step({})
        compile_pass = self._model.compile_pass
        self._step_pass = compile_pass(attend_over_rows, self._rows, self._cache_shape, (positions_B[:, None], None))
        self._choose = self._model.compile_head(self._next_tokens, self._rows, texts_BxC, positions_B, key_data_Bx2)
        if longest_prompt > 1:
            _, slots_GxL, rows_G = self._empty_segments()
            attend = functools.partial(attend_over_rows, context=longest_prompt - 1)
            self._read_pass = compile_pass(
                attend, slots_GxL.size, self._cache_shape, (slots_GxL, rows_G), only_caches=True
            )

    def __call__(self, prompts: Iterable[tuple[int, np.ndarray]]) -> Iterator[Completion]:
        """Yields the completion of each (number, tokens) as it ends. A prompt is taken only when a row is free."""
        waiting = iter(prompts)
        caches = self._model.empty_caches(self._cache_shape)
        running: dict[int, _Row] = {}
        # The prompt that each row's cache begins with. A row that gets the same one again need not read it.
        cached_prompts: dict[int, np.ndarray] = {}
        while True:
            unread = {}
            free_rows = [index for index in range(self._rows) if index not in running]
            for index, (number, prompt) in zip(free_rows, waiting, strict=False):
                row = running[index] = self._start_row(number, prompt)
                if not np.array_equal(cached_prompts.get(index, ()), row.prompt):
                    unread[index] = row.prompt
            if not running:
                return
            cached_prompts = {index: row.prompt for index, row in running.items()}
            for segments in self._in_segments(unread):
                self._read(caches, *segments)
            tokens_B = self._step(caches, *self._inputs_for_step(running))
            yield from self._extend(running, tokens_B.tolist())

    def _start_row(self, number: int, prompt: np.ndarray) -> _Row:
        if not 1 <= len(prompt) <= self._longest_prompt:
            raise ValueError(f"Prompt {number} has {len(prompt)} tokens, and not 1 to {self._longest_prompt}.")
        room = min(self._settings.max_new_tokens, self._max_positions + 1 - len(prompt))
        key_data = np.random.SeedSequence(self._seed, spawn_key=(number,)).generate_state(2)
        return _Row(number, np.array(prompt, np.int32), room, key_data)

    def _extend(self, running: dict[int, _Row], tokens_B: list[int]) -> Iterator[Completion]:
        """Adds its token to each running row, and takes out and yields those that are complete."""
        for index, row in list(running.items()):
            has_ended = tokens_B[index] in self._settings.stops
            if not has_ended:
                row.new_tokens.append(tokens_B[index])
            if has_ended or len(row.new_tokens) == row.room:
                del running[index]
                yield Completion(row.number, row.new_tokens, has_ended)

    def _in_segments(self, prompts: Mapping[int, np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields the (tokens, slots, rows) of each pass that it takes to read these rows' prompts."""
        count, length = self._segments_shape
        starts = [(row, start) for row, prompt in prompts.items() for start in range(0, len(prompt) - 1, length)]
        for first in range(0, len(starts), count):
            tokens_GxL, slots_GxL, rows_G = self._empty_segments()
            for segment, (row, start) in enumerate(starts[first : first + count]):
                tokens = prompts[row][:-1][start : start + length]
                tokens_GxL[segment, : len(tokens)] = tokens
                slots_GxL[segment, : len(tokens)] = np.arange(start, start + len(tokens))
                rows_G[segment] = row
            yield tokens_GxL, slots_GxL, rows_G

    def _empty_segments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the (tokens, slots, rows) of a pass that is all padding."""
        shape = self._segments_shape
        return np.zeros(shape, np.int32), np.full(shape, self._slots, np.int32), np.zeros(shape[0], np.int32)

    def _inputs_for_step(self, running: Mapping[int, _Row]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each row's text, the position of its last token, and its random key. An idle row has one token."""
        texts_BxC = np.full((self._rows, self._slots), self._vocabulary_size, np.int32)
        texts_BxC[:, 0] = 0
        positions_B = np.zeros(self._rows, np.int32)
        key_data_Bx2 = np.zeros((self._rows, 2), np.uint32)
        for index, row in running.items():
            length = len(row.prompt) + len(row.new_tokens)
            texts_BxC[index, : len(row.prompt)] = row.prompt
            texts_BxC[index, len(row.prompt) : length] = row.new_tokens
            positions_B[index] = length - 1
            key_data_Bx2[index] = row.key_data
        return texts_BxC, positions_B, key_data_Bx2

    def _read(
        self, caches: list[LayerCache], tokens_GxL: np.ndarray, slots_GxL: np.ndarray, rows_G: np.ndarray
    ) -> None:
        """Puts these tokens in the caches."""
        # Padding has a slot past the end, which the model may have no position for.
        positions_GxL = np.minimum(slots_GxL, self._slots - 1)
        self._read_pass(tokens_GxL.ravel(), positions_GxL.ravel(), caches, (slots_GxL, rows_G))

    def _step(
        self, caches: list[LayerCache], texts_BxC: np.ndarray, positions_B: np.ndarray, key_data_Bx2: np.ndarray
    ) -> jax.Array:
        """Puts each row's last token in the caches, and returns its next."""
        last_tokens_B = texts_BxC[np.arange(self._rows), positions_B]
        x_BxD = self._step_pass(last_tokens_B, positions_B, caches, (positions_B[:, None], None))
        return self._choose(x_BxD, texts_BxC, positions_B, key_data_Bx2)

    def _next_tokens(
        self,
        logits_of: Callable[[jax.Array], jax.Array],
        x_BxD: jax.Array,
        texts_BxC: jax.Array,
        positions_B: jax.Array,
        key_data_Bx2: jax.Array,
    ) -> jax.Array:
        # The model may have more outputs than the tokenizer has tokens.
        logits_BxV = logits_of(x_BxD)[:, : self._vocabulary_size]
        if self._settings.never_twice:
            last_tokens_B = texts_BxC[jnp.arange(self._rows), positions_B]
            is_listed_V = jnp.asarray(np.isin(np.arange(self._vocabulary_size), list(self._settings.never_twice)))
            logits_BxV = jnp.where(is_listed_V[last_tokens_B][:, None] & is_listed_V, -jnp.inf, logits_BxV)
        keys_B = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(key_data_Bx2, impl="threefry2x32"), positions_B)
        return choose_tokens(logits_BxV, texts_BxC, keys_B, self._settings)


def _segments_shape(longest: int, rows: int) -> tuple[int, int]:
    """Returns the number and the length of the segments in one pass, for texts of up to `longest` tokens."""
    length = min(max(math.ceil(longest / _SEGMENTS_PER_PROMPT), _SHORTEST_SEGMENT), _LONGEST_SEGMENT)
    enough_for_all_rows = rows * max(1, math.ceil(longest / length))
    return min(max(_SEGMENTS_PER_PROMPT, rows // _ROWS_PER_SEGMENT), enough_for_all_rows), length
