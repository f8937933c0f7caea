"""`fit` has a recipe for every family."""

import pytest
from upath import UPath

import usertune
from tests import tiny
from trainer.models.families import ENCODERS, FAMILIES
from trainer.runs.statement import read_statement

SMALL = ("execution={mesh: {data: 1}, buckets: 1, microbatch_size: 16}", "model.sequence_length=16")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_a_recipe_that_fit_takes_to_a_release(tmp_path, families, family):
    _, data, chat = families["llama"]
    model, task = families[family][0], families[family][2] if family in ENCODERS else chat
    result = usertune.fit(data.removeprefix("data="), *SMALL, model, task, epsilon=8, gradients=64, out=tmp_path)
    tuning = read_statement(UPath(result["release"])).settings["tuning"]
    if family in ENCODERS:
        assert tuning == {"method": "head"}
    else:
        assert len(tuning["scales"]) == (4 if family == "gpt2" else 7) * tiny.architecture_of(family).sizes.layers
    assert usertune.verify(result["run"])["epsilon"] <= 8
