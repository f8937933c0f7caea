"""A model that is kept in its stored dtype and read on demand gives what its float32 copy in memory gives."""

import hashlib
import json
import shutil

import jax
import numpy as np
import pytest
from upath import UPath

import usertune
from tests import tiny
from tests.trainer.harness import Harness
from tests.trainer.interruption import interrupt
from tests.trainer.saved_models import copy_in_dtype, folder_of, load, our_logits, their_logits
from trainer.errors import TrainingError
from trainer.hardware import devices
from trainer.models.lazy_tensor import LazyTensor
from trainer.models.network import Network, Tactics
from trainer.models.storage import read_model, reading
from trainer.runs import checkpoints
from trainer.survey.balancing import squared_gradient_norms
from trainer.survey.norms import unit_norms

LORA = "tuning={method: lora, rank: 2}"


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(reading, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(devices, "LARGE_MODEL_PARAMETERS", 0)


@pytest.fixture
def twins(tmp_path, families):
    """Returns the overrides for a family's model in 16 bits, and for the same values in float32."""

    def make(family, dtype="bfloat16"):
        narrow = copy_in_dtype(folder_of(families[family]), tmp_path / "narrow", dtype)
        wide = copy_in_dtype(narrow, tmp_path / "wide", "float32")
        return [(f"model.name={folder}", *families[family][1:], "privacy.seed=0") for folder in (narrow, wide)]

    return make


def test_the_digest_is_that_of_the_float32_values_as_stored_runs_have_it(twins):
    folders = [folder_of(twin) for twin in twins("llama")]
    narrow, wide = (read_model(UPath(folder)) for folder in folders)
    assert isinstance(narrow.weights["embed_tokens.weight"], LazyTensor) and narrow.dtype == "bfloat16"
    settings = [wide.architecture.model_dump(exclude_defaults=True), wide.tokenizer.fingerprint()]
    expected = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for _, weight in sorted(load(folders[0]).model.named_parameters()):
        expected.update(weight.detach().numpy().tobytes())
    assert narrow.digest() == wide.digest() == expected.hexdigest()


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", "float16"), ("gemma3_text", "bfloat16"), ("bert", "bfloat16")])
def test_narrow_weights_are_computed_in_float32(twins, family, dtype):
    folder = folder_of(twins(family, dtype)[0])
    np.testing.assert_allclose(our_logits(folder), their_logits(load(folder)), atol=1e-5)


def test_a_scan_stacks_the_narrow_weights(twins):
    model, tokens = read_model(UPath(folder_of(twins("llama")[0]))), np.arange(5)
    network = Network(model.architecture)
    program = jax.make_jaxpr(lambda weights: network.logits(weights, tokens, tokens, Tactics(scan=True)))(model.weights)
    (scan,) = (equation for equation in program.eqns if equation.primitive.name == "scan")
    assert {given.aval.dtype.name for given in scan.invars if given.aval.shape == (2, 24, 16)} == {"bfloat16"}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", (LORA, "execution.mesh={data: 1, fsdp: 2}")),
        ("gpt2", ("tuning={method: rgp, rank: 2}",)),
        ("gpt2", ("execution.clipping=ghost",)),
        ("roberta", ("tuning.method=adapter", "task.labels=[long, short, middling]")),
        pytest.param("llama", (LORA, "execution.dtype=bfloat16"), marks=pytest.mark.slow),
    ],
)
def test_training_releases_the_same_weights(tmp_path, config, twins, family, overrides):
    released = []
    for number, twin in enumerate(twins(family)):
        usertune.train(config, *twin, *overrides, "training.optimizer=sgd", out=tmp_path / str(number))
        released.append(tiny.flat(tiny.released_weights(tmp_path / str(number))))
    np.testing.assert_allclose(*released, rtol=0, atol=1e-6)


def test_the_devices_and_the_survey_keep_frozen_matrices_narrow(config, twins):
    narrow, wide = (Harness(config, *twin, LORA) for twin in twins("llama"))
    frozen = narrow.step.place_frozen(narrow.weights)
    assert {weight.dtype.name for weight in frozen.values() if weight.ndim == 2} == {"bfloat16"}
    units = wide.draw()[:3]
    np.testing.assert_allclose(unit_norms(narrow.job, units, 1), unit_norms(wide.job, units, 1), rtol=1e-5)
    balance = [squared_gradient_norms(harness.job.base, None) for harness in (narrow, wide)]
    assert balance[0] == pytest.approx(balance[1], rel=1e-5)


@pytest.mark.slow
def test_a_resumed_run_with_every_kind_of_scoring_gives_the_same_figures(tmp_path, config, twins):
    # This learning rate moves a weight by more than 1, so the divergence check runs the model.
    overrides = (
        LORA,
        "training.learning_rate=0.4",
        "execution.validation_steps=4",
        "privacy.selection=lowest_perplexity",
    )
    overrides += ("privacy.score={epsilon: 20, split: validation}",)
    figures, texts = [], []
    for number, twin in enumerate(twins("gpt2")):
        run = interrupt(config, *twin, *overrides, out=tmp_path / str(number))
        usertune.train(config, *twin, *overrides, out=run)
        scores = usertune.evaluate(run)
        last_step = json.loads(max(run.glob("private/metrics/*")).read_text().splitlines()[-1])
        private_score = json.loads((run / "release/privacy.json").read_text())["score"]
        figures.append([scores["loss"], scores["base_loss"], last_step["validation_loss"], private_score["loss_gain"]])
        texts.append([usertune.generate(model, "w1", max_new_tokens=6)["texts"] for model in (run, folder_of(twin))])
    np.testing.assert_allclose(*figures, atol=1e-5)
    assert texts[0] == texts[1]


def test_a_base_that_changes_during_the_run_is_not_released(tmp_path, config, base, monkeypatch):
    copy, save = shutil.copytree(base, tmp_path / "base"), checkpoints.save
    weights, overrides = (copy / "model.safetensors").read_bytes(), (f"model.name={copy}", LORA)

    def save_and_change(*arguments):
        save(*arguments)
        (copy / "model.safetensors").write_bytes(weights[:-4] + bytes(4))

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="changed or removed while in use"):
        patch.setattr(checkpoints, "save", save_and_change)
        usertune.train(config, *overrides, out=tmp_path / "run")
    assert not (tmp_path / "run/release").exists()
    (copy / "model.safetensors").write_bytes(weights)
    usertune.train(config, *overrides, out=tmp_path / "run")
    assert usertune.verify(tmp_path / "run")["guarantee"]
