"""Mixes of models, tasks, tuning, selection and clipping, so that a few runs take each through the shared tests.

The quick tests take a few of them. With the slow ones, every family runs under both sampling methods.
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
    _mix("uls-gemma3-full", *_ULS, "gemma3_text", slow=True),
    _mix("els-gemma3-adapter", *_ELS, "gemma3_text", _ADAPTER, slow=True),
    _mix("uls-qwen2-lora", *_ULS, "qwen2", _LORA, slow=True),
    _mix("els-qwen2-full", *_ELS, "qwen2", slow=True),
    _mix("uls-qwen3-full", *_ULS, "qwen3", _PER_LAYER, slow=True),
    _mix("els-qwen3-lora", *_ELS, "qwen3", _LORA, slow=True),
    _mix("uls-mistral-rgp", *_ULS, "mistral", _RGP, slow=True),
    _mix("els-mistral-full", *_ELS, "mistral", slow=True),
    _mix("uls-smollm3-full", *_ULS, "smollm3", slow=True),
    _mix("els-smollm3-compacter", *_ELS, "smollm3", _COMPACTER, slow=True),
    _mix("uls-bert-full", *_ULS, "bert", slow=True),
    _mix("els-bert-head", *_ELS, "bert", "tuning.method=head", slow=True),
    _mix("uls-xlm-roberta-lora", *_ULS, "xlm-roberta", _LORA, slow=True),
    _mix("els-xlm-roberta-full", *_ELS, "xlm-roberta", slow=True),
    _mix("uls-modernbert-full", *_ULS, "modernbert", slow=True),
    _mix("els-modernbert-lora", *_ELS, "modernbert", _LORA, slow=True),
]


def resolved(overrides, families):
    """A family's name stands for its overrides."""
    return tuple(setting for override in overrides for setting in families.get(override, [override]))
