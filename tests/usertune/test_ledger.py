"""`usertune ledger`, and how `prepare`, `plan`, `train` and `fit` use a ledger."""

import json
import shutil
import signal

import pytest

import usertune
from pipelines.dataset import DataError, open_dataset
from pipelines.dataset.ledger.events import LedgerError
from tests import tiny
from tests.trainer import processes
from tests.trainer.interruption import Crash, interrupt
from tests.trainer.ledger.spender import spend
from trainer.ledger.account import Account
from trainer.privacy.secret import Secret
from trainer.training import workflow
from usertune.cli import main

PRIVATE = "privacy.noise_multiplier=null", "privacy.epsilon=4", "privacy.delta=1e-5"


@pytest.fixture
def data(tmp_path):
    return tiny.write_users(tmp_path / "users", tiny.people(60))


@pytest.fixture
def run(capsys):
    """Runs a command, and returns its exit status, its stdout and its stderr."""
    return lambda *words: (main([str(word) for word in words]), *capsys.readouterr())


def crash(*_):
    raise Crash


def write_config(folder, config):
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


def test_a_second_run_is_told_the_total_and_a_cap_stops_the_third(tmp_path, config, data, run):
    train = "train", write_config(tmp_path, config), *PRIVATE, "--out"
    first = usertune.train(config, *PRIVATE, out=tmp_path / "a")
    status, out, err = run(*train, tmp_path / "b")
    ledger = usertune.ledger(data)
    assert (status, ledger["path"], ledger["cap"]) == (0, f"{data}.ledger", None)
    together = usertune.verify(tmp_path / "a", tmp_path / "b")
    assert (
        (ledger["epsilon"], ledger["delta"]) == (together["epsilon"], together["delta"]) == (2 * first["epsilon"], 2e-5)
    )
    assert all("lists 2 jobs" in text and "δ = 2e-05" in text for text in (out, err))

    assert run("ledger", data, "--cap-epsilon", 10, "--cap-delta", 1e-4, "--reason", "The review\x1b[2J")[0] == 0
    before = tiny.snapshot(tmp_path)
    status, _, err = run(*train, tmp_path / "c")
    assert status == 2 and "what is left is ε = 2, δ = 8e-05:" in err
    assert tiny.snapshot(tmp_path) == before and not (tmp_path / "c").exists()
    assert run(*train, tmp_path / "b")[0] == 0

    changed = json.loads(run("ledger", f"{data}.ledger", "--cap-epsilon", 12, "--json")[1])
    assert changed["cap"] == {"epsilon": 12, "delta": 1e-4}
    assert [change["cap"]["epsilon"] for change in changed["cap_changes"]] == [10, 12]
    assert run(*train, tmp_path / "c")[0] == 0
    shown = run("ledger", data)[1]
    assert shown.count(" train ") == 3 and "The review\\x1b[2J" in shown


def test_the_cap_on_delta_holds_and_allows_exactly_itself(tmp_path, config, data):
    usertune.ledger(data, cap_delta=3e-5)
    for name in "abc":
        usertune.train(config, *PRIVATE, out=tmp_path / name)
    with pytest.raises(LedgerError, match="what is left is δ = 0:"):
        usertune.train(config, *PRIVATE, out=tmp_path / "d")


def test_a_stopped_run_counts_in_full_and_its_resume_and_its_children_add_it_no_more(tmp_path, config, data):
    usertune.ledger(data, cap_epsilon=4)
    interrupt(config, *PRIVATE, out=tmp_path / "parent")
    stopped = usertune.ledger(data)
    parent = usertune.train(config, *PRIVATE, out=tmp_path / "parent")
    assert usertune.ledger(data) == stopped and stopped["epsilon"] == parent["epsilon"]

    usertune.ledger(data, cap_epsilon=12)
    for name in ("left", "right"):
        child = usertune.train(config, *PRIVATE, f"model.name={tmp_path / 'parent'}", out=tmp_path / name)
    assert child["ledger"]["epsilon"] == pytest.approx(3 * parent["epsilon"])
    assert child["ledger"]["epsilon"] == usertune.verify(tmp_path / "left", tmp_path / "right")["epsilon"]


def test_a_run_that_dies_just_before_its_entry_is_checked_again_and_counts_once(tmp_path, config, data):
    usertune.ledger(data, cap_epsilon=4.5)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Account, "record", crash)
        usertune.train(config, *PRIVATE, out=tmp_path / "run")
    spend(data, "meanwhile")
    with pytest.raises(LedgerError, match="what is left"):
        usertune.train(config, *PRIVATE, out=tmp_path / "run")
    usertune.ledger(data, cap_epsilon=5)
    assert usertune.train(config, *PRIVATE, out=tmp_path / "run")["ledger"]["jobs"] == 2


def test_a_run_that_loses_a_race_leaves_its_folder_free(tmp_path, config, data, monkeypatch):
    usertune.ledger(data, cap_epsilon=4.5)
    begin = workflow.RunFolder.begin
    monkeypatch.setattr(workflow.RunFolder, "begin", lambda *arguments: (begin(*arguments), spend(data, "rival")))
    with pytest.raises(LedgerError, match="what is left"):
        usertune.train(config, *PRIVATE, out=tmp_path / "run")
    assert usertune.train(config, *PRIVATE, "privacy.epsilon=3", out=tmp_path / "run")["ledger"]["jobs"] == 2


@pytest.mark.slow
def test_two_trainers_at_once_cannot_both_have_the_last_of_the_cap_and_a_killed_one_resumes(tmp_path, config, data):
    usertune.ledger(data, cap_epsilon=7)
    overrides = *PRIVATE, "training.steps=150", "execution.checkpoint_steps=5"
    with (
        processes.launched(tmp_path, config, *overrides, out=tmp_path / "0") as (first,),
        processes.launched(tmp_path, config, *overrides, out=tmp_path / "1") as (second,),
    ):
        processes.wait_until(lambda: 2 in (first.poll(), second.poll()), jobs=[])
        winner = [first.returncode, second.returncode].index(None)
        [first, second][winner].send_signal(signal.SIGKILL)
        assert "what is left" in [second, first][winner].communicate()[1]
    assert usertune.train(config, *overrides, out=tmp_path / str(winner))["ledger"]["jobs"] == 1


@pytest.mark.parametrize("override", ["privacy.method=none", "privacy.seed=0"])
def test_a_run_without_a_guarantee_is_listed_and_a_cap_takes_it_only_as_an_experiment(tmp_path, config, data, override):
    listed = usertune.train(config, override, out=tmp_path / "a")["ledger"]
    assert (listed["guarantee"], listed["epsilon"]) == (False, None) and "Entry 1" in listed["why_no_guarantee"][0]
    assert usertune.ledger(data, cap_epsilon=1, mark_experiments=[1])["epsilon"] == 0
    with pytest.raises(LedgerError, match=r"has no guarantee.*--experiment"):
        usertune.train(config, override, out=tmp_path / "b")
    assert main(["train", str(write_config(tmp_path, config)), override, "--experiment", f"--out={tmp_path}/b"]) == 0
    ledger = usertune.ledger(data)
    assert [(entry["guarantee"], entry["experiment"]) for entry in ledger["entries"]] == [(False, True)] * 2
    assert (ledger["guarantee"], ledger["epsilon"]) == (True, 0)


@pytest.mark.slow
def test_a_scaling_grid_is_an_experiment(tmp_path, config, data, base):
    models = [{"name": None, "tokenizer": str(base), "layers": 1, "width": width, "heads": 1} for width in (8, 16)]
    grid = {"models": models, "noise_batch_ratios": [0.01, 0.1], "batch_size": 4}
    settings = {key: value for key, value in config.items() if key != "privacy"} | {"scaling": grid}
    usertune.ledger(data, cap_epsilon=100)
    with pytest.raises(LedgerError, match="fixed seed"):
        usertune.scaling_grid(settings, "training.steps=40", out=tmp_path / "grid")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(workflow, "run_steps", crash)
        usertune.scaling_grid(settings, "training.steps=40", out=tmp_path / "grid", experiment=True)
    assert [entry["experiment"] for entry in usertune.ledger(data)["entries"]] == [True]


@pytest.mark.parametrize(
    "options",
    [{"steps": 4, "budget": 8}, pytest.param({"gradients": 64}, marks=pytest.mark.slow)],
    ids=["survey", "census"],
)
def test_a_plan_is_recorded_before_it_draws_noise_and_its_run_adds_the_rest(tmp_path, config, data, options):
    settings = {key: value for key, value in config.items() if key not in ("privacy", "training")}

    def plan():
        return usertune.plan(data, epsilon=8, config=settings, out=tmp_path / "plan.yaml", **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Secret, "fresh", crash)
        plan()
    lost = usertune.ledger(data)["epsilon"]
    planned = plan()
    assert lost == pytest.approx(planned["planning_epsilon"])
    assert "would be refused" not in str(plan()["warnings"])
    usertune.ledger(data, cap_epsilon=8)
    assert "would be refused" in str(plan()["warnings"])
    usertune.ledger(data, cap_epsilon=8 + lost)
    trained = usertune.train(planned["config"], out=tmp_path / "run")
    assert trained["ledger"]["jobs"] == 3 and trained["ledger"]["epsilon"] == pytest.approx(trained["epsilon"] + lost)
    with pytest.raises(LedgerError, match="what is left"):
        usertune.plan(data, epsilon=8, config=settings, out=tmp_path / "another.yaml", **options)

    imported = usertune.ledger(tmp_path / "new", import_from=tmp_path / "plan.yaml")
    assert imported["epsilon"] == pytest.approx(planned["planning_epsilon"])


@pytest.mark.slow
def test_fit_spends_nothing_unless_the_cap_has_room_for_all_of_it(tmp_path, base, caplog):
    caplog.set_level("INFO", "usertune")
    rows = [{"user": user, "text": text} for user, texts in tiny.people(80).items() for text in texts]
    small = "execution.mesh.data=1", "execution.buckets=1", "model.sequence_length=16", "tuning.method=full"
    options = {"model": base, "gradients": 64, "ledger": tmp_path / "ledger", "out": tmp_path / "fit"}
    usertune.ledger(tmp_path / "ledger", cap_epsilon=6)
    with pytest.raises(LedgerError, match="needs ε = 8, δ = 1e-06, and what is left is ε = 6:"):
        usertune.fit(rows, *small, epsilon=8, **options)
    assert usertune.ledger(tmp_path / "ledger")["entries"] == [] and "Timing" not in caplog.text
    fitted = usertune.fit(rows, *small, epsilon=6, **options)
    assert caplog.text.count("Timing") == 1
    assert fitted["ledger"]["jobs"] == 2 and fitted["ledger"]["epsilon"] == pytest.approx(fitted["epsilon"])
    imported = usertune.ledger(tmp_path / "new", import_from=tmp_path / "fit")
    assert imported["epsilon"] == fitted["epsilon"]


def test_earlier_work_is_imported_once_even_past_the_cap(tmp_path, config, data):
    finished = usertune.train(config, *PRIVATE, out=tmp_path / "finished")
    interrupt(config, *PRIVATE, out=tmp_path / "stopped")
    shutil.copytree(tmp_path / "finished" / "release", tmp_path / "published")
    sources = [tmp_path / name for name in ("published", "finished", "stopped", "users.ledger")]
    with pytest.raises(LedgerError, match="holds no record"):
        usertune.ledger(tmp_path / "new", import_from=[*sources, data])
    assert not (tmp_path / "new").exists()
    for _ in range(2):
        ledger = usertune.ledger(tmp_path / "new", cap_epsilon=5, import_from=sources)
        assert len(ledger["entries"]) == 2 and ledger["epsilon"] == 2 * finished["epsilon"]
    assert ledger["left"]["epsilon"] == 0 and "More has been spent" in ledger["warnings"][0]
    assert usertune.ledger(tmp_path / "own", import_from=tmp_path / "users.ledger")["epsilon"] == ledger["epsilon"]


def test_versions_of_the_data_share_a_ledger_and_an_erasure_lists_the_earlier_releases(tmp_path, config, run):
    table, ledger, erased = tmp_path / "rows.jsonl", tmp_path / "people", tmp_path / "erased.txt"
    rows = [{"user": user, "text": text} for user, texts in tiny.people(40).items() for text in texts]
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    erased.write_text("user3\n")
    plain = usertune.prepare("table", table, tmp_path / "plain")
    tied = usertune.prepare("table", table, tmp_path / "tied", ledger=ledger)
    assert plain["fingerprint"] == tied["fingerprint"] and not (tmp_path / "tied.ledger").exists()
    assert (plain["ledger"], tied["ledger"]) == (str(tmp_path / "plain.ledger"), str(ledger))
    assert usertune.ledger(tmp_path / "plain.ledger")["entries"] == []
    versions = [json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("plain", "tied")]
    assert [manifest["format_version"] for manifest in versions] == [1, 3]
    for name in ("plain", "tied"):
        usertune.train(config, *PRIVATE, f"data={tmp_path / name}", out=tmp_path / f"run-{name}")

    status, out, _ = run(
        "prepare", "table", table, "--out", tmp_path / "tied", "--overwrite", "--exclude-users", erased
    )
    assert status == 0 and f"ledger: {ledger}\n" in out
    assert all(str(tmp_path / f"run-{name}" / "release") in out for name in ("plain", "tied"))
    assert usertune.rebuild(tmp_path / "tied", tmp_path / "copy")["ledger"] == str(ledger)
    assert not (tmp_path / "copy.ledger").exists()
    assert usertune.train(config, *PRIVATE, f"data={tmp_path / 'copy'}", out=tmp_path / "next")["ledger"]["jobs"] == 2

    shutil.rmtree(ledger)
    with pytest.raises(LedgerError, match="is missing"):
        usertune.prepare("table", table, tmp_path / "tied", ledger=ledger, overwrite=True)
    with pytest.raises(DataError, match="inside --out"):
        usertune.prepare("table", table, tmp_path / "other", ledger=tmp_path / "other" / "ledger")
    with pytest.raises(DataError, match="Leave out --ledger"):
        usertune.prepare("table", table, tmp_path / "other", public=True, ledger=ledger)


def test_importing_a_folder_finds_every_job_below_it(tmp_path, config):
    runs = [tmp_path / "project" / place for place in ("runs/plain", "runs/fit/run", "runs/plain/nested")]
    epsilon = sum(usertune.train(config, *PRIVATE, out=run)["epsilon"] for run in runs)
    shutil.rmtree(runs[1] / "private")
    (tmp_path / "project" / "loop").symlink_to(tmp_path / "project")
    assert usertune.ledger(tmp_path / "new", import_from=tmp_path / "project")["epsilon"] == pytest.approx(epsilon)
    (runs[1] / "release" / "privacy.json").unlink()
    with pytest.raises(LedgerError, match="has lost both"):
        usertune.ledger(tmp_path / "new", import_from=tmp_path / "project")


@pytest.mark.parametrize("loss", ["a kill while publishing", "a damaged manifest", "the whole dataset"])
def test_preparing_again_does_not_lose_the_cap(tmp_path, loss):
    rows, out = [{"user": "ann", "text": "Hello"}], tmp_path / "data"
    usertune.prepare("table", rows, out, ledger=None if loss == "the whole dataset" else tmp_path / "elsewhere")
    ledger = usertune.ledger(out, cap_epsilon=0.5)["path"]
    if loss == "the whole dataset":
        shutil.rmtree(out)
    elif loss == "a damaged manifest":
        (out / "manifest.json").write_text("{")
    else:
        (out / "manifest.json").unlink()
    usertune.prepare("table", rows, out, overwrite=True)
    assert open_dataset(out).manifest.ledger.path == ledger


@pytest.mark.slow
def test_a_dataset_from_the_shards_of_a_tied_one_is_tied_too(tmp_path):
    rows = [{"user": user, "text": text} for user, texts in tiny.people(9).items() for text in texts]
    usertune.prepare("table", rows, tmp_path / "data", ledger=tmp_path / "people")
    derived = usertune.prepare("grouper", f"{tmp_path}/data/train.tfrecord*", tmp_path / "derived")
    assert derived["ledger"] == str(tmp_path / "people")


def test_a_cap_that_applies_to_nothing_says_so(tmp_path, data):
    assert "no dataset uses it yet" in usertune.ledger(tmp_path / "usres", cap_epsilon=1)["warnings"][0]
    usertune.ledger(tmp_path / "usres", tie=data)
    assert "do not apply" in usertune.ledger(f"{data}.ledger", cap_epsilon=1)["warnings"][0]


def test_bad_input_gets_one_message_and_changes_nothing(tmp_path, data, run):
    spend(data, "a")
    (tmp_path / "notes.txt").write_text("mine")
    cases = {
        (tmp_path / "absent",): "There is no ledger",
        (tmp_path / "absent", "--tie", data): "There is no ledger",
        (tmp_path, "--cap-epsilon", 1): "is not a ledger",
        (tmp_path / "notes.txt", "--cap-epsilon", 1): "a ledger is a folder",
        (data, "--cap-epsilon", "nan"): "finite number",
        (data, "--cap-epsilon", -1): "finite number",
        (data, "--cap-delta", 1): "below 1",
        (data, "--cap-epsilon", 1, "--remove-cap"): "one or the other",
        (data, "--reason", "why"): "--reason",
        (data, "--cap-epsilon", 1, "--import", tmp_path / "absent"): "not there",
        (data, "--cap-epsilon", 1, "--tie", tmp_path / "absent"): "no dataset",
        (data, "--mark-experiment", 1): "has a guarantee",
        (data, "--mark-experiment", 0): "has 1 entries",
    }
    before = tiny.snapshot(tmp_path)
    for words, message in cases.items():
        status, _, err = run("ledger", *words)
        assert status == 2 and message in err and err.count("\n") == 1, words
    assert tiny.snapshot(tmp_path) == before
