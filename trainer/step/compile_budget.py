"""Weighs the time that compiling takes against the time that it saves over a run, from public settings alone.

The rates are rough, and need be no better: a wrong choice here costs about as much as one more compilation.
"""

from collections.abc import Callable
from typing import NamedTuple

from trainer.config import CoreConfig
from trainer.models.network import Network

# The CPU's times are rounded from measurements on 2 cores. The accelerator's, and the padding's share, are estimates.
_OPERATIONS_PER_SECOND_ON_CPUS = 1.5e11
_OPERATIONS_PER_SECOND_ON_ACCELERATORS = 5e13
_SECONDS_PER_SHAPE_ON_ACCELERATORS = 15.0
_SECONDS_PER_SCANNED_SHAPE = 4.0
_SECONDS_PER_UNROLLED_LAYER = 0.35
# A scan copies each layer's weights in and its activations out.
_SHARE_LOST_TO_A_SCAN = 0.15
# With one row length, padding adds about this share to the work. With n lengths, it adds an nth of that.
_SHARE_LOST_TO_PADDING = 0.6


class CompileChoice(NamedTuple):
    """How much is compiled."""

    # The number of row lengths, up to one example's.
    buckets: int
    # Whether one layer is compiled and looped over, rather than each on its own.
    scan: bool


def seconds_of_arithmetic(network: Network, config: CoreConfig, examples_per_device: int, on_cpu: bool) -> float:
    """Estimates the time of a run's steps, if the examples have half the longest length and need no padding."""
    tokens = config.training.steps * examples_per_device * config.model.sequence_length / 2
    operations_per_token = 4 * network.count(network.base_names) + 2 * network.count(network.trainable_names)
    rate = _OPERATIONS_PER_SECOND_ON_CPUS if on_cpu else _OPERATIONS_PER_SECOND_ON_ACCELERATORS
    return tokens * operations_per_token / rate


def quickest_choice(
    run_seconds: float, layers: int, on_cpu: bool, allowed_buckets: range, count_shapes: Callable[[int], int]
) -> CompileChoice:
    """Returns the choice with which compiling and running take the least time together.

    `count_shapes` gives the number of programs for a number of buckets. An accelerator always scans.
    """

    def total_seconds(choice: CompileChoice) -> float:
        running = run_seconds * (1 + _SHARE_LOST_TO_PADDING / choice.buckets)
        if not on_cpu:
            return running + count_shapes(choice.buckets) * _SECONDS_PER_SHAPE_ON_ACCELERATORS
        if choice.scan:
            return running * (1 + _SHARE_LOST_TO_A_SCAN) + count_shapes(choice.buckets) * _SECONDS_PER_SCANNED_SHAPE
        return running + count_shapes(choice.buckets) * layers * _SECONDS_PER_UNROLLED_LAYER

    scans = (False, True) if on_cpu else (True,)
    return min((CompileChoice(buckets, scan) for buckets in allowed_buckets for scan in scans), key=total_seconds)
