"""Adds up gradients over microbatches and devices.

Each device works on its own units and keeps its own running sum. The sums meet once, at the end of a step.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.config import Config
from trainer.hardware import devices
from trainer.hardware.devices import ALL_DEVICES, DATA, FSDP
from trainer.models.network import Network, Rows, Weights
from trainer.privacy import batching
from trainer.privacy.batching import Shape
from trainer.privacy.clipping import Clip
from trainer.privacy.gradients import Tally, plain_sum, private_sum
from trainer.step import tactics


class Sums(NamedTuple):
    gradients: dict[str, Any]
    tally: Tally


class Summation:
    """If `private`, each unit's gradient is clipped before it is added."""

    def __init__(self, network: Network, mesh: Mesh, config: Config, private: bool) -> None:
        self._network, self._mesh, self._config, self._private = network, mesh, config, private
        self._programs: dict[Shape, jax.stages.Compiled] = {}
        self._axes = {name: devices.split_axis(mesh, shape) for name, shape in network.shapes.items()}
        trainable, frozen = network.parted({name: devices.spec_of(mesh, one) for name, one in network.shapes.items()})
        # A running sum has one more axis than its parameter, along which the devices' sums lie.
        running = Sums(
            {name: PartitionSpec(DATA, *spec) if spec else ALL_DEVICES for name, spec in trainable.items()},
            Tally(*[ALL_DEVICES] * len(Tally._fields)),
        )
        final = Sums(trainable, Tally(*[PartitionSpec()] * len(Tally._fields)))

        def on_each_device(function: Any, inputs: Any, outputs: Any) -> Any:
            # With check_vma, differentiation would add gradients across devices before they are clipped.
            return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

        self.start = jax.jit(
            on_each_device(self._zeros, (), running),
            out_shardings=jax.tree.map(lambda spec: NamedSharding(mesh, spec), running),
        )
        self.finish = jax.jit(on_each_device(self._finish, (running,), final))
        self._add_rows = jax.jit(
            on_each_device(self._add, (running, trainable, frozen, PartitionSpec(), ALL_DEVICES), running),
            donate_argnums=0,
        )
        self.abstract_running = jax.eval_shape(self.start)
        self.abstract_trainable = devices.abstract(mesh, {name: network.shapes[name] for name in trainable}, "float32")
        frozen_shapes = {name: network.shapes[name] for name in frozen}
        self.abstract_frozen = devices.abstract(mesh, frozen_shapes, config.execution.dtype)

    def program(self, shape: Shape) -> jax.stages.Compiled:
        """Adds one microbatch to the running sums. Each shape is compiled once, when first needed."""
        if shape not in self._programs:
            whole, sharding = (shape.units * self._mesh.size, *shape[1:]), NamedSharding(self._mesh, ALL_DEVICES)
            rows = jax.tree.map(
                lambda array: jax.ShapeDtypeStruct(whole, array.dtype, sharding=sharding), batching.blank(shape)
            )
            clip_norm = devices.abstract_scalar(self._mesh)
            arguments = self.abstract_running, self.abstract_trainable, self.abstract_frozen, clip_norm, rows
            self._programs[shape] = self._add_rows.lower(*arguments).compile()
        return self._programs[shape]

    def __call__(self, trainable: Weights, frozen: Weights, clip_norm: jax.Array, microbatches: Iterable[Rows]) -> Sums:
        running = self.start()
        for rows in microbatches:
            units, pieces, length = rows.tokens.shape
            add = self.program(Shape(units // len(self._mesh.local_devices), pieces, length))
            running = add(running, trainable, frozen, clip_norm, devices.place_rows(self._mesh, rows))
        return self.finish(running)

    def _zeros(self) -> Sums:
        def own_part(name: str) -> jax.Array:
            shape = self._network.shapes[name]
            sharding = NamedSharding(self._mesh, devices.spec_of(self._mesh, shape))
            return jnp.zeros((1, *sharding.shard_shape(shape)))

        gradients = {name: own_part(name) for name in self._network.trainable_names}
        return Sums(gradients, Tally(*(jnp.zeros(1) for _ in Tally._fields)))

    def _add(self, running: Sums, trainable: Weights, frozen: Weights, clip_norm: jax.Array, rows: Rows) -> Sums:
        cast = {name: weight.astype(self._config.execution.dtype) for name, weight in trainable.items()}
        trainable, frozen = self._whole(cast), self._whole(frozen)
        situation = self._network, self._config, Shape(*rows.tokens.shape), self._mesh.devices.flat[0]

        def loss(weights: Weights, row: Rows) -> jax.Array:
            return self._network.row_loss(frozen | weights, row, tactics.tactics_for(*situation))

        if self._private:
            clip = Clip(clip_norm, per_layer=self._config.privacy.clipping == "per_layer")
            gradients, tally = private_sum(loss, trainable, rows, clip, tactics.ghosts_for(*situation))
        else:
            gradients, tally = plain_sum(loss, trainable, rows)
        for name, gradient in gradients.items():
            if (axis := self._axes[name]) is not None:
                gradients[name] = jax.lax.psum_scatter(
                    gradient.astype(jnp.float32), FSDP, scatter_dimension=axis, tiled=True
                )
        return jax.tree.map(jnp.add, running, Sums(gradients, tally))

    def _finish(self, running: Sums) -> Sums:
        gradients, tally = jax.tree.map(lambda array: array[0], running)
        split = {name: gradients.pop(name) for name in list(gradients) if self._axes[name] is not None}
        gradients, tally = jax.lax.psum((gradients, tally), (DATA, FSDP))
        return Sums(gradients | jax.lax.psum(split, DATA), tally)

    def _whole(self, weights: Weights) -> Weights:
        return {
            name: part if (axis := self._axes[name]) is None else jax.lax.all_gather(part, FSDP, axis=axis, tiled=True)
            for name, part in weights.items()
        }
