"""A sweep's stated cost, its total, its private choice, and its entries in the ledger."""

import json
import logging
import shutil

import pytest

import usertune
from accounting import composed_epsilon
from pipelines.dataset.ledger.events import LedgerError
from pipelines.dataset.manifest import read_manifest, write_manifest
from pipelines.dataset.paths import locate
from pipelines.dataset.writer import write_dataset
from tests import tiny
from tests.trainer.ledger.spender import spend
from trainer.errors import TrainingError
from trainer.ledger.account import Account
from trainer.runs.statement import read_statement
from usertune.sweeps import job

PRIVATE_CHOICE = "sweep.choose=private", "privacy.score={epsilon: 3, examples_per_user: 1}"


def settings_in(folder, base, split_by=None):
    splits = {"train": tiny.people(60), "validation": tiny.people(60, 1, "v"), "test": tiny.people(12, 2, "t")}
    write_dataset(folder / "users", splits, "person")
    manifest = read_manifest(locate(folder / "users"))
    prepared = manifest.job.model_copy(update={"settings": {"split_by": split_by}})
    write_manifest(locate(folder / "users"), manifest.model_copy(update={"job": prepared}))
    grid = {"methods": ["uls"], "epsilons": [8], "budgets": [12], "learning_rates": [0.01, 0.02], "max_examples": 20}
    return tiny.settings(base, folder / "users") | {"privacy": {"delta": 1e-5}, "sweep": grid}


@pytest.fixture
def settings(tmp_path, base):
    return settings_in(tmp_path, base)


def stop(*_, **__):
    raise KeyboardInterrupt


def statements_of(folder):
    return {run.name: read_statement(run / "release") for run in sorted((folder / "runs").iterdir())}


def test_it_states_its_cost_first_and_the_ledger_counts_its_runs_together(tmp_path, settings, caplog, monkeypatch):
    data, out, stated = settings["data"], tmp_path / "sweep", usertune.sweep(settings, out="none", dry_run=True)["cost"]
    usertune.ledger(data, cap_epsilon=stated["epsilon"] - 0.01)
    with pytest.raises(LedgerError, match="what is left"):
        usertune.sweep(settings, out=out)
    assert usertune.ledger(data, cap_epsilon=stated["epsilon"])["entries"] == []

    with monkeypatch.context() as patch, caplog.at_level(logging.INFO), pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "train", stop)
        usertune.sweep(settings, out=out)
    assert "2 private runs together cost ε = " in caplog.text and usertune.ledger(data)["epsilon"] == stated["epsilon"]

    result, ledger = usertune.sweep(settings, out=out), usertune.ledger(data)
    assert result["spent"] == stated and 8 < stated["epsilon"] < 15 and ledger["epsilon"] == stated["epsilon"]
    assert [(entry["job"], entry["paid_by_sweep"]) for entry in ledger["entries"]] == [
        ("sweep", False),
        ("train", True),
        ("train", True),
    ]
    assert all(statement.epsilon <= 8 for statement in statements_of(out).values())
    for sources in ([out], [result["chosen"][0]["release"], out], [out, data + ".ledger"]):
        shutil.rmtree(tmp_path / "new", ignore_errors=True)
        assert usertune.ledger(tmp_path / "new", import_from=sources)["epsilon"] == stated["epsilon"]

    usertune.ledger(data, remove_cap=True)
    child = {key: value for key, value in settings.items() if key != "sweep"}
    overrides = "privacy={method: uls, epsilon: 1, cohort_size: 12}", f"model.name={result['chosen'][0]['release']}"
    total = usertune.train(child, *overrides, out=tmp_path / "child")["ledger"]["epsilon"]
    assert total == pytest.approx(stated["epsilon"] + 1, rel=1e-3)


@pytest.mark.slow
def test_a_copy_of_a_booked_sweep_pays_again_in_the_ledger(tmp_path, settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "train", stop)
        usertune.sweep(settings, out=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    booked = usertune.sweep(settings, out=tmp_path / "a")["spent"]["epsilon"]
    usertune.ledger(settings["data"], cap_epsilon=booked + 8)
    with pytest.raises(LedgerError, match="what is left"):
        usertune.sweep(settings, out=tmp_path / "b")
    assert usertune.ledger(settings["data"])["epsilon"] == pytest.approx(booked + 8, rel=1e-3)


def test_a_sweep_that_loses_a_race_books_nothing(tmp_path, settings, monkeypatch):
    usertune.ledger(settings["data"], cap_epsilon=15)
    monkeypatch.setattr(Account, "check", lambda *_: spend(settings["data"], "rival", 10))
    with pytest.raises(LedgerError, match="what is left"):
        usertune.sweep(settings, out=tmp_path / "sweep")
    assert not (tmp_path / "sweep/private/sweep.json").exists()


def test_a_cap_refuses_a_baseline_without_privacy_before_any_run(tmp_path, settings):
    usertune.ledger(settings["data"], cap_epsilon=100)
    grid = "sweep.methods=[uls, none]", "sweep.learning_rates=[0.01]"
    with pytest.raises(LedgerError, match="--experiment"):
        usertune.sweep(settings, *grid, out=tmp_path / "sweep")
    assert usertune.ledger(settings["data"])["entries"] == []
    result = usertune.sweep(settings, *grid, out=tmp_path / "sweep", experiment=True)
    assert result["ledger"]["epsilon"] == result["spent_by_private_runs"]["epsilon"]


def test_a_total_is_divided_among_the_runs_and_never_passed(tmp_path, settings):
    overrides, out = ("sweep.epsilons=null", "sweep.total_epsilon=6"), tmp_path / "sweep"
    result = usertune.sweep(settings, *overrides, out=out)
    mechanisms = [statement.charges[-1].mechanism for statement in statements_of(out).values()]
    assert 5.9 < composed_epsilon(mechanisms, 1e-5) <= result["spent"]["epsilon"] <= 6
    assert 3 < result["chosen"][0]["epsilon"] < 6

    with pytest.raises(TrainingError, match=r"The grid has changed.*may change only `execution`"):
        usertune.sweep(settings, *overrides, "sweep.learning_rates=[0.01, 0.02, 0.03]", out=out)
    (lost,) = result["chosen"][0]["runs"]
    shutil.rmtree(out / "runs" / lost)
    again = usertune.sweep(settings, *overrides, out=out)
    assert again["spent"] == result["spent"] and again["ledger"] == result["ledger"]
    assert "folder is gone" in again["failed"][lost] and again["chosen"][0]["runs"] != [lost]


@pytest.mark.parametrize("split_by", ["user", None], ids=["other users", "the same users"])
def test_a_private_choice_ignores_exact_losses_and_its_winner_states_the_whole_cost(tmp_path, base, split_by):
    settings, out = settings_in(tmp_path, base, split_by), tmp_path / "sweep"

    def loss_that_prefers_the_worst(run, *_, **__):
        return read_statement(run / "release").score.loss_gain

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "loss_of", loss_that_prefers_the_worst)
        result = usertune.sweep(settings, *PRIVATE_CHOICE, out=out)
    statements, (winner,) = statements_of(out), result["chosen"]
    assert winner["runs"] == [max(statements, key=lambda name: statements[name].score.loss_gain)]

    scores, runs = ([each.charges[place].mechanism for each in statements.values()] for place in (-2, -1))
    apart = max(composed_epsilon(runs, 1e-5), composed_epsilon(scores, 1e-5))
    whole = apart if split_by else composed_epsilon(runs + scores, 1e-5)
    verified = usertune.verify(winner["release"])
    assert verified["epsilon"] == pytest.approx(whole, rel=1e-3) and verified["delta"] == pytest.approx(1e-5)
    assert verified["epsilon"] == winner["epsilon"] == result["spent"]["epsilon"] == result["ledger"]["epsilon"]
    assert verified["epsilon"] > 1.1 * statements[winner["runs"][0]].charges[-1].epsilon
    assert usertune.verify(*(out / "runs" / name for name in statements))["epsilon"] == verified["epsilon"]
    assert usertune.ledger(tmp_path / "new", import_from=out)["epsilon"] == verified["epsilon"]
    sentences = " ".join(statements[winner["runs"][0]].not_covered)
    assert "is charged as listed" in sentences and "by scores on private data is not charged" not in sentences

    file = locate(winner["release"]) / "privacy.json"
    stated = json.loads(file.read_text())
    stated["charges"][0]["mechanisms"] *= 2
    file.write_text(json.dumps(stated))
    with pytest.raises(TrainingError, match="Do not rely"):
        usertune.verify(winner["release"])


@pytest.mark.slow
def test_a_closed_sweep_that_is_killed_while_it_loads_loses_no_run(tmp_path, settings, monkeypatch):
    state_file, states = tmp_path / "sweep/private/sweep.json", []

    def die(*_, **__):
        states.append(state_file.read_bytes())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "train", die)
        usertune.sweep(settings, *PRIVATE_CHOICE, out=tmp_path / "sweep")
    state_file.write_bytes(states[0])
    result = usertune.sweep(settings, *PRIVATE_CHOICE, out=tmp_path / "sweep")
    assert result["failed"] == {} and result["ledger"]["epsilon"] == result["spent"]["epsilon"]


def test_a_sweep_with_a_private_choice_finishes_in_one_folder_and_trains_no_run_twice(tmp_path, settings, monkeypatch):
    true_train = job.train
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(job, "loss_of", stop)
        usertune.sweep(settings, *PRIVATE_CHOICE, out=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(TrainingError, match="--only-copy"):
        usertune.sweep(settings, *PRIVATE_CHOICE, out=tmp_path / "b")

    def delete_and_train(config, out, **options):
        shutil.rmtree(out.path, ignore_errors=True)
        return true_train(config, out, **options)

    monkeypatch.setattr(job, "train", delete_and_train)
    result = usertune.sweep(settings, *PRIVATE_CHOICE, out=tmp_path / "b", only_copy=True)
    (lost,) = result["failed"]
    assert "folder is gone" in result["failed"][lost] and not (tmp_path / "b/runs" / lost / "release").exists()
    assert result["spent"]["epsilon"] == usertune.verify(result["chosen"][0]["release"])["epsilon"]


@pytest.mark.slow
def test_a_sweep_from_before_its_ledger_is_recorded_in_full_when_it_is_widened(tmp_path, settings):
    usertune.sweep(settings, "sweep.methods=[uls, none]", "sweep.learning_rates=[0.01]", out=tmp_path / "sweep")
    shutil.rmtree(settings["data"] + ".ledger")
    result = usertune.sweep(settings, out=tmp_path / "sweep")
    assert not result["ledger"]["guarantee"]
    assert result["ledger"]["spent_by_private_runs"]["epsilon"] == result["spent_by_private_runs"]["epsilon"] > 15


def test_what_cannot_work_is_refused_before_anything_is_spent(tmp_path, settings):
    cases = {
        ("sweep.total_epsilon=8",): "sweep.epsilons=null",
        ("sweep.total_epsilon=0.001", "sweep.epsilons=null"): "leaves less than",
        ("privacy.score.epsilon=1",): "only with `sweep.choose: private`",
        ("sweep.choose=private", "sweep.methods=[uls, none]"): "no private score",
        ("sweep.choose=private", "sweep.repeats=2", "sweep.repeat=chosen"): "sweep.repeat=all",
        ("sweep.choose=private", "privacy.score.split=test"): "validation split",
        ("sweep.choose=private", "privacy.score.epsilon=0.1"): "validation users",
        # The larger ε alone could tell. Running only that would show the number of validation users.
        ("sweep.choose=private", "sweep.epsilons=[1, 16]"): "validation users",
    }
    for overrides, message in cases.items():
        with pytest.raises(TrainingError, match=message):
            usertune.sweep(settings, *overrides, out=tmp_path / "sweep")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["users"]
