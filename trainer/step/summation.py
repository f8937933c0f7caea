"""Adds up a step's gradients over microbatches and devices.

Each device works on its own units and keeps its own running sum, and the sums meet once, at the end of the step.
That part is an explicit `shard_map`, so that it is plain that no gradient leaves a device before it is clipped.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.hardware import allocator, devices
from trainer.hardware.devices import DATA_AXIS, FSDP_AXIS, OVER_ALL_DEVICES
from trainer.models.network import Rows, Weights
from trainer.privacy import batching
from trainer.privacy.batching import Shape
from trainer.privacy.gradients import StepStatistics
from trainer.step.averaging import Averaging
from trainer.step.layer_stacks import LayerStacks
from trainer.step.tactics import TacticsChooser

log = logging.getLogger("usertune")

_STATISTICS_COUNT = len(StepStatistics._fields)


class Sums(NamedTuple):
    """Gradients and statistics, added up over some units."""

    gradients: dict[str, Any]
    statistics: StepStatistics


class Summation:
    """The compiled programs that add up `averaging.sum_microbatch` over a mesh.

    Its `abstract_` attributes give the shapes and shardings of those programs' arguments, and hold no data.
    `dtypes` are those of the weights on the devices.
    """

    def __init__(self, chooser: TacticsChooser, mesh: Mesh, averaging: Averaging, dtypes: Mapping[str, str]) -> None:
        network = chooser.network
        self._network = network
        self._chooser = chooser
        self._mesh = mesh
        self._averaging = averaging
        self._dtype = chooser.config.execution.dtype
        self._programs: dict[Shape, jax.stages.Compiled] = {}
        self._split_axes = {name: devices.sharded_axis_of(mesh, shape) for name, shape in network.shapes.items()}

        partitions = {name: devices.partition_of(mesh, shape) for name, shape in network.shapes.items()}
        trainable, frozen = network.split_trainable(partitions)
        # A running sum has one more axis than its parameter, along which the devices' own sums lie.
        running = Sums(
            {
                name: PartitionSpec(DATA_AXIS, *split) if split else OVER_ALL_DEVICES
                for name, split in trainable.items()
            },
            StepStatistics(*[OVER_ALL_DEVICES] * _STATISTICS_COUNT),
        )
        final = Sums(trainable, StepStatistics(*[PartitionSpec()] * _STATISTICS_COUNT))

        def on_each_device(function: Any, inputs: Any, outputs: Any) -> Any:
            # With check_vma, differentiation would add gradients across devices before they are clipped.
            return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

        self.start = jax.jit(
            on_each_device(self._zero_sums, (), running),
            out_shardings=jax.tree.map(lambda partition: NamedSharding(mesh, partition), running),
        )
        self._add = jax.jit(
            on_each_device(
                self._add_microbatch, (running, trainable, frozen, PartitionSpec(), OVER_ALL_DEVICES), running
            ),
            donate_argnums=0,
        )
        self.finish = jax.jit(on_each_device(self._add_across_devices, (running,), final))

        trainable_shapes, frozen_shapes = network.split_trainable(network.shapes)
        self.abstract_running = jax.eval_shape(self.start)
        self.abstract_trainable = devices.abstract_arrays(mesh, trainable_shapes, dtypes)
        self.abstract_frozen = devices.abstract_arrays(mesh, frozen_shapes, dtypes)

    def __call__(self, trainable: Weights, frozen: Weights, clip_norm: jax.Array, microbatches: Iterable[Rows]) -> Sums:
        """Returns the sums over all hosts. Each host passes its own microbatches, of the same shapes in turn."""
        running = self.start()
        for rows in microbatches:
            add = self.program(self.shape_of(rows))
            running = add(running, trainable, frozen, clip_norm, devices.shard_rows(self._mesh, rows))
            if self._chooser.device.platform == "cpu":
                # Queued microbatches would break up the freed scratch space, and the heap would keep growing.
                jax.block_until_ready(running)
        return self.finish(running)

    def shape_of(self, rows: Rows) -> Shape:
        """Returns the shape of each device's part of this host's microbatch."""
        host_rows, pieces, length = rows.tokens.shape
        return Shape(host_rows // len(self._mesh.local_devices), pieces, length)

    def program(self, shape: Shape) -> jax.stages.Compiled:
        """Returns the program that adds one microbatch to the running sums. It is compiled when first needed."""
        if shape not in self._programs:
            over_all_devices = shape._replace(units=shape.units * self._mesh.size)
            sharding = NamedSharding(self._mesh, OVER_ALL_DEVICES)
            rows = jax.tree.map(
                lambda array: jax.ShapeDtypeStruct(tuple(over_all_devices), array.dtype, sharding=sharding),
                batching.empty_rows(shape),
            )
            clip_norm = devices.abstract_scalar(self._mesh)
            arguments = self.abstract_running, self.abstract_trainable, self.abstract_frozen, clip_norm, rows
            if not self._programs:
                log.info("Compiling the step. The first steps take longer, since each shape of batch compiles once.")
            self._programs[shape] = self._add.lower(*arguments).compile()
            # What the compiler keeps lands in the freed scratch space, whose remains are then too small to be used.
            allocator.return_freed_memory()
        return self._programs[shape]

    # The methods below run on each device, and see only that device's part of every array.

    def _zero_sums(self) -> Sums:
        def zeros_for(name: str) -> jax.Array:
            shape = self._network.shapes[name]
            sharding = NamedSharding(self._mesh, devices.partition_of(self._mesh, shape))
            return jnp.zeros((1, *sharding.shard_shape(shape)))

        gradients = {name: zeros_for(name) for name in self._network.trainable_names}
        return Sums(gradients, StepStatistics(*(jnp.zeros(1) for _ in range(_STATISTICS_COUNT))))

    def _add_microbatch(
        self, running: Sums, trainable: Weights, frozen: Weights, clip_norm: jax.Array, rows: Rows
    ) -> Sums:
        trainable = self._gather_whole({name: weight.astype(self._dtype) for name, weight in trainable.items()})
        shape = Shape(*rows.tokens.shape)
        loss = self._chooser.row_loss(shape, self._gather_whole(frozen))
        stacks_layers = self._chooser.tactics(shape).scan and not self._averaging.clips_per_layer
        stacks = LayerStacks(self._network.shapes, trainable if stacks_layers else ())
        gradients, statistics = self._averaging.sum_microbatch(
            lambda stacked, row: loss(stacks.unstack(stacked), row),
            stacks.stack(trainable),
            rows,
            clip_norm,
            stacks.by_stack(self._chooser.ghosts(shape)),
        )
        gradients = stacks.unstack(gradients)
        for name, gradient in gradients.items():
            axis = self._split_axes[name]
            if axis is not None:
                # A parameter that is spread over devices has its sum spread the same way.
                gradients[name] = jax.lax.psum_scatter(
                    gradient.astype(jnp.float32), FSDP_AXIS, scatter_dimension=axis, tiled=True
                )
        return jax.tree.map(jnp.add, running, Sums(gradients, statistics))

    def _add_across_devices(self, running: Sums) -> Sums:
        gradients, statistics = jax.tree.map(lambda array: array[0], running)
        whole = {name: total for name, total in gradients.items() if self._split_axes[name] is None}
        # These have been added across the fsdp devices already.
        spread = {name: total for name, total in gradients.items() if name not in whole}
        whole, statistics = jax.lax.psum((whole, statistics), (DATA_AXIS, FSDP_AXIS))
        return Sums(whole | jax.lax.psum(spread, DATA_AXIS), statistics)

    def _gather_whole(self, weights: Weights) -> Weights:
        """Returns whole weights, by gathering the parts of those that are spread over devices."""
        gathered = {}
        for name, part in weights.items():
            axis = self._split_axes[name]
            gathered[name] = part if axis is None else jax.lax.all_gather(part, FSDP_AXIS, axis=axis, tiled=True)
        return gathered
