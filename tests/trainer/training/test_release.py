"""What a release holds and claims, and what `verify` makes of it."""

import json
import shutil

import dp_accounting
import numpy as np
import pytest

import usertune
from pipelines.dataset import open_dataset
from tests import tiny
from trainer.errors import TrainingError

PLAIN = "privacy={method: none, batch_size: 4}"


def statement(run):
    return json.loads((run / "release" / "privacy.json").read_text())


def card(run):
    return (run / "release" / "README.md").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory, base, data):
    run = tmp_path_factory.mktemp("release") / "run"
    usertune.train(tiny.settings(base, data), "privacy.noise_multiplier=null", "privacy.epsilon=3", out=run)
    return run


def test_a_stranger_can_account_the_release_again(run):
    stated = statement(run)
    mechanism = stated["charges"][0]["mechanism"]
    assert (mechanism["rate"], mechanism["divisor"], mechanism["steps"]) == (12 / 60, 12, 4)
    gaussian = dp_accounting.GaussianDpEvent(mechanism["noise_multiplier"])
    accountant = dp_accounting.pld.PLDAccountant().compose(dp_accounting.PoissonSampledDpEvent(0.2, gaussian), 4)
    assert stated["epsilon"] == pytest.approx(accountant.get_epsilon(60**-1.1), abs=0.003)
    assert 2.98 < stated["epsilon"] <= 3
    assert (stated["guarantee"], stated["unit"], stated["delta"]) == (True, "person", 60**-1.1)
    assert usertune.verify(run)["epsilon"] == usertune.verify(run / "release")["epsilon"] == stated["epsilon"]
    assert "**person**" in card(run)


def test_the_release_holds_nothing_private(run, data, base):
    files = {path.name: path.read_bytes() for path in (run / "release").iterdir()}
    model = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert set(files) == model | {"README.md", "privacy.json"}
    plan = json.loads((run / "private" / "run.json").read_text())
    for private in (run.parent, data, base, open_dataset(data).fingerprint, plan["base"]["digest"], "loss", "seconds"):
        assert str(private).encode() not in b"".join(files.values())


def test_an_adapter_does_not_name_its_local_base(tmp_path, config, base):
    usertune.train(config, "tuning.method=lora", out=tmp_path)
    files = tiny.snapshot(tmp_path / "release")
    assert any(name.endswith("adapter_config.json") for name in files)
    assert str(base).encode() not in b"".join(files.values())


def test_noise_too_small_to_reach_a_users_gradient_gives_no_guarantee(tmp_path, config):
    result = usertune.train(config, "privacy.noise_multiplier=0.01", out=tmp_path)
    assert not result["guarantee"]
    assert "noise is too small" in card(tmp_path)


def test_the_release_says_what_is_not_covered(tmp_path, run, config):
    disclosed = " ".join(statement(run)["not_covered"])
    for topic in ("sampling rate", "set δ", "several accounts", "quoted", "real arithmetic", "scores"):
        assert topic in disclosed
        assert topic in card(run)
    assert "median" not in disclosed
    usertune.train(config, "privacy={method: els, epsilon: 5, batch_size: 12, delta: 1e-5}", out=tmp_path / "els")
    disclosed = " ".join(statement(tmp_path / "els")["not_covered"])
    assert "median" in disclosed
    assert "set δ" not in disclosed
    counts = np.array([len(texts) for texts in tiny.people(60).values()])
    mechanism, median = statement(tmp_path / "els")["charges"][0]["mechanism"], np.ceil(np.median(counts))
    assert (mechanism["group_size"], mechanism["rate"]) == (median, 12 / np.minimum(counts, median).sum())


def test_an_empty_draw_still_counts_as_a_step(tmp_path, config):
    usertune.train(config, "privacy.cohort_size=1", "training.steps=12", "privacy.seed=0", out=tmp_path)
    records = [json.loads(line) for path in tmp_path.glob("private/metrics/*") for line in path.open()]
    assert len(records) == 12
    assert min(record["units"] for record in records) == 0


def test_two_runs_with_one_config_get_different_noise(tmp_path, config):
    for name in "ab":
        usertune.train(config, out=tmp_path / name)
    first, second = (tiny.flat(tiny.released_weights(tmp_path / name)) for name in "ab")
    assert np.mean(first == second) < 0.001


def test_an_ancestors_cost_adds_and_counts_once(tmp_path, run, config):
    alone = usertune.train(config, out=tmp_path / "alone")
    child = usertune.train(config, f"model.name={run}", out=tmp_path / "child")
    for key in ("epsilon", "delta"):
        assert child[key] == pytest.approx(statement(run)[key] + alone[key])
        assert usertune.verify(tmp_path / "child", run)[key] == child[key]
        assert usertune.verify(tmp_path / "alone", run)[key] == child[key]


@pytest.mark.parametrize(("override", "reason"), [("privacy.seed=0", "fixed seed"), (PLAIN, "not declared public")])
def test_a_lost_guarantee_is_lost_for_descendants_too(tmp_path, config, override, reason):
    usertune.train(config, override, out=tmp_path / "parent")
    usertune.train(config, f"model.name={tmp_path / 'parent' / 'release'}", out=tmp_path / "child")
    for run in (tmp_path / "parent", tmp_path / "child"):
        assert statement(run)["guarantee"] is False
        assert "no privacy guarantee" in card(run)
        with pytest.raises(TrainingError, match=f"no guarantee.*{reason}"):
            usertune.verify(run)


def test_pretraining_on_public_text_learns_and_costs_nothing(tmp_path, config, base):
    scratch = f"model={{tokenizer: {base}, layers: 1, width: 32, heads: 2, sequence_length: 16}}"
    public = f"data={tiny.write_public(tmp_path / 'public')}"
    assert not usertune.train(config, scratch, public, PLAIN, "training.steps=60", out=tmp_path / "base")["guarantee"]
    scores = usertune.evaluate(tmp_path / "base")
    assert scores["base_loss"] == pytest.approx(np.log(32), abs=0.1)
    assert scores["loss"] < 1.5
    tuned = usertune.train(config, f"model.name={tmp_path / 'base'}", out=tmp_path / "tuned")
    assert tuned["guarantee"]
    assert tuned["epsilon"] == usertune.epsilon(method="uls", rate=0.2, steps=4, noise_multiplier=1, delta=60**-1.1)


def test_an_ancestor_that_cannot_be_accounted_is_refused(tmp_path, run, config):
    domains = tiny.write_users(tmp_path / "domains", tiny.people(60), unit="domain")
    with pytest.raises(TrainingError, match="different units"):
        usertune.train(config, f"model.name={run}", f"data={domains}", out=tmp_path / "child")
    stripped = shutil.copytree(run / "release", tmp_path / "stripped", ignore=lambda *_: ["privacy.json"])
    with pytest.raises(TrainingError, match="cost is unknown"):
        usertune.train(config, f"model.name={stripped}", out=tmp_path / "child")


def edit(change):
    def tamper(release):
        stated = json.loads((release / "privacy.json").read_text())
        change(stated, stated["charges"][0])
        (release / "privacy.json").write_text(json.dumps(stated))

    return tamper


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (edit(lambda stated, _: stated.update(epsilon=1.0)), "states epsilon = 1.0"),
        (edit(lambda stated, charge: [part.update(epsilon=2.99) for part in (stated, charge)]), "charge that costs"),
        (edit(lambda _, charge: charge["mechanism"].update(steps=5)), "charge that costs"),
        (edit(lambda _, charge: charge["mechanism"].update(noise_multiplier=9)), "charge that costs"),
        (edit(lambda _, charge: charge["mechanism"].update(rate=2)), "damaged"),
        (edit(lambda _, charge: charge.update(fixed_seed=True)), "states guarantee = True"),
        (edit(lambda stated, _: stated.update(charges=[])), "states guarantee = True"),
        (edit(lambda stated, _: stated.update(files={})), "not part of the release"),
        (edit(lambda stated, _: stated.update(format_version=99)), "Upgrade"),
        (lambda release: (release / "model.safetensors").write_bytes(b"other"), "model.safetensors has changed"),
        (lambda release: (release / "config.json").unlink(), "config.json is missing"),
        (lambda release: (release / "pytorch_model.bin").touch(), "not part of the release"),
    ],
)
def test_verify_notices_tampering(tmp_path, run, tamper, message):
    release = shutil.copytree(run / "release", tmp_path / "release")
    tamper(release)
    with pytest.raises(TrainingError, match=message):
        usertune.verify(release)
