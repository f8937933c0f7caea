"""One training step on a mesh: lay the units out, average their gradients, and apply the optimizer.

What makes the average private is in `trainer.privacy.private_mean`. This module adds shapes, sharding and memory.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from trainer.config import CoreConfig
from trainer.hardware import devices, hosts
from trainer.models.lazy_tensor import cast, place
from trainer.models.network import Network, Rows, Weights
from trainer.privacy import batching
from trainer.privacy.batching import Unit
from trainer.privacy.clipping import Gradients
from trainer.privacy.gaussian import noise_program
from trainer.privacy.gradients import StepStatistics
from trainer.privacy.private_mean import PrivateMean
from trainer.privacy.secret import Secret
from trainer.step.averaging import Averaging
from trainer.step.dtypes import StoredDtypes, device_dtypes
from trainer.step.optimizers import make_optimizer
from trainer.step.shapes import choose_shapes
from trainer.step.summation import Summation, Sums
from trainer.step.tactics import TacticsChooser


class TrainState(NamedTuple):
    """All that a checkpoint holds of the devices' memory. The names of the fields are stored."""

    weights: Weights
    optimizer: Any
    clip_norm: Any


class Step:
    """The compiled programs of a run's step. It holds no weights, so making one allocates nothing."""

    def __init__(
        self,
        network: Network,
        mesh: Mesh,
        config: CoreConfig,
        averaging: Averaging,
        stored_dtypes: StoredDtypes | None = None,
    ) -> None:
        self.mesh = mesh
        self.averaging = averaging
        self.remat = bool(config.execution.remat)
        self._network = network
        self._dtypes = device_dtypes(network, config.execution.dtype, stored_dtypes)
        self._optimizer = make_optimizer(config.training)
        device = mesh.devices.flat[0]
        self._on_cpu = device.platform == "cpu"

        true_float32 = self._on_cpu and config.execution.dtype == "float32"
        chosen = choose_shapes(network, config, mesh, averaging, averaging.may_top_up(true_float32))
        self.shapes, self.microbatch_size, self.default_microbatch_size, scan = chosen
        chooser = TacticsChooser(network, config, device, averaging.examples_per_row, scan)
        self.shape_groups = averaging.shape_groups([chooser.ghosts(shape) for shape in self.shapes], true_float32)
        self.summation = Summation(chooser, mesh, averaging, self._dtypes)
        self._build_update_programs()

    def __call__(
        self, state: TrainState, noise_state: Any, frozen: Weights, units: Sequence[Unit], number: int
    ) -> tuple[TrainState, Any, StepStatistics]:
        """Takes step `number`, counted from 0, and returns the next states. It reuses the memory of `state`.

        `units` are this host's share of the step's.
        """
        weights = frozen | state.weights
        step_weights = self._step_weights(weights, np.int32(number)) if self._abstract_step_weights else {}
        trainable, constant = self._network.split_trainable(weights | step_weights)

        def sum_over_units(clip_norm: jax.Array) -> Sums:
            return self.summation(trainable, constant, clip_norm, self.microbatches(units))

        mean = self.averaging(sum_over_units, state.clip_norm, noise_state)
        state = self.update(state._replace(clip_norm=mean.next_clip_norm), mean.gradient, step_weights)
        return state, mean.next_noise_state, mean.statistics

    def microbatches(self, units: Sequence[Unit]) -> Iterator[Rows]:
        """Yields this host's units, laid out in the step's shapes."""
        device_count, by_token = len(self.mesh.local_devices), self.averaging.weighs_by_token
        return batching.microbatches(units, self.shapes, device_count, by_token, self.shape_groups, hosts.gather)

    def first_state(self, weights: Weights) -> TrainState:
        """Returns the state before the first step, on the devices."""
        optimized = self._place(weights, self._network.optimized_names, devices.copy_to_mesh)
        clip_norm = devices.copy_to_mesh(self.mesh, np.array(self.averaging.first_clip_norm, np.float32))
        return TrainState(optimized, self._init_optimizer(optimized), clip_norm)

    def noise_state_before(self, number: int, secret: Secret) -> Any:
        """Returns the state of the noise before step `number`."""
        return self.averaging.init_noise(secret, self.summation.abstract_trainable, number)

    def place_frozen(self, weights: Weights) -> Weights:
        """Returns the weights that training leaves as they are, on the devices."""
        return self._place(weights, self._network.frozen_names, devices.share_with_mesh)

    def _place(self, weights: Weights, names: Sequence[str], put: Callable[[Mesh, np.ndarray], Any]) -> Weights:
        on_demand = {name: cast(weights[name], self._dtypes[name]) for name in names}
        return place(on_demand, lambda weight: put(self.mesh, np.asarray(weight)))

    def peak_bytes(self) -> Iterator[int]:
        """Yields the bytes in use on one device during each of the step's programs, which this compiles."""
        summation = self.summation
        resident = devices.bytes_per_device(
            (self.abstract_state, summation.abstract_frozen, summation.abstract_running, self._abstract_step_weights)
        )
        resident += self.averaging.noise_copies * devices.bytes_per_device(summation.abstract_trainable)
        for program in self._programs_to_measure():
            needs: Any = program.memory_analysis()
            yield resident + needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes

    def _programs_to_measure(self) -> Iterator[jax.stages.Compiled]:
        summation = self.summation
        if self._on_cpu:
            # A CPU has memory to spare or to swap, so only the largest shapes are compiled before they are needed.
            longest = max(self.shapes, key=lambda shape: (shape.length, shape.pieces))
            yield from map(summation.program, dict.fromkeys([self.shapes[-1], longest]))
            return
        yield from map(summation.program, reversed(self.shapes))
        yield summation.finish.lower(summation.abstract_running).compile()
        gradient = summation.abstract_trainable
        yield self.update.lower(self.abstract_state, gradient, self._abstract_step_weights).compile()
        if isinstance(self.averaging, PrivateMean):
            largest = max(gradient.values(), key=lambda weight: weight.size)
            key_8, deviation = np.zeros(8, np.uint32), np.float32(1)
            yield noise_program(largest.sharding).lower(largest, key_8, deviation).compile()

    def _build_update_programs(self) -> None:
        """Makes the programs that start the optimizer, derive a step's own weights, and apply a gradient."""
        mesh, network = self.mesh, self._network
        weights = devices.abstract_arrays(
            mesh, {name: network.shapes[name] for name in network.optimized_names}, self._dtypes
        )
        clip_norm = devices.abstract_scalar(mesh)
        unsharded_state = TrainState(weights, jax.eval_shape(self._optimizer.init, weights), clip_norm)
        shardings = devices.shardings_of(mesh, unsharded_state)
        self._init_optimizer = jax.jit(self._optimizer.init, out_shardings=shardings.optimizer)
        self.abstract_state = TrainState(weights, jax.eval_shape(self._init_optimizer, weights), clip_norm)
        self.update = jax.jit(self._apply_gradient, out_shardings=shardings, donate_argnums=0)

        # RGP derives some weights afresh before each step. The other tuning methods have none.
        arguments = weights | self.summation.abstract_frozen, np.int32(0)
        step_shardings = devices.shardings_of(mesh, jax.eval_shape(network.tuning.step_weights, *arguments))
        self._step_weights = jax.jit(network.tuning.step_weights, out_shardings=step_shardings)
        self._abstract_step_weights = jax.eval_shape(self._step_weights, *arguments)

    def _apply_gradient(self, state: TrainState, gradient: Gradients, step_weights: Weights) -> TrainState:
        gradient = self._network.tuning.optimizer_gradients(gradient, step_weights)
        updates, optimizer = self._optimizer.update(gradient, state.optimizer, state.weights)
        weights: Any = optax.apply_updates(state.weights, updates)
        return state._replace(weights=weights, optimizer=optimizer)
