"""Decides the dtype in which the devices hold each weight."""

from collections.abc import Mapping

from trainer.models.network import Network
from trainer.models.tuning.rgp import RgpTuning

# The names of the dtypes that a starting model's weights have, by parameter.
StoredDtypes = Mapping[str, str]


def all_stored_in(network: Network, dtype: str) -> StoredDtypes:
    """Returns the dtypes of a `Model` whose files are all in one dtype. Its vectors are float32 all the same."""
    return {name: dtype if len(network.shapes[name]) > 1 else "float32" for name in network.base_names}


def device_dtypes(network: Network, compute_dtype: str, stored: StoredDtypes | None) -> dict[str, str]:
    """Returns each parameter's dtype on the devices. Those that are trained are float32.

    A frozen one stays as it is stored even when the step computes in float32, since widening it there is exact.
    """
    # RGP adds its change to the frozen matrices before each step, which a narrower dtype would round.
    keeps_stored = compute_dtype == "float32" and not isinstance(network.tuning, RgpTuning)
    kept = stored if stored and keeps_stored else {}
    frozen = {name: kept.get(name, compute_dtype) for name in network.frozen_names}
    return dict.fromkeys(network.shapes, "float32") | frozen
