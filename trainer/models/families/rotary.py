"""Rotary position embeddings (RoPE), and attention whose rotation and window differ from layer to layer."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from trainer.models.attention import with_rotary_positions, with_window
from trainer.models.layers import Attend

# Whether a layer sees only a window of nearby tokens, or its whole example.
LayerType = Literal["sliding_attention", "full_attention"]


class Rope(BaseModel):
    """The settings of one rotation. The last three apply only to the type "llama3"."""

    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Literal[1] | None = None
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_linear_has_a_factor(self) -> Self:
        if self.rope_type == "linear" and not self.factor:
            raise ValueError("linear scaling needs a factor")
        return self

    def frequencies(self, head_width: int) -> np.ndarray:
        """Returns the angle by which each pair of a head's entries rotates from one position to the next.

        To lengthen the context, "linear" slows every pair. Llama 3 slows only those that made few full turns over its
        original context.
        """
        unscaled = self.rope_theta ** -(np.arange(0, head_width, 2) / head_width)
        if self.rope_type == "default":
            return unscaled
        slowdown = self.factor or 8
        if self.rope_type == "linear":
            return unscaled / slowdown
        original_context = self.original_max_position_embeddings or 8192
        few_turns = self.low_freq_factor or 1
        many_turns = self.high_freq_factor or 4
        turns = unscaled * original_context / (2 * np.pi)
        return unscaled * np.interp(turns, [few_turns, many_turns], [1 / slowdown, 1])

    def in_older_form(self, theta_key: str = "rope_theta") -> dict[str, Any]:
        """Returns config.json's keys as transformers had them before version 5. Every version reads those."""
        scaling = self.model_dump(exclude={"rope_theta"}, exclude_none=True)
        return {theta_key: self.rope_theta} | ({} if self.rope_type == "default" else {"rope_scaling": scaling})


def gather_rope(theta: Any, *sources: Any) -> Any:
    """Returns the fields of a `Rope`: config.json's older key for the base, overridden by each of `sources` in turn."""
    fields = {"rope_theta": theta}
    for source in filter(None, sources):
        if not isinstance(source, dict):
            return source  # Validation then refuses it, and names the key.
        fields |= source
    return {"rope_type": fields.get("type", "default")} | fields


def rope_of_layer_type(config: dict[str, Any], layer_type: LayerType, theta: Any, scaling: Any = None) -> Any:
    """Returns the same for a family whose `rope_parameters` has an entry for each type of layer."""
    by_type = config.get("rope_parameters") or {}
    if not isinstance(by_type, dict) or by_type.keys() - {"sliding_attention", "full_attention"}:
        raise ValueError("rope_parameters must hold the settings for each type of layer")
    return gather_rope(theta, by_type.get(layer_type), scaling)


class LayerAttention(NamedTuple):
    """What may differ between the attention of one layer and the next."""

    # None if the layer's queries and keys are not rotated.
    rope: Rope | None
    # A token sees only those that are fewer than this many positions away. None is no limit.
    window: int | None = None


def attends_by_layer(
    attend: Attend, positions_S: jax.Array, head_width: int, layers: Sequence[LayerAttention]
) -> list[Attend]:
    """Returns each layer's attention. Layers with equal settings get the same function, and so are compiled once."""

    def attend_for(layer: LayerAttention) -> Attend:
        windowed = with_window(attend, layer.window)
        if layer.rope is None:
            return windowed
        return with_rotary_positions(windowed, positions_S, layer.rope.frequencies(head_width))

    distinct = {layer: attend_for(layer) for layer in dict.fromkeys(layers)}
    return [distinct[layer] for layer in layers]


def check_layer_types(layer_types: Sequence[LayerType], layer_count: int, window: int | None) -> None:
    """Raises a ValueError unless each layer has a type, and those of the sliding type have a window."""
    if len(layer_types) != layer_count:
        raise ValueError("layer_types does not have one entry for each layer")
    if "sliding_attention" in layer_types and window is None:
        raise ValueError("layer_types has sliding_attention, but no window is in use")
