"""`usertune fit`, and the plans that follow a recipe."""

import json

import pytest

import usertune
from tests import tiny
from tests.trainer.interruption import Crash
from tests.trainer.saved_models import change_json, save_adapter
from trainer.config_file import load_config
from trainer.errors import TrainingError
from trainer.privacy.disclosures import not_covered_by
from trainer.runs import checkpoints
from trainer.survey.balancing import balanced_scales
from trainer.training.timing import Speed
from usertune.cli import main
from usertune.commands.preparing.data import JOB_OPTIONS
from usertune.commands.preparing.source_options import SOURCE_OPTIONS
from usertune.planning import draft, recipes

SMALL = ("execution.mesh.data=1", "execution.buckets=1", "execution.microbatch_size=16", "model.sequence_length=16")
SPEED = Speed(1e-3, 5e-4, 0.1, 10, 1, (8, 16))


SCALES = {}


def scales_of_once(model, *tuning):
    """Spares the tests a compilation for each plan."""
    key = model.digest(), tuning
    if key not in SCALES:
        SCALES[key] = balanced_scales(model, *tuning)
    return SCALES[key]


def statement(run):
    return json.loads((run / "release" / "privacy.json").read_text())


def write_rows(path, users):
    rows = [
        {"user": user, "text": text, "label": tiny.for_every_task(text).label}
        for user, texts in tiny.people(users).items()
        for text in texts
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("fit") / "rows.jsonl", 1500)


@pytest.fixture(scope="module")
def dataset(table):
    usertune.prepare("table", table, table.parent / "data", label_field="label")
    return table.parent / "data"


@pytest.fixture
def known_speed(monkeypatch):
    monkeypatch.setattr(draft, "time_device", lambda *_: SPEED)
    monkeypatch.setattr(draft, "balanced_scales", scales_of_once)


@pytest.fixture
def plan(tmp_path, dataset, base, known_speed):
    def plan(*overrides, data=dataset, epsilon=8, **options):
        out = tmp_path / "plan.yaml"
        return usertune.plan(data, f"model.name={base}", *SMALL, *overrides, epsilon=epsilon, out=out, **options)

    return plan


def test_a_table_becomes_a_release_with_a_verdict_and_the_same_command_resumes(
    tmp_path, table, base, monkeypatch, capsys
):
    command = ["fit", table, *SMALL, "--model", base, "--epsilon", 8, "--gradients", 1280, "--out", tmp_path / "fit"]
    command, save = [*map(str, command), "training.learning_rate=0.05"], checkpoints.save

    def save_and_crash(*arguments):
        save(*arguments)
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(checkpoints, "save", save_and_crash)
        main([*command, "execution.checkpoint_steps=3"])
    err = capsys.readouterr().err
    assert err.index("The run will take about") < err.index("An estimate before") < err.index("Plan\n")
    assert main([*command, "--json"]) == 0
    out, err = capsys.readouterr()
    result, run = json.loads(out), tmp_path / "fit" / "run"
    assert "resuming after 3" in err and (result["run"], result["release"]) == (str(run), str(run / "release"))
    assert 7.97 < result["epsilon"] == usertune.verify(run)["epsilon"] <= 8 and result["delta"] == 1e-6
    assert result["risk"] == pytest.approx(usertune.verify(run)["risk"])
    assert result["scores"] == usertune.evaluate(run) and result["verdict"] == result["scores"]["verdict"]
    assert result["scores"]["loss_gain"] > 0.1 and result["warnings"] == []
    stated = statement(run)
    assert [charge["kind"] for charge in stated["charges"]] == ["planning", "score", "training"]
    assert stated["score"]["loss_gain"] == result["private_score"]["loss_gain"] > 0
    assert not any("reveals it" in sentence or "stated number" in sentence for sentence in stated["not_covered"])
    assert result["scores"]["reason"].replace("'", "&#39;") in (run / "private" / "report.html").read_text()
    assert "change counts for at most 1 either way" in (run / "private" / "report.html").read_text()

    # The folder of the `fit` stands for its run.
    assert usertune.verify(run.parent) == usertune.verify(run) and usertune.spent(run.parent) == usertune.spent(run)
    assert usertune.evaluate(run.parent) == result["scores"]
    assert usertune.generate(run.parent, "a", max_new_tokens=2) == usertune.generate(run, "a", max_new_tokens=2)
    assert usertune.report(run.parent, public=True)["report"] == str(run / "report.html")
    assert usertune.ledger(run.parent) == usertune.ledger(run) == usertune.ledger(run.parent / "data")

    assert main(command) == 0 and "Verdict: " in capsys.readouterr().out and statement(run) == stated
    assert main([*command, "--epsilon", "4"]) == 2 and "began with another `epsilon`" in capsys.readouterr().err


@pytest.mark.slow
def test_an_adapter_alone_is_fitted_and_scored_and_a_date_is_stored(tmp_path, families, known_speed):
    model, data = (override.partition("=")[2] for override in families["llama"][:2])
    overrides = *SMALL, "release.weights=adapter", "task.date=2026-01-31", "privacy.score.split=validation"
    first, again = (usertune.fit(data, *overrides, model=model, epsilon=8, gradients=64, out=tmp_path) for _ in "12")
    assert first["scores"] == again["scores"] and first["scores"]["loss"] != first["scores"]["base_loss"]
    stated = statement(tmp_path / "run")
    assert "adapter_model.safetensors" in stated["files"] and stated["settings"]["task"]["date"] == "2026-01-31"


def test_a_plan_keeps_the_release_and_the_base_of_an_adapter(tmp_path, base, plan):
    adapter = save_adapter(base, tmp_path / "adapter")
    change_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    planned = plan(f"model.name={adapter}", f"model.base={base}", "release.dtype=base", gradients=64)
    config = load_config(planned["config"])
    assert (config.model.base, config.release.dtype) == (str(base), "base")


def test_a_classifier_that_learns_nothing_is_called_so(tmp_path, dataset, families, known_speed):
    options = {"model": families["roberta"][0].removeprefix("model.name="), "labels": ",".join(tiny.LABELS)}
    stalled = "training.learning_rate=1e-9"
    result = usertune.fit(dataset, *SMALL, stalled, epsilon=8, gradients=64, out=tmp_path, **options)
    assert result["verdict"] == "not_improved" and result["scores"]["labels"] == tiny.LABELS


def test_few_users_get_a_warning_before_anything_is_spent(tmp_path, base, known_speed, caplog):
    options = {"epsilon": 1, "minutes": 5, "model": base, "validation_share": 0.2, "test_share": 0}
    result = usertune.fit(write_rows(tmp_path / "few.jsonl", 32), *SMALL, out=tmp_path / "fit", dry_run=True, **options)
    (warning,) = result["warnings"]
    assert "users are too few for ε = 1" in warning and "it takes about 900 users" in warning and warning in caplog.text
    assert {path.name for path in (tmp_path / "fit").iterdir()} == {"data", "data.ledger", "private"}


def test_rows_in_memory_are_fitted_as_their_file_is_and_other_rows_are_refused(tmp_path, base, known_speed):
    file = write_rows(tmp_path / "few.jsonl", 32)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    options = {"epsilon": 8, "gradients": 64, "model": base, "validation_share": 0.2, "dry_run": True}
    assert usertune.fit(iter(rows), *SMALL, out=tmp_path / "fit", **options)["dry_run"]
    expected = usertune.prepare("table", file, tmp_path / "data", validation_share=0.2)
    assert usertune.open_dataset(tmp_path / "fit" / "data").fingerprint == expected["fingerprint"]
    with pytest.raises(ValueError, match="other inputs"):
        usertune.fit(rows[1:], *SMALL, out=tmp_path / "fit", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradients": None}, "either --minutes or --gradients"),
        ({"minutes": 5}, "either --minutes or --gradients"),
        ({"epsilon": 0}, "--epsilon is 0"),
        ({"label_field": "label"}, "needs --labels"),
        ({"user_field": "user"}, "is a prepared dataset"),
        ({"labels": "a,b"}, "needs an encoder"),
    ],
)
def test_bad_input_spends_nothing(tmp_path, dataset, base, options, message):
    with pytest.raises(TrainingError, match=message):
        usertune.fit(dataset, **{"epsilon": 8, "gradients": 64, "model": base, "out": tmp_path} | options)
    assert not list(tmp_path.glob("plan*"))


@pytest.mark.parametrize(
    "override", ["privacy.bands=0", "privacy.clip_nrom=1", "training.beta1=1", "privacy.delta=1e-30"]
)
def test_a_bad_override_is_refused_before_the_census(tmp_path, plan, override):
    with pytest.raises(ValueError, match=override.partition(".")[2].partition("=")[0]):
        plan(override, gradients=64)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def options_for_prepare(monkeypatch):
    """Stops `fit` where it would prepare the table, and holds the options that it passes."""
    passed = {}

    def note_and_stop(source, inputs, out, **options):
        passed.update(options)
        raise Crash

    monkeypatch.setattr("usertune.fitting.prepare", note_and_stop)
    return passed


def test_every_flag_of_prepare_table_reaches_the_table(tmp_path, options_for_prepare):
    flags = dict(JOB_OPTIONS)
    for sources, options in SOURCE_OPTIONS.items():
        flags |= options if "table" in sources else {}
    del flags["--public"], flags["--overwrite"]  # its data is private, and a resumed run must find the same dataset
    command = ["fit", "a.csv", "--epsilon", "8", "--gradients", "64", "--labels", "a,b", "--out", str(tmp_path)]
    expected = {}
    for number, (flag, details) in enumerate(flags.items()):
        value = True if details["action"] == "store_true" else details.get("type", str)(number)
        command += [flag] if value is True else [flag, str(value)]
        expected[flag.removeprefix("--").replace("-", "_")] = [value] if details["action"] == "append" else value
    with pytest.raises(Crash):
        main(command)
    assert options_for_prepare == expected


def test_a_role_that_is_false_reaches_the_table(tmp_path, options_for_prepare):
    with pytest.raises(Crash):
        usertune.fit("a.csv", epsilon=8, gradients=64, out=tmp_path, agent_role=False, drop_shared=False)
    assert options_for_prepare == {"agent_role": False}


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, dataset):
    (tmp_path / "data").mkdir()
    with pytest.raises(TrainingError, match="did not write"):
        usertune.fit(dataset, epsilon=8, gradients=64, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.slow
def test_a_plan_asks_only_what_can_change_it_and_asks_nothing_twice(tmp_path, plan):
    def questions():
        history = json.loads((tmp_path / "plan.yaml.survey.json").read_text())
        return [query["name"] for charge in history["spent"]["charges"] for query in charge["queries"]]

    by_gradients = plan(gradients=2560)
    assert questions() == ["users"] and by_gradients["planning_epsilon"] == pytest.approx(0.08)
    assert by_gradients["gradients"] == 2560 and plan(gradients=640)["users"] == by_gradients["users"]
    by_minutes = plan(minutes=3)
    assert questions() == ["users", "row lengths"] and by_minutes["estimated_minutes"] == pytest.approx(3, rel=0.1)
    assert plan(minutes=4)["gradients"] > by_minutes["gradients"] and len(questions()) == 2


def test_a_plan_takes_nothing_from_the_data_but_its_noisy_answers(tmp_path, plan, monkeypatch):
    monkeypatch.setattr(
        "trainer.privacy.queries.survey.noisy_count", lambda count, sensitivity, *_: 1000 * (sensitivity * 3 // 4 or 1)
    )
    few, many = (write_rows(tmp_path / f"{users}.jsonl", users) for users in (40, 900))
    plans = []
    for rows in (few, many):
        usertune.prepare("table", rows, rows.with_suffix(""))
        plans.append(plan(data=rows.with_suffix(""), minutes=3, again=True)["settings"])
        del plans[-1]["privacy"]["planning"]
    assert plans[0] == plans[1] and plans[0]["privacy"]["population"] == 1000


def test_what_is_given_is_kept_and_the_rest_fits_around_it(plan):
    settings = plan("training.steps=5", "tuning.rank=3", "privacy.score=null", gradients=1000)["settings"]
    assert (settings["training"]["steps"], settings["privacy"]["cohort_size"], settings["tuning"]["rank"]) == (
        5,
        200,
        3,
    )
    assert settings["privacy"]["score"] is None
    els = plan("privacy.batch_size=50", method="els", gradients=1000)["settings"]
    assert (els["privacy"]["method"], els["training"]["steps"]) == ("els", 20) and "cohort_size" not in els["privacy"]
    assert plan("privacy.method=none", "tuning.method=full", gradients=1000)["settings"]["tuning"] == {"method": "full"}


def test_a_private_run_made_from_a_plan_without_privacy_discloses_its_exact_counts(tmp_path, plan, dataset):
    def discloses(*config):
        return any("uncharged read" in sentence for sentence in not_covered_by(load_config(*config).privacy))

    assert not discloses(plan(gradients=64)["config"])
    baseline = plan("privacy.method=none", gradients=64)["config"]
    assert discloses(baseline, ["privacy.method=els", "privacy.epsilon=8"])
    replanned = usertune.plan(dataset, method="uls", config=baseline, epsilon=8, gradients=64, out=tmp_path / "b.yaml")
    assert discloses(replanned["config"])


def test_text_gets_anchored_windows_unless_another_kind_is_given(plan):
    assert plan(gradients=64)["settings"]["model"]["window"] == "anchored"
    assert plan("model.window=start", gradients=64)["settings"]["model"]["window"] == "start"


def test_another_tuning_method_gets_its_own_learning_rate_and_a_warning(plan):
    usual, full = plan(gradients=64), plan("tuning.method=full", gradients=64)
    assert full["settings"]["training"]["learning_rate"] == 5e-4 < usual["settings"]["training"]["learning_rate"] / 10
    assert ["learning rate is a guess" in warning for warning in full["warnings"]] == [True] and not usual["warnings"]
    assert plan("tuning.method=full", "training.learning_rate=0.01", gradients=64)["warnings"] == []


def test_lora_gets_a_scale_for_each_of_its_projections_unless_they_are_given(plan):
    scales = plan("tuning.targets=[c_fc]", gradients=64)["settings"]["tuning"]["scales"]
    assert list(scales) == ["h.0.mlp.c_fc", "h.1.mlp.c_fc"]
    unscaled = plan("tuning.scales=null", gradients=64)
    assert unscaled["settings"]["tuning"]["scales"] is None
    assert ["not tuned for your `tuning.scales`" in warning for warning in unscaled["warnings"]] == [True]


def test_scales_from_a_private_model_cannot_be_used_without_its_cost(tmp_path, plan, base, dataset, config):
    usertune.train(config, "training.steps=1", out=tmp_path / "first")
    planned = plan(f"model.name={tmp_path / 'first'}", gradients=64)
    assert any("cost comes on top" in warning for warning in planned["warnings"])
    with pytest.raises(TrainingError, match="its cost would be lost"):
        usertune.train(planned["config"], f"model.name={base}", out=tmp_path / "second")


def test_conversations_make_a_chat_model(tmp_path, plan, families):
    chats = families["llama"][1].removeprefix("data=")
    assert plan(families["llama"][0], data=chats, gradients=64)["settings"]["task"] == {"kind": "chat"}


def test_the_sizes_use_the_compute_and_fit_the_users():
    for gradients in (1, 7, 2560, 10**5, 10**8):
        for users in (2, 32, 8711, 10**7):
            sizes = recipes.sizes_for(gradients, users, None, None, None)
            assert 0.5 * gradients <= sizes.gradients <= gradients and 1 <= sizes.cohort_size <= users
