"""Completes a stream of prompts, greedily or by sampling. A row that ends takes the next prompt at once.

Two passes through the model are compiled. One *reads* new prompts into the cache, all but their last tokens: it takes
a fixed number of *segments*, so it holds several short prompts or a large piece of a long one. The other is a *step*,
which reads the last token of every row and chooses the next.

Shapes in names: B rows, C slots of a row, G segments, L tokens of a segment, D the model's width, V the vocabulary.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trainer.hardware import devices
from trainer.inference.next_token import choose_tokens
from trainer.inference.row_cache import RowCache, cache_shapes, over_rows
from trainer.inference.settings import DecodingSettings
from trainer.models.lazy_tensor import place
from trainer.models.network import Network, Weights
from trainer.models.stacking import Stacking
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
        self._network = Network(model.architecture)
        self._weights = place(model.weights)
        self._vocabulary_size = model.tokenizer.size

        # The last new token never goes through the model, so it needs no slot and no position.
        self._slots = min(longest_prompt + settings.max_new_tokens - 1, self._max_positions)
        self._cache_shapes = cache_shapes(self._network, self._weights, self._rows, self._slots)
        self._segments_shape = _segments_shape(longest_prompt - 1, self._rows)

        options = devices.inference_options(jax.local_devices()[0], self._network.count(self._network.base_names))
        cache = [(layer, layer) for layer in self._cache_shapes]

        def compiled(function: Callable[..., Any], inputs: tuple[np.ndarray, ...]) -> jax.stages.Compiled:
            # The cache is donated, so that it is updated in place.
            return jax.jit(function, donate_argnums=1).lower(self._weights, cache, *inputs).compile(options)

        self._step = compiled(self._choose_next_tokens, self._inputs_for_step({}))
        if longest_prompt > 1:
            self._read = compiled(self._read_segments, self._empty_segments())

    def __call__(self, prompts: Iterable[tuple[int, np.ndarray]]) -> Iterator[Completion]:
        """Yields the completion of each (number, tokens) as it ends. A prompt is taken only when a row is free."""
        waiting = iter(prompts)
        cache = [(jnp.zeros_like(layer), jnp.zeros_like(layer)) for layer in self._cache_shapes]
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
                cache = self._read(self._weights, cache, *segments)
            tokens_B, cache = self._step(self._weights, cache, *self._inputs_for_step(running))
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

    def _read_segments(
        self, weights: Weights, cache: RowCache, tokens_GxL: jax.Array, slots_GxL: jax.Array, rows_G: jax.Array
    ) -> RowCache:
        """Returns the cache with these tokens in it."""
        attend = over_rows(cache, slots_GxL, rows_G, context=self._longest_prompt - 1)
        # Padding has a slot past the end, which the model may have no position for.
        positions_GxL = jnp.minimum(slots_GxL, self._slots - 1)
        self._network.bind(weights)(tokens_GxL.ravel(), positions_GxL.ravel(), attend, Stacking())
        return cache

    def _choose_next_tokens(
        self, weights: Weights, cache: RowCache, texts_BxC: jax.Array, positions_B: jax.Array, key_data_Bx2: jax.Array
    ) -> tuple[jax.Array, RowCache]:
        """Returns each row's next token, and the cache with its last token in it."""
        model = self._network.bind(weights)
        last_tokens_B = texts_BxC[jnp.arange(self._rows), positions_B]
        x_BxD = model(last_tokens_B, positions_B, over_rows(cache, positions_B[:, None]), Stacking())
        # The model may have more outputs than the tokenizer has tokens.
        logits_BxV = model.logits(x_BxD)[:, : self._vocabulary_size]
        if self._settings.never_twice:
            is_listed_V = jnp.asarray(np.isin(np.arange(self._vocabulary_size), list(self._settings.never_twice)))
            logits_BxV = jnp.where(is_listed_V[last_tokens_B][:, None] & is_listed_V, -jnp.inf, logits_BxV)
        keys_B = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(key_data_Bx2, impl="threefry2x32"), positions_B)
        return choose_tokens(logits_BxV, texts_BxC, keys_B, self._settings), cache


def _segments_shape(longest: int, rows: int) -> tuple[int, int]:
    """Returns the number and the length of the segments in one pass, for texts of up to `longest` tokens."""
    length = min(max(math.ceil(longest / _SEGMENTS_PER_PROMPT), _SHORTEST_SEGMENT), _LONGEST_SEGMENT)
    enough_for_all_rows = rows * max(1, math.ceil(longest / length))
    return min(max(_SEGMENTS_PER_PROMPT, rows // _ROWS_PER_SEGMENT), enough_for_all_rows), length
