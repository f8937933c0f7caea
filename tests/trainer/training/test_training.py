"""What `train` itself does with the step: the run's own key, fresh noise in each step, and clipping."""

import json
import shutil

import numpy as np
import pytest

import usertune
from tests import tiny
from tests.trainer.harness import Harness
from trainer.errors import TrainingError
from trainer.privacy.secret import Secret

ELS = "privacy={method: els, noise_multiplier: 1, batch_size: 12, group_size: 2}"


@pytest.mark.parametrize("method", ["privacy.group_size=1", ELS], ids=["uls", "els"])
def test_a_run_is_its_steps_replayed_with_its_own_key(tmp_path, config, monkeypatch, method):
    monkeypatch.setattr(Secret, "fresh", lambda: Secret.from_seed(77))
    settings = method, "privacy.clip_norm=0.01", "training.steps=3"
    assert usertune.train(config, *settings, "training.optimizer=sgd", out=tmp_path)["guarantee"]
    harness = Harness(config, *settings, seed=77)
    for number in range(3):
        noised = harness.noised_sum(harness.draw(number), number)
        assert harness.statistics.clipped == harness.statistics.units > 0
        rate = config["training"]["learning_rate"] / harness.mechanism.divisor
        harness.weights = {name: (harness.weights[name] - rate * noised[name]).astype(np.float32) for name in noised}
    np.testing.assert_allclose(tiny.flat(tiny.released_weights(tmp_path)), tiny.flat(harness.weights), atol=1e-6)


def test_a_stated_shape_must_be_the_models(tmp_path, config):
    with pytest.raises(TrainingError, match=r"`model\.layers` is 3, but .* has 2"):
        usertune.train(config, "model.layers=3", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_what_a_vocabulary_took_from_private_data_is_disclosed(tmp_path, config, base):
    words = shutil.copytree(base, tmp_path / "words") / "tokenizer_config.json"
    words.write_text(json.dumps(json.loads(words.read_text()) | {"usertune_not_covered": ["It was filtered."]}))
    usertune.train(config, f"model.name={words.parent}", out=tmp_path / "run")
    for name, key in (("privacy.json", "not_covered"), ("tokenizer_config.json", "usertune_not_covered")):
        assert "It was filtered." in json.loads((tmp_path / "run" / "release" / name).read_text())[key]
