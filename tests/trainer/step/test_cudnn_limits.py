"""Which GPUs and models get cuDNN's attention, and which rows need its mask."""

from types import SimpleNamespace

import pytest

from tests import tiny
from trainer.config_file import load_config
from trainer.errors import TrainingError
from trainer.models.families import FAMILIES
from trainer.models.network import Network
from trainer.privacy.batching import Shape
from trainer.step.tactics import TacticsChooser
from trainer.training.job import open_job


def fused_tactics(config, capability, architecture):
    fused = load_config(config, ["execution.attention=fused", "execution.dtype=bfloat16"])
    device = SimpleNamespace(platform="gpu", device_kind="Card", compute_capability=capability)
    return TacticsChooser(Network(architecture), fused, device).tactics(Shape(1, 1, tiny.LENGTH))


def gpt2(head_width):
    return FAMILIES["gpt2"](n_layer=1, n_head=2, n_embd=2 * head_width)


@pytest.mark.parametrize(("capability", "head_width"), [("8.0", 8), ("8.9", 128), ("9.0", 256), ("12.0", 256)])
def test_what_cudnn_can_compute_gets_its_kernel(config, capability, head_width):
    assert fused_tactics(config, capability, gpt2(head_width)).attention.func.__name__ == "on_gpu"


@pytest.mark.parametrize(
    ("capability", "architecture", "message"),
    [
        ("7.5", gpt2(64), "Ampere .* this is a Card"),
        ("gfx90a", gpt2(64), "an NVIDIA GPU"),
        ("9.0", gpt2(12), "multiple of 8.* 12 wide"),
        ("8.0", gpt2(136), "up to 128.* 136 wide"),
        ("9.0", gpt2(264), "up to 256.* 264 wide"),
        ("8.0", tiny.architecture_of("gemma3_text").model_copy(update={"head_dim": 256}), "256 wide"),
    ],
)
def test_what_it_cannot_is_refused_with_a_remedy(config, capability, architecture, message):
    with pytest.raises(TrainingError, match=rf"`execution.attention: fused` .*{message}.* Remove it\."):
        fused_tactics(config, capability, architecture)


def test_without_privacy_only_a_packed_corpus_has_rows_of_several_examples(tmp_path, config):
    def examples_per_row(*overrides):
        plain = load_config(config, ["privacy={method: none, batch_size: 4}", *overrides])
        return open_job(plain, None, fit_memory=False).step.averaging.examples_per_row

    assert examples_per_row() == 1
    assert examples_per_row(f"data={tiny.write_public(tmp_path / 'public')}") is None
