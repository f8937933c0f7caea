"""The date that a chat template is told stays as it was on the day that the run began."""

import datetime
import json
import types

import pytest

import usertune
from tests import tiny
from tests.trainer.interruption import interrupt
from tests.trainer.saved_models import read_json
from trainer.config_file import load_config
from trainer.errors import TrainingError
from usertune.sweeps.grid import SweepGrid

# On the 3rd of a month, this begins each conversation with w3.
DATED = tiny.TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }} w{{ strftime_now('%d') | int }}")


@pytest.fixture
def set_day(monkeypatch):
    def set_to(day):
        class Date(datetime.date):
            today = staticmethod(lambda: datetime.date(2026, 1, day))

            def __new__(cls, *fields):
                return datetime.date(*fields)

        for module in ("training.workflow", "training.job", "data.chat_task"):
            monkeypatch.setattr(f"trainer.{module}.datetime", types.SimpleNamespace(date=Date))

    return set_to


@pytest.fixture
def chat(config, families):
    return lambda template, *overrides: (
        config | {"task": {"template": template}},
        *families["llama"],
        "privacy.seed=0",
        *overrides,
    )


def stated_date(run):
    return read_json(run / "release/privacy.json")["settings"]["task"].get("date")


def test_a_resume_and_a_score_on_another_day_read_the_same_tokens(tmp_path, chat, set_day):
    set_day(3)
    interrupt(*chat(DATED), out=tmp_path / "resumed")
    set_day(4)
    usertune.train(*chat(DATED), out=tmp_path / "resumed")
    usertune.train(*chat(DATED, "task.date=2026-01-03"), out=tmp_path / "given")
    usertune.train(*chat(DATED), out=tmp_path / "later")
    resumed, given, later = (usertune.evaluate(tmp_path / name)["loss"] for name in ("resumed", "given", "later"))
    assert resumed == given != later
    assert stated_date(tmp_path / "resumed") == "2026-01-03"


def test_a_date_that_the_template_does_not_use_is_published_only_if_it_was_given(tmp_path, chat):
    usertune.train(*chat(tiny.TEMPLATE), out=tmp_path / "unset")
    usertune.train(*chat(tiny.TEMPLATE, "task.date=2026-01-03"), out=tmp_path / "given")
    assert (stated_date(tmp_path / "unset"), stated_date(tmp_path / "given")) == (None, "2026-01-03")
    for run, override in {"unset": "task.date=2001-01-01", "given": "task.date=null"}.items():
        with pytest.raises(TrainingError, match=r"`task\.date` was"):
            usertune.train(*chat(tiny.TEMPLATE, override), out=tmp_path / run)


def test_a_plan_and_a_sweep_store_a_date(tmp_path, chat):
    config, *overrides = chat(DATED, "task.date=2026-01-03")
    data = overrides[1].removeprefix("data=")
    usertune.plan(data, *overrides, epsilon=8, steps=4, budget=8, config=config, out=tmp_path / "plan.yaml")
    assert load_config(tmp_path / "plan.yaml").task.date == datetime.date(2026, 1, 3)
    grid = SweepGrid(config | {"sweep": {"budgets": [4], "epsilons": [8]}}, overrides)
    assert '"date": "2026-01-03"' in json.dumps(grid.fixed_settings())


def test_a_run_from_before_there_were_dates_is_still_told_none(tmp_path, chat):
    template = DATED.replace("w{{ strftime_now('%d') | int }}", "w{{ 9 if strftime_now is defined else 7 }}")
    usertune.train(*chat(DATED.replace("{{ strftime_now('%d') | int }}", "7")), out=tmp_path / "undated")
    usertune.train(*chat(template), out=tmp_path / "dated")
    spec_file = tmp_path / "dated/private/run.json"
    spec = read_json(spec_file)
    del spec["config"]["task"]["date"], spec["chose_date"]
    spec_file.write_text(json.dumps(spec))
    base_losses = {usertune.evaluate(tmp_path / name)["base_loss"] for name in ("undated", "dated")}
    assert len(base_losses) == 1
