"""LoRA's scales, against the gradients of the whole matrices in transformers."""

import numpy as np
import pytest
import torch
import transformers
from upath import UPath

from trainer.models.storage import read_model
from trainer.survey import balancing


def exact_squared_norms(folder, tokens, names):
    """The mean over all targets that the model could draw. Those of different tokens are independent, so they add."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    weights = [model.base_model.get_submodule(name).weight for name in names]
    log_probabilities = model(torch.tensor(tokens[None].tolist())).logits[0].log_softmax(-1).flatten()
    directions = torch.diag(log_probabilities.detach().exp().sqrt())
    gradients = torch.autograd.grad(log_probabilities, weights, directions, is_grads_batched=True)
    return np.array([gradient.square().sum().item() for gradient in gradients]) / len(tokens)


@pytest.mark.parametrize(("family", "targets"), [("gpt2", ["c_attn", "c_proj"]), ("llama", ["q_proj", "down_proj"])])
def test_the_estimated_norms_are_those_of_the_whole_matrices(families, monkeypatch, family, targets):
    folder = families[family][0].removeprefix("model.name=")
    tokens = np.array([30, 4, 9, 2, 7, 20], np.int32)
    monkeypatch.setattr(balancing, "sample_rows", lambda _: [tokens] * 600)
    estimated = balancing.squared_gradient_norms(read_model(UPath(folder)), targets)
    np.testing.assert_allclose(list(estimated.values()), exact_squared_norms(folder, tokens, estimated), rtol=0.15)


def test_the_scales_even_out_the_norms_but_spare_a_projection_with_no_gradient(monkeypatch):
    norms = {"loud": 2600.0, "usual": 260.0, "usual too": 260.0, "quiet": 65.0, "dead": 0.0}
    monkeypatch.setattr(balancing, "squared_gradient_norms", lambda *_: norms)
    assert list(balancing.balanced_scales(None, None, rank=1).values()) == [0.32, 1, 1, 2, 4]
    assert list(balancing.balanced_scales(None, None, rank=4).values()) == [0.16, 0.5, 0.5, 1, 2]
