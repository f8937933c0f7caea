"""One training step: sum the clipped gradients, add noise once, divide by the expected size, update."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from accounting import Mechanism
from trainer.config import Config
from trainer.hardware import devices, hosts
from trainer.models.network import Network, Weights
from trainer.privacy import batching
from trainer.privacy.adaptive_clipping import next_clip_norm
from trainer.privacy.batching import Unit
from trainer.privacy.clipping import Gradients
from trainer.privacy.gradients import Tally
from trainer.privacy.noise import add_noise, noise_program
from trainer.privacy.secret import Secret
from trainer.step import tactics
from trainer.step.optimizers import make_optimizer
from trainer.step.summation import Summation


class _Usual(NamedTuple):
    tokens: int
    buckets: int
    least_units: int
    stretch: int


_ON_CPUS = _Usual(tokens=512, buckets=8, least_units=8, stretch=2)
_ON_ACCELERATORS = _Usual(tokens=4096, buckets=4, least_units=1, stretch=1)


class State(NamedTuple):
    """All that a checkpoint holds of the devices' memory."""

    weights: Weights
    optimizer: Any
    clip_norm: Any


class Step:
    """Without a `mechanism`, nothing is clipped or noised."""

    def __init__(self, network: Network, mesh: Mesh, config: Config, mechanism: Mechanism | None) -> None:
        self._network, self._mesh, self._mechanism, self._dtype = network, mesh, mechanism, config.execution.dtype
        self._optimizer, self._privacy = make_optimizer(config.training), config.privacy
        self._on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._top_up = mechanism is None or self._rounding_is_negligible()
        self.divisor = mechanism.divisor if mechanism else plain_batch_size(config)
        self.remat = bool(config.execution.remat)
        self._choose_shapes(config)
        self.families = self._families(config)
        self.sum = Summation(network, mesh, config, private=mechanism is not None)
        weights = devices.abstract(mesh, {name: network.shapes[name] for name in network.kept_names}, "float32")
        clip_norm = devices.abstract_scalar(mesh)
        shardings = devices.shardings_of(mesh, State(weights, jax.eval_shape(self._optimizer.init, weights), clip_norm))
        self._new_optimizer = jax.jit(self._optimizer.init, out_shardings=shardings.optimizer)
        self.abstract_state = State(weights, jax.eval_shape(self._new_optimizer, weights), clip_norm)
        of_step = jax.eval_shape(network.method.for_step, weights | self.sum.abstract_frozen, np.int32(0))
        self._for_step = jax.jit(network.method.for_step, out_shardings=devices.shardings_of(mesh, of_step))
        self._abstract_of_step = jax.eval_shape(self._for_step, weights | self.sum.abstract_frozen, np.int32(0))
        self.update = jax.jit(self._update, out_shardings=shardings, donate_argnums=0)

    def first_state(self, weights: Weights) -> State:
        kept = devices.place(self._mesh, {name: weights[name] for name in self._network.kept_names})
        clip_norm = devices.place(self._mesh, np.array(self._privacy.clip_norm, np.float32))
        return State(kept, self._new_optimizer(kept), clip_norm)

    def frozen(self, weights: Weights) -> Weights:
        names = self._network.frozen_names
        return devices.place(self._mesh, {name: weights[name].astype(self._dtype, copy=False) for name in names})

    def __call__(
        self, state: State, frozen: Weights, units: Sequence[Unit], secret: Secret, number: int
    ) -> tuple[State, Tally]:
        """`units` are this host's share of the step's."""
        own_devices, by_token = len(self._mesh.local_devices), self._mechanism is None
        microbatches = batching.microbatches(units, self.shapes, own_devices, by_token, self.families, hosts.gather)
        weights = frozen | state.weights
        of_step = self._for_step(weights, np.int32(number)) if self._abstract_of_step else {}
        sums, tally = self.sum(*self._network.parted(weights | of_step), state.clip_norm, microbatches)
        if mechanism := self._mechanism:
            sums = add_noise(sums, mechanism.sum_noise(number), secret, number, mechanism.noise_draws)
            if mechanism.count_noise:
                clip_norm = next_clip_norm(state.clip_norm, tally, mechanism, self._privacy, secret, number)
                state = state._replace(clip_norm=clip_norm)
        return self.update(state, sums, of_step), tally

    def _update(self, state: State, sums: Gradients, of_step: Weights) -> State:
        mean = {name: total / self.divisor for name, total in sums.items()}
        mean = self._network.method.kept_gradients(mean, of_step)
        updates, optimizer = self._optimizer.update(mean, state.optimizer, state.weights)
        return state._replace(weights=optax.apply_updates(state.weights, updates), optimizer=optimizer)  # type: ignore[arg-type]

    def _choose_shapes(self, config: Config) -> None:
        length, execution, mechanism = config.model.sequence_length, config.execution, self._mechanism
        group_size = mechanism.group_size if mechanism and mechanism.method == "uls" else 1
        usual = _ON_CPUS if self._on_cpu else _ON_ACCELERATORS
        expected = math.ceil(self.divisor / self._mesh.size)
        self.usual_microbatch_size = max(1, min(usual.tokens // length, expected * group_size))
        self.microbatch_size = execution.microbatch_size or self.usual_microbatch_size
        # A step's last microbatch is half empty on average, so none takes a large part of the step.
        most_units = max(self.microbatch_size, expected // 8, usual.least_units)
        # Without topping up, each shape ends in a microbatch that is half empty.
        worthwhile = usual.buckets if self._top_up else max(1, expected // (2 * self.microbatch_size))
        buckets = execution.buckets or min(usual.buckets, worthwhile)
        stretch = 1 if execution.microbatch_size else usual.stretch
        self.shapes = batching.shapes_for(length, group_size, self.microbatch_size, buckets, most_units, stretch)

    def _rounding_is_negligible(self) -> bool:
        """A unit's rounding changes with its shape, so one user could move others by pushing them into other shapes.

        That matters below true float32, which accelerators' products are; where a tiny clip norm, or a layer's own,
        scales up a gradient that is all rounding; and where it can carry a norm across a threshold that is counted.
        """
        privacy = self._privacy
        return self._on_cpu and self._dtype == "float32" and privacy.clipping == "flat" and privacy.clip_norm >= 1e-3

    def _families(self, config: Config) -> list[int]:
        """Numbers the shapes so that a unit adds the same to the sum in any shape that has its number."""
        if not self._top_up:
            return list(range(len(self.shapes)))
        if not self._mechanism:
            return [0] * len(self.shapes)
        # Only a ghost's norm has a floor, so a unit is scaled differently where other matrices are ghosts.
        device = self._mesh.devices.flat[0]
        ghosts = [tactics.ghosts_for(self._network, config, shape, device) for shape in self.shapes]
        return list(itertools.accumulate((one != other for one, other in itertools.pairwise(ghosts)), initial=0))

    def peaks(self) -> Iterator[int]:
        """The bytes on one device during each of the step's programs, which this compiles."""
        state, summation, of_step = self.abstract_state, self.sum, self._abstract_of_step
        held = devices.bytes_on_each((state, summation.abstract_frozen, summation.abstract_running, of_step))

        def peak(program: jax.stages.Compiled) -> int:
            needs: Any = program.memory_analysis()
            return held + needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes

        # A CPU has room to spare or to swap, so rarer shapes wait until they are needed.
        longest = max(self.shapes, key=lambda shape: (shape.length, shape.pieces))
        shapes = dict.fromkeys([self.shapes[-1], longest]) if self._on_cpu else self.shapes[::-1]
        yield from (peak(summation.program(shape)) for shape in shapes)
        if not self._on_cpu:
            yield peak(summation.finish.lower(summation.abstract_running).compile())
            yield peak(self.update.lower(state, summation.abstract_trainable, of_step).compile())
        if self._mechanism and not self._on_cpu:
            largest = max(summation.abstract_trainable.values(), key=lambda weight: weight.size)
            key_8, deviation = np.zeros(8, np.uint32), np.float32(1)
            yield peak(noise_program(largest.sharding).lower(largest, key_8, deviation).compile())


def plain_batch_size(config: Config) -> int:
    """A private config with its method set to none keeps its compute."""
    privacy = config.privacy
    group_size = privacy.group_size if isinstance(privacy.group_size, int) else 1
    return privacy.batch_size or (privacy.cohort_size or 1) * group_size
