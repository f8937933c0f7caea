"""The norm of each user's gradient, averaged over G of their examples, as the first training step would find it."""

import functools
import logging
import sys
from collections.abc import Sequence

import jax
import numpy as np
from tqdm import tqdm

from pipelines.dataset import Split
from trainer.config import Config
from trainer.data import feed
from trainer.data.tasks import task_for
from trainer.models.network import Network, Rows, Weights
from trainer.models.storage import Model
from trainer.privacy import batching
from trainer.privacy.batching import Shape, Unit
from trainer.privacy.clipping import Clip
from trainer.privacy.gradients import clip_units
from trainer.privacy.sampling import Draw, shuffled_examples
from trainer.privacy.secret import Secret
from trainer.step import tactics

log = logging.getLogger("usertune")

_TOKENS_AT_ONCE = 256
_BUCKETS = 2


def user_norms(
    split: Split, users: Sequence[int], group_sizes: Sequence[int], model: Model, config: Config, secret: Secret
) -> np.ndarray:
    """[group sizes, users]. A smaller group is part of each larger one, so that their ratio is steady."""
    largest = max(group_sizes)
    draws = [Draw(user, tuple(shuffled_examples(split, user, secret, "survey")[:largest].tolist())) for user in users]
    groups = feed.read_units(split, draws, task_for(config, model.tokenizer), config.model, secret, 0)
    wanted = [[(user, min(size, len(group))) for user, group in enumerate(groups)] for size in group_sizes]
    distinct = sorted({prefix for row in wanted for prefix in row})
    norms = unit_norms([groups[user][:count] for user, count in distinct], largest, model, config)
    by_prefix = dict(zip(distinct, norms, strict=True))
    return np.array([[by_prefix[prefix] for prefix in row] for row in wanted])


def unit_norms(units: Sequence[Unit], group_size: int, model: Model, config: Config) -> np.ndarray:
    """Each depends on its unit alone, down to the rounding, since its own length decides its shape."""
    network, length, device = Network(model.architecture, config.tuning), config.model.sequence_length, jax.devices()[0]
    weights = jax.device_put(model.weights | network.initial(network.added_names, config.training.init_seed))
    trainable, frozen = network.parted(weights | jax.jit(network.method.for_step)(weights, np.int32(0)))

    @functools.partial(jax.jit, static_argnums=0)
    def norms_of(shape: Shape, trainable: Weights, frozen: Weights, rows: Rows) -> jax.Array:
        def loss(weights: Weights, row: Rows) -> jax.Array:
            return network.row_loss(frozen | weights, row, tactics.tactics_for(network, config, shape, device))

        ghosts = tactics.ghosts_for(network, config, shape, device)
        return clip_units(loss, trainable, rows, Clip(1.0), ghosts)[1].norms_U

    microbatch_size = config.execution.microbatch_size or max(1, _TOKENS_AT_ONCE // length)
    shapes = batching.shapes_for(length, group_size, microbatch_size, _BUCKETS)
    needs, norms = batching.shapes_needed(units, shapes), np.empty(len(units))
    quiet = not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty())
    # No count is shown, since the sample's size is part of its secret.
    with tqdm(total=len(units), bar_format="Measuring gradients {percentage:.0f}%", disable=quiet) as bar:
        for index, shape in enumerate(shapes):
            members = np.flatnonzero(needs == index)
            for start in range(0, len(members), shape.units):
                some = members[start : start + shape.units]
                rows = batching.pack([units[member] for member in some], shape)
                norms[some] = np.asarray(norms_of(shape, trainable, frozen, rows))[: len(some)]
                bar.update(len(some))
    return norms
