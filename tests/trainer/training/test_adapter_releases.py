"""Releases in the base's dtype or of the adapter alone, and what it costs to start from an adapter."""

import re
import shutil

import numpy as np
import pytest
from upath import UPath

import usertune
from pipelines.dataset import open_dataset
from tests import tiny
from tests.released.stored import V1
from tests.trainer.interruption import interrupt
from tests.trainer.saved_models import (
    change_json,
    copy_in_dtype,
    folder_of,
    load,
    our_logits,
    read_json,
    save_adapter,
    their_logits,
    with_peft,
)
from trainer.config_file import load_config
from trainer.errors import TrainingError
from trainer.models.families import ENCODERS, FAMILIES
from trainer.models.storage import read_model
from trainer.runs import checkpoints
from trainer.runs.starting_point import open_starting_point
from trainer.training.job import Job, open_job

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LORA = "tuning={method: lora, rank: 2}"
ALONE = "release.weights=adapter"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, base, data):
    """Runs of LoRA on the public base, merged and alone, and a child of the first that releases its adapter alone."""
    folder, settings = tmp_path_factory.mktemp("adapters"), tiny.settings(base, data)
    usertune.train(settings, LORA, out=folder / "merged")
    usertune.train(settings, LORA, ALONE, "training.learning_rate=0.1", out=folder / "alone")
    usertune.train(settings, LORA, ALONE, f"model.name={folder / 'merged'}", out=folder / "child")
    return folder


@pytest.fixture
def charges_of(config):
    def ids(name, base=None):
        overrides = [f"model.name={name}", f"model.base={base or 'null'}"]
        return [charge.id for charge in open_starting_point(load_config(config, overrides)).charges]

    return ids


def stated_ids(run):
    return [charge["id"] for charge in read_json(run / "release/privacy.json")["charges"]]


def test_an_adapter_alone_is_the_model_that_would_have_been_merged(tmp_path, config, base):
    for name, form in {"merged": "release.weights=merged", "alone": ALONE}.items():
        usertune.train(config, LORA, form, "privacy.seed=0", "tuning.alpha=5", out=tmp_path / name)
    assert not list(tmp_path.glob("alone/release/model*")) and not (tmp_path / "alone/release/config.json").exists()
    merged, alone = (usertune.evaluate(tmp_path / name) for name in ("merged", "alone"))
    assert (alone["loss"], alone["base_loss"]) == pytest.approx((merged["loss"], merged["base_loss"]), abs=1e-6)
    expected = their_logits(load(tmp_path / "merged/release"))
    np.testing.assert_allclose(their_logits(with_peft(base, tmp_path / "alone/release")), expected, atol=1e-5)
    assert str(base).encode() not in b"".join(tiny.snapshot(tmp_path / "alone/release").values())


def test_every_command_takes_an_adapter_alone(runs, monkeypatch):
    monkeypatch.chdir(runs)
    assert usertune.verify("alone")["guarantee"]
    assert usertune.generate("./alone", "w1", max_new_tokens=3)["texts"][0].startswith("w1")
    assert usertune.audit("alone", attacks=["inference"], users=5)["inference"]["auroc"] >= 0
    assert usertune.report("alone")["models"] == 1


@pytest.mark.parametrize(
    "family", [name if name in ("llama", "bert") else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_an_adapters_folder_stands_alone_and_its_model_cards_code_runs(
    tmp_path, config, families, family, monkeypatch, capsys
):
    labels = ["task.labels=[long, short, middling, other]"] if family in ENCODERS else []
    usertune.train(config, *families[family], *labels, LORA, "training.learning_rate=0.05", out=tmp_path / "run")
    adapter = shutil.copytree(tmp_path / "run/release/adapter", tmp_path / "release/adapter")
    assert usertune.verify(adapter) == usertune.verify(tmp_path / "run")
    shutil.copytree(folder_of(families[family]), tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (adapter / "README.md").read_text(), re.S)[1].replace("Hello", "w3 w4"), names
    )
    np.testing.assert_allclose(their_logits(names["model"]), our_logits(tmp_path / "run/release"), atol=1e-4)
    if family in ENCODERS:  # Other tokens would often get the same label by chance.
        assert [tiny.VOCABULARY[token] for token in names["text"].input_ids[0]] == ["[BOS]", "w3", "w4", "[EOS]"]
    (text,) = usertune.generate(tmp_path / "run/release/adapter", "w3 w4", max_new_tokens=20)["texts"]
    assert capsys.readouterr().out.splitlines()[-1] == text


def test_a_release_in_the_bases_dtype_is_scored_as_it_is_rounded(tmp_path, config, base):
    import torch

    narrow = copy_in_dtype(base, tmp_path / "narrow", "bfloat16")
    overrides = LORA, f"model.name={narrow}", "privacy.seed=0", "privacy.score={epsilon: 20, split: validation}"
    gains = {}
    for dtype in ("float32", "base"):
        usertune.train(
            config, *overrides, "training.learning_rate=1e-3", f"release.dtype={dtype}", out=tmp_path / dtype
        )
        gains[dtype] = read_json(tmp_path / dtype / "release/privacy.json")["score"]["loss_gain"]
    wide, rounded = (load(tmp_path / dtype / "release", dtype="auto") for dtype in gains)
    assert (wide.dtype, rounded.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(rounded.state_dict(), wide.bfloat16().state_dict(), rtol=0, atol=0)
    assert gains["base"] != gains["float32"]
    assert read_json(tmp_path / "base/release/adapter/privacy.json")["score"] is None
    assert "rounded to bfloat16" in (tmp_path / "base/release/README.md").read_text()


def test_the_model_that_a_run_scores_is_the_one_that_it_releases(tmp_path, config, base):
    narrow = copy_in_dtype(base, tmp_path / "narrow", "bfloat16")
    overrides = f"model.name={narrow}", "release.dtype=base"
    usertune.train(config, *overrides, out=tmp_path / "run")
    job = open_job(load_config(config, overrides), None, fit_memory=False)
    released = read_model(UPath(tmp_path / "run/release"))
    trained = checkpoints.restore_weights(UPath(tmp_path / "run/private/checkpoints"), 4, job.network.optimized_names)
    assert job.tuned_model(trained).digest() == released.digest()
    assert any((trained[name] != released.weights[name]).any() for name in trained)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [([ALONE], "needs `tuning.method: lora`"), ([LORA, ALONE, "release.dtype=base"], "always float32")],
)
def test_a_release_that_cannot_be_made_is_refused_at_once(config, overrides, message):
    with pytest.raises(TrainingError, match=message):
        load_config(config, overrides)


def test_a_resume_cannot_change_the_form_of_the_release(tmp_path, config):
    with pytest.raises(TrainingError, match=r"`release\.weights` was merged"):
        usertune.train(config, LORA, ALONE, out=interrupt(config, LORA, out=tmp_path))


def test_a_release_and_its_adapter_are_one_release(tmp_path, runs, config):
    adapter = runs / "merged/release/adapter"
    usertune.train(config, f"model.name={adapter}", out=tmp_path)
    assert stated_ids(tmp_path)[:-1] == stated_ids(runs / "merged")
    assert usertune.verify(runs / "merged", adapter, runs / "child", tmp_path)["charges"] == 3


@pytest.mark.parametrize("form", ["release.weights=merged", ALONE])
def test_the_adapters_of_two_copies_of_a_run_are_two_releases(tmp_path, config, form):
    shutil.copytree(interrupt(config, LORA, form, out=tmp_path / "a"), tmp_path / "b")
    usertune.train(config, LORA, form, out=tmp_path / "a")
    other_data = tiny.write_users(tmp_path / "others", tiny.people(60, seed=5))
    with pytest.MonkeyPatch.context() as patch:
        # The copy goes on with other users' text, as if the check of the dataset had been got round.
        patch.setattr(Job, "_training_split", lambda *_, **__: open_dataset(other_data).split("train"))
        usertune.train(config, LORA, form, out=tmp_path / "b", only_copy=True)
    adapters = [next((tmp_path / name).rglob("adapter_config.json")).parent for name in "ab"]
    with pytest.raises(TrainingError, match="different releases of one run"):
        usertune.verify(*adapters)


def test_a_start_from_an_adapter_pays_for_it_and_for_its_base(tmp_path, runs, base, charges_of):
    assert charges_of(runs / "alone") == stated_ids(runs / "alone")
    assert charges_of(runs / "child") == stated_ids(runs / "child") and len(stated_ids(runs / "child")) == 2
    published = shutil.copytree(runs / "alone/release", tmp_path / "published")
    assert charges_of(published, base) == stated_ids(runs / "alone")
    strangers = save_adapter(runs / "merged/release", tmp_path / "strangers")
    assert charges_of(strangers) == charges_of(strangers, base) == stated_ids(runs / "merged")
    public = save_adapter(base, tmp_path / "public")
    assert (charges_of(public), charges_of(public, runs / "merged")) == ([], stated_ids(runs / "merged"))


def test_an_adapter_of_ours_goes_only_on_its_own_base(runs, base, charges_of):
    for adapter, other_base in [("alone", runs / "merged"), ("child", base)]:
        with pytest.raises(TrainingError, match="was trained on another model"):
            charges_of(runs / adapter, other_base)


def test_whatever_another_tool_saves_of_an_adapter_is_not_taken_for_public(tmp_path, runs, base, charges_of):
    import transformers

    release = runs / "alone/release"
    with_peft(base, release).save_pretrained(tmp_path / "saved again")
    with_peft(base, release).merge_and_unload().save_pretrained(tmp_path / "merged")
    transformers.AutoTokenizer.from_pretrained(release).save_pretrained(tmp_path / "merged")
    stripped = shutil.copytree(runs / "merged/release", tmp_path / "stripped", ignore=lambda *_: ["privacy.json"])
    on_stripped = save_adapter(stripped, tmp_path / "on stripped")
    for folder, its_base in [("saved again", base), ("merged", None), ("stripped/adapter", base), (on_stripped, None)]:
        with pytest.raises(TrainingError, match="cost is unknown"):
            charges_of(tmp_path / folder, its_base)


def test_an_adapter_that_was_changed_does_not_keep_its_statement(tmp_path, runs, base, charges_of):
    changed = shutil.copytree(runs / "alone/release", tmp_path / "changed")
    change_json(changed / "adapter_config.json", lora_alpha=9)
    with pytest.raises(TrainingError, match="has changed since its release"):
        charges_of(changed, base)


def test_an_adapter_from_version_1_is_its_release_or_is_refused(tmp_path, base, charges_of):
    run = shutil.copytree(V1 / "files/runs/finished", tmp_path / "run")
    assert charges_of(run / "release/adapter") == stated_ids(run)
    copied_out = shutil.copytree(run / "release/adapter", tmp_path / "adapter")
    with_peft(base, copied_out).save_pretrained(run / "release/adapter")
    for folder in (copied_out, run / "release/adapter"):
        with pytest.raises(TrainingError, match="cost is unknown"):
            charges_of(folder, base)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["embed_tokens", "q_proj", "up_proj"], "modules_to_save": ["norm"], "r": 3}),
        ("bert", {"task_type": "SEQ_CLS", "target_modules": ["dense", "query"], "use_rslora": True}),
    ],
)
def test_a_run_from_an_adapter_releases_one_adapter_for_the_same_base(tmp_path, config, families, family, settings):
    base = folder_of(families[family])
    start = save_adapter(base, tmp_path / "start", **settings)
    change_json(start / "adapter_config.json", base_model_name_or_path=None)
    overrides = *families[family], f"model.name={start}", f"model.base={base}", LORA, "training.learning_rate=0.05"
    usertune.train(config, *overrides, out=interrupt(config, *overrides, out=tmp_path / "run"))
    release = tmp_path / "run/release"
    expected = their_logits(load(release))
    np.testing.assert_allclose(their_logits(with_peft(base, release / "adapter")), expected, atol=1e-4)
    np.testing.assert_allclose(our_logits(release / "adapter"), expected, atol=1e-4)
    scores = usertune.evaluate(tmp_path / "run")
    assert scores["loss"] != scores["base_loss"]


def test_an_adapter_whose_own_base_is_lost_is_warned_of_and_disclosed(tmp_path, config, base, caplog):
    adapter = save_adapter(base, tmp_path / "adapter")
    settings = load_config(config, [f"model.name={adapter}", f"model.base={base}"])
    assert open_starting_point(settings).not_covered == []
    change_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "lost"))
    (sentence,) = open_starting_point(settings).not_covered
    assert "could not be found" in sentence and str(tmp_path) not in sentence and sentence in caplog.text
