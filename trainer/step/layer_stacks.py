"""Treats the same parameter of all layers as one array, so that its clipping is compiled once and not for each layer.

A norm over all the parameters does not depend on how they are grouped. Per-layer clipping does, and cannot use this.
"""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from trainer.models.network import Weights

_LAYER_NUMBER = re.compile(r"\.\d+\.")


class LayerStacks:
    """Converts between weights by their own names, and stacks under names such as "h.*.attn.c_attn.weight"."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], names: Iterable[str]) -> None:
        """Groups `names`. A parameter stays as it is if it is in no layer, or if its shape differs between layers."""
        groups = collections.defaultdict(list)
        for name in names:
            groups[_LAYER_NUMBER.sub(".*.", name, count=1)].append(name)
        self._members = {
            stack: members
            for stack, members in groups.items()
            if len(members) > 1 and len({shapes[name] for name in members}) == 1
        }
        self._stack_of = {name: stack for stack, members in self._members.items() for name in members}

    def stack(self, weights: Weights) -> Weights:
        """Returns the weights with each group in one array, whose first axis is the layers."""
        single = {name: weight for name, weight in weights.items() if name not in self._stack_of}
        return single | {stack: jnp.stack([weights[name] for name in names]) for stack, names in self._members.items()}

    def unstack(self, stacked: Weights) -> Weights:
        """Undoes `stack`. A value may also be a tree of stacked arrays, such as a tapped matrix."""
        weights = {name: weight for name, weight in stacked.items() if name not in self._members}
        for stack, names in self._members.items():
            arrays, tree = jax.tree.flatten(stacked[stack])
            layers = zip(*map(jnp.unstack, arrays), strict=True)
            weights |= {name: jax.tree.unflatten(tree, layer) for name, layer in zip(names, layers, strict=True)}
        return weights

    def by_stack(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a mapping under the stacks' names. All the members of a stack must have the same value."""
        return {self._stack_of.get(name, name): value for name, value in by_name.items()}
