"""Chooses the few shapes that a run's microbatches take. More shapes mean less padding, and more compiling."""

import math
from typing import NamedTuple

from jax.sharding import Mesh

from trainer.config import CoreConfig
from trainer.models.network import Network
from trainer.privacy.batching import Shape
from trainer.step import compile_budget
from trainer.step.averaging import Averaging

_LENGTH_MULTIPLE = 8
# However long the run: each compiled shape also takes memory.
_MOST_SHAPES = 28


class _Defaults(NamedTuple):
    tokens_per_microbatch: int
    most_buckets: int
    # The cap on a microbatch's rows is never set below this.
    min_row_cap: int
    stretch: int


_ON_CPUS = _Defaults(tokens_per_microbatch=256, most_buckets=16, min_row_cap=4, stretch=4)
# Each microbatch then passes over a gradient as large as the model, which more tokens must pay for.
_ON_CPUS_WITH_ALL_WEIGHTS = _Defaults(tokens_per_microbatch=512, most_buckets=8, min_row_cap=8, stretch=2)
_ON_ACCELERATORS = _Defaults(tokens_per_microbatch=4096, most_buckets=4, min_row_cap=1, stretch=1)


class MicrobatchShapes(NamedTuple):
    """A run's shapes, and the microbatch size that they are for, counted in examples of full length."""

    shapes: list[Shape]
    microbatch_size: int
    default_microbatch_size: int
    # Whether each shape is compiled as a scan over the layers.
    scan: bool


def choose_shapes(
    network: Network, config: CoreConfig, mesh: Mesh, averaging: Averaging, may_top_up: bool
) -> MicrobatchShapes:
    """Returns the shapes that suit the devices, a step's size and the run's length. What `execution` sets is kept."""
    length, execution = config.model.sequence_length, config.execution
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    defaults = _ON_ACCELERATORS
    if on_cpu:
        defaults = _ON_CPUS_WITH_ALL_WEIGHTS if config.tuning.method == "full" else _ON_CPUS
    units_per_device = math.ceil(averaging.divisor / mesh.size)
    examples_per_device = units_per_device * averaging.examples_per_unit
    default_size = max(1, min(defaults.tokens_per_microbatch // length, examples_per_device))
    microbatch_size = execution.microbatch_size or default_size
    # A step's last microbatch is half empty on average, so no microbatch should take a large part of the step.
    max_rows = max(microbatch_size, units_per_device // 8, defaults.min_row_cap)
    most_buckets = defaults.most_buckets
    if not may_top_up:
        # Every shape then ends in a microbatch that is half empty, so a small step is better off with few shapes.
        most_buckets = min(most_buckets, max(1, units_per_device // (2 * microbatch_size)))
    stretch = 1 if execution.microbatch_size else defaults.stretch

    def shapes_with(buckets: int) -> list[Shape]:
        return shapes_for(length, averaging.examples_per_unit, microbatch_size, buckets, max_rows, stretch)

    while most_buckets > 1 and len(shapes_with(most_buckets)) > _MOST_SHAPES:
        most_buckets -= 1
    choice = compile_budget.quickest_choice(
        compile_budget.seconds_of_arithmetic(network, config, examples_per_device, on_cpu),
        network.architecture.sizes.layers,
        on_cpu,
        allowed_buckets=range(execution.buckets or 1, (execution.buckets or most_buckets) + 1),
        count_shapes=lambda buckets: len(shapes_with(buckets)),
    )
    return MicrobatchShapes(shapes_with(choice.buckets), microbatch_size, default_size, choice.scan)


def shapes_for(
    sequence_length: int,
    examples_per_unit: int,
    microbatch_size: int,
    buckets: int,
    max_rows: int | None = None,
    stretch: int = 1,
) -> list[Shape]:
    """Returns shapes in order of capacity, each of which holds about `microbatch_size` examples of full length.

    There are `buckets` row lengths up to one example's, and three quarters as many in each doubling after that. A
    lone unit's row may be `stretch` microbatches long, which spares it a last piece that is mostly padding. A unit
    that is longer still gets the last shape, of several pieces.
    """
    tokens = microbatch_size * sequence_length
    max_examples_in_a_row = stretch * microbatch_size
    longest_row = min(examples_per_unit, max_examples_in_a_row) * sequence_length
    lengths = _row_lengths(0, sequence_length, buckets, limit=sequence_length)
    while max(lengths) < longest_row:
        lengths |= _row_lengths(max(lengths), 2 * max(lengths), max(1, buckets * 3 // 4), limit=longest_row)
    shapes = []
    for length in sorted(lengths):
        rows = max(1, tokens // length)
        shapes.append(Shape(units=min(rows, max_rows or rows), pieces=1, length=length))
    if examples_per_unit > max_examples_in_a_row:
        shapes.append(Shape(units=1, pieces=math.ceil(examples_per_unit / microbatch_size), length=tokens))
    return shapes


def _row_lengths(low: int, high: int, count: int, limit: int) -> set[int]:
    """Returns up to `count` evenly spaced lengths above `low`, each rounded up to a multiple of 8 or cut to `limit`."""
    exact_lengths = (low + (high - low) * number / count for number in range(1, count + 1))
    return {min(math.ceil(length / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE, limit) for length in exact_lengths}
