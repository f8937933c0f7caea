"""A model's folder is computed as transformers computes it, or refused. Nothing in it is ignored."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from upath import UPath

from trainer.errors import TrainingError
from trainer.inference.scoring import mean_loss, scores_of
from trainer.models.encoded import EncodedExample
from trainer.models.storage import read_model

EMBEDDINGS = {"llama": "model.embed_tokens.weight", "gpt2": "transformer.wte.weight"}


@pytest.fixture
def with_output_layer(tmp_path, families):
    """Copies a family's model, whose config ties its output layer, and stores that layer times a factor."""

    def copy(family, factor):
        folder = shutil.copytree(families[family][0].removeprefix("model.name="), tmp_path / f"{family}-{factor}")
        tensors = load_file(folder / "model.safetensors")
        tensors["lm_head.weight"] = factor * tensors[EMBEDDINGS[family]]
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return UPath(folder)

    return copy


def test_a_distinct_output_layer_is_used_as_transformers_uses_it(with_output_layer):
    import torch
    import transformers

    folder, tokens = with_output_layer("llama", -2), np.arange(1, 12, dtype=np.int32)
    ids = torch.tensor(tokens[None]).long()
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder.path)(ids, labels=ids).loss.item()
    scores = scores_of(read_model(folder), [EncodedExample.all_in_loss(tokens)], 16, "")
    assert mean_loss(scores) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(TrainingError, match="output layer of its own"):
        read_model(with_output_layer("gpt2", -2))


@pytest.mark.parametrize("family", EMBEDDINGS)
def test_a_stored_copy_of_the_embeddings_leaves_the_model_as_it_is(with_output_layer, families, family):
    original = read_model(UPath(families[family][0].removeprefix("model.name=")))
    assert read_model(with_output_layer(family, 1)).digest() == original.digest()
