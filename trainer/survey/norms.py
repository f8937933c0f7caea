"""Measures the norm of each user's gradient, averaged over some of their examples, as the first step would find it."""

import functools
import logging
import sys
from collections.abc import Sequence

import jax
import numpy as np
from tqdm import tqdm

from pipelines.dataset import Split
from trainer.data import feed
from trainer.models.lazy_tensor import cast, place
from trainer.models.network import Rows, Weights
from trainer.privacy import batching
from trainer.privacy.batching import Shape, Unit
from trainer.privacy.clipping import ClipRule
from trainer.privacy.gradients import clip_units
from trainer.privacy.sampling import Draw, shuffled_examples
from trainer.privacy.secret import Secret
from trainer.step.dtypes import device_dtypes
from trainer.step.shapes import shapes_for
from trainer.step.tactics import TacticsChooser
from trainer.training.setup import Setup

log = logging.getLogger("usertune")

_TOKENS_AT_ONCE = 256
_BUCKETS = 2


def user_norms(
    setup: Setup, split: Split, users: Sequence[int], group_sizes: Sequence[int], secret: Secret
) -> np.ndarray:
    """Returns the norms as [group sizes, users].

    A user's smaller groups are the first examples of the larger ones, which keeps the ratio of their norms steady.
    """
    largest = max(group_sizes)
    draws = [Draw(user, tuple(shuffled_examples(split, user, secret, "survey")[:largest].tolist())) for user in users]
    groups = feed.read_units(split, draws, setup.task, setup.config.model, secret, 0)

    def prefixes(group_size: int) -> list[tuple[int, int]]:
        """Returns, for each user, their index and how many of their examples make a group of this size."""
        return [(index, min(group_size, len(group))) for index, group in enumerate(groups)]

    # A user with few examples has the same group at several sizes, and it is measured once.
    distinct = sorted({prefix for group_size in group_sizes for prefix in prefixes(group_size)})
    norms = unit_norms(setup, [groups[index][:count] for index, count in distinct], largest)
    norm_of = dict(zip(distinct, norms, strict=True))
    return np.array([[norm_of[prefix] for prefix in prefixes(group_size)] for group_size in group_sizes])


def unit_norms(setup: Setup, units: Sequence[Unit], examples_per_unit: int) -> np.ndarray:
    """Returns the norm of each unit's gradient, from the code that clips it in training.

    Each depends on its unit alone, down to the rounding, since its own length decides the shape that it runs in.
    """
    config, network = setup.config, setup.network
    chooser = TacticsChooser(network, config, jax.devices()[0])
    dtypes = device_dtypes(network, "float32", setup.stored_dtypes)
    weights = place({name: cast(weight, dtypes[name]) for name, weight in setup.starting_weights().items()})
    trainable, frozen = network.split_trainable(weights | jax.jit(network.tuning.step_weights)(weights, np.int32(0)))

    @functools.partial(jax.jit, static_argnums=0)
    def norms_of(shape: Shape, trainable: Weights, frozen: Weights, rows: Rows) -> jax.Array:
        _, clipped = clip_units(chooser.row_loss(shape, frozen), trainable, rows, ClipRule(1.0), chooser.ghosts(shape))
        return clipped.norms_U

    length = config.model.sequence_length
    microbatch_size = config.execution.microbatch_size or max(1, _TOKENS_AT_ONCE // length)
    shapes = shapes_for(length, examples_per_unit, microbatch_size, _BUCKETS)
    needed = batching.shapes_needed(units, shapes)
    norms = np.empty(len(units))
    quiet = not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty())
    # No count is shown, since the size of the sample is secret.
    with tqdm(total=len(units), bar_format="Measuring gradients {percentage:.0f}%", disable=quiet) as bar:
        for shape_index, shape in enumerate(shapes):
            in_this_shape = np.flatnonzero(needed == shape_index)
            for start in range(0, len(in_this_shape), shape.units):
                members = in_this_shape[start : start + shape.units]
                rows = batching.pack([units[member] for member in members], shape)
                norms[members] = np.asarray(norms_of(shape, trainable, frozen, rows))[: len(members)]
                bar.update(len(members))
    return norms
