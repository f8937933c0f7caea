"""Mixes of models, tasks, tuning, selection and clipping, so that a few runs take each through the shared tests.

Each mix runs under one sampling method in the quick tests, and under the other in the slow ones.
"""

import pytest

_ULS = ("privacy.group_size=3",)
_ELS = ("privacy.method=els", "privacy.cohort_size=null", "privacy.batch_size=20", "privacy.group_size=3")
_ADAPTER = "tuning={method: adapter, bottleneck: 4, layer_norms: true}"
_COMPACTER = "tuning={method: compacter, bottleneck: 8, factors: 4, rank: 2}"
_RGP = "tuning={method: rgp, rank: 2}"
_LORA = "tuning={method: lora, rank: 2, alpha: 3}"
_PER_LAYER, _ADAPTIVE = "privacy.clipping=per_layer", "privacy.clipping=adaptive"
_SCHEDULE = "privacy.noise_schedule=[1.5, 1]"


def _mix(name, *overrides, slow=False):
    return pytest.param(overrides, id=name, marks=[pytest.mark.slow] if slow else [])


ALL = [
    _mix("uls-llama-adapter", *_ULS, "llama", _ADAPTER, _PER_LAYER, "privacy.selection=highest_perplexity"),
    _mix("els-roberta-compacter", *_ELS, "roberta", _COMPACTER, _ADAPTIVE, "privacy.selection=longest"),
    _mix("uls-gpt2-rgp", *_ULS, _RGP, _SCHEDULE, "privacy.selection=random_chunk"),
    _mix("uls-roberta-head", *_ULS, "roberta", "tuning.method=head", slow=True),
    _mix("els-llama-adapter", *_ELS, "llama", _ADAPTER, _PER_LAYER, "privacy.selection=lowest_perplexity", slow=True),
    _mix("uls-roberta-compacter", *_ULS, "roberta", _COMPACTER, _ADAPTIVE, "privacy.selection=shortest", slow=True),
    _mix("els-roberta-rgp", *_ELS, "roberta", _RGP, _SCHEDULE, "privacy.selection=shortest", slow=True),
    _mix("els-llama-full", *_ELS, "llama", _PER_LAYER, "privacy.selection=highest_perplexity", slow=True),
    _mix("uls-roberta-lora", *_ULS, "roberta", _LORA, _ADAPTIVE, _SCHEDULE, "privacy.selection=longest", slow=True),
    _mix("uls-gpt2-compacter", *_ULS, _COMPACTER, "privacy.selection=lowest_perplexity", slow=True),
]


def resolved(overrides, families):
    """A family's name stands for its overrides."""
    return tuple(setting for override in overrides for setting in families.get(override, [override]))
