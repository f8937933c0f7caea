"""An adapter that PEFT saved is computed as PEFT computes it, or refused by name."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from upath import UPath

from tests.trainer.saved_models import (
    change_json,
    folder_of,
    load,
    our_logits,
    save_adapter,
    their_logits,
    with_peft,
)
from trainer.errors import TrainingError
from trainer.models.locate import MODEL_FILES, locate, with_base
from trainer.models.starting import pretrained_architecture
from trainer.models.storage import read_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CLASSIFIER = {"task_type": "SEQ_CLS"}


@pytest.fixture
def llama(families):
    return folder_of(families["llama"])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_fc"], "bias": "all"}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {r"layers\.1.*q_proj": 4}, "alpha_pattern": {"v_proj": 1, "0.self_attn.v_proj": 9}}),
        ("llama", {"layers_to_transform": [1], "modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "init_lora_weights": "gaussian"}),
        ("gemma3_text", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("mistral", {"target_modules": ["lm_head"]}),
        ("roberta", CLASSIFIER),
        ("bert", CLASSIFIER | {"target_modules": ["dense"]}),
        ("modernbert", CLASSIFIER | {"target_modules": ["Wqkv"]}),
    ],
)
def test_an_adapter_gives_pefts_logits(tmp_path, families, family, settings):
    base = folder_of(families[family])
    expected = their_logits(with_peft(base, save_adapter(base, tmp_path, **settings)))
    np.testing.assert_allclose(our_logits(tmp_path), expected, atol=1e-4)
    assert np.abs(expected - their_logits(load(base))).max() > 0.01


def test_an_adapters_head_is_kept_for_any_labels_of_its_number(tmp_path, families):
    base, loading = folder_of(families["roberta"]), {"num_labels": 4, "ignore_mismatched_sizes": True}
    expected = their_logits(with_peft(base, save_adapter(base, tmp_path, loading, **CLASSIFIER), **loading))
    for labels in (None, "abcd"):
        np.testing.assert_allclose(our_logits(tmp_path, labels), expected, atol=1e-4)
    assert read_model(UPath(tmp_path), "ab").derived_names


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(tmp_path, llama, settings, named):
    save_adapter(llama, tmp_path, **settings)
    for read in (lambda: read_model(UPath(tmp_path)), lambda: pretrained_architecture(str(tmp_path))):
        with pytest.raises(TrainingError, match=f"{named}.* is not supported.*merge_and_unload"):
            read()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3' is not supported"),
        ({"use_next_years_variant": True}, "use_next_years_variant = True is not supported"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"r": 3}, "lacks the two factors of rank 3"),
        ({"base_model_name_or_path": None}, "does not name its base model.*`model.base`"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base model .* was not found.*`model.base`"),
    ],
)
def test_a_config_that_does_not_say_what_to_compute_is_refused(tmp_path, llama, change, message):
    change_json(save_adapter(llama, tmp_path) / "adapter_config.json", **change)
    with pytest.raises(TrainingError, match=message):
        read_model(UPath(tmp_path))


def test_the_base_is_the_one_given_or_else_the_one_beside_it(tmp_path, families, llama):
    def base_of(adapter, given=None):
        return with_base(locate(str(adapter), MODEL_FILES), MODEL_FILES, given and str(given))

    adapter = save_adapter(llama, tmp_path / "adapter")
    expected = their_logits(with_peft(llama, adapter))
    change_json(adapter / "adapter_config.json", base_model_name_or_path="/no/such/folder")
    together = shutil.copytree(adapter, shutil.copytree(llama, tmp_path / "together"), dirs_exist_ok=True)
    np.testing.assert_allclose(our_logits(together), expected, atol=1e-4)
    assert read_model(base_of(adapter, llama)).digest() == read_model(UPath(together)).digest()
    assert read_model(UPath(llama)).digest() != read_model(UPath(together)).digest()
    with pytest.raises(TrainingError, match="which its base model does not have"):
        read_model(base_of(adapter, folder_of(families["gpt2"])))
    with pytest.raises(TrainingError, match="is a PEFT adapter too"):
        base_of(adapter, together)
    with pytest.raises(TrainingError, match="is a whole model"):
        base_of(llama, llama)


def test_the_digest_tells_adapters_apart_by_their_scale(tmp_path, llama):
    first = read_model(UPath(save_adapter(llama, tmp_path))).digest()
    change_json(tmp_path / "adapter_config.json", lora_alpha=7)
    assert read_model(UPath(tmp_path)).digest() != first


def pickle_weights(folder, names):
    """Replaces a folder's safetensors file by pickles. With several names, the last is their index."""
    import torch
    from safetensors.torch import load_file

    (file,) = folder.glob("*.safetensors")
    tensors, shards = load_file(file), names[:-1] or names
    shard_of = {key: shards[number % len(shards)] for number, key in enumerate(tensors)}
    for shard in shards:
        torch.save({key: tensor for key, tensor in tensors.items() if shard_of[key] == shard}, folder / shard)
    if len(names) > 1:
        (folder / names[-1]).write_text("{}")
        change_json(folder / names[-1], metadata={}, weight_map=shard_of)
    file.unlink()


PICKLES = [
    ["pytorch_model.bin"],
    ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin", "pytorch_model.bin.index.json"],
    ["adapter_model.bin"],
]


@pytest.fixture(params=PICKLES, ids=lambda names: names[-1])
def pickled(request, tmp_path, llama):
    """The error for a folder of pickles, the name of its file, and the logits that the model had."""
    folder = tmp_path / "it's a $model"
    save_adapter(llama, folder) if request.param == ["adapter_model.bin"] else shutil.copytree(llama, folder)
    logits = our_logits(folder)
    pickle_weights(folder, request.param)
    with pytest.raises(TrainingError) as error:
        read_model(UPath(folder))
    return str(error.value), request.param[-1], logits


def test_a_pickle_is_named(pickled):
    message, name, _ = pickled
    assert f"PyTorch's pickle ({name})" in message


def test_a_pickle_with_nothing_beside_it_is_named(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(TrainingError, match=r"pytorch_model\.bin.*save_pretrained"):
        read_model(UPath(tmp_path))


@pytest.mark.slow
def test_the_command_that_converts_a_pickle_works(tmp_path, pickled):
    message, _, logits = pickled
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    subprocess.run(message.splitlines()[-1], shell=True, check=True, cwd=tmp_path, env=os.environ | {"PATH": path})
    np.testing.assert_allclose(our_logits(tmp_path / "converted-model"), logits, atol=1e-6)
