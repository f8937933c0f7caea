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
def test_every_family_has_a_recipe_that_fit_takes_to_a_release(tmp_path, data, families, family):
    # The tiny GPT-2 has no special tokens, so it cannot chat.
    model, users, task = (*families["gpt2"], f"data={data}", "task.kind=text") if family == "gpt2" else families[family]
    result = usertune.fit(users.removeprefix("data="), *SMALL, model, task, epsilon=8, gradients=64, out=tmp_path)
    tuning = read_statement(UPath(result["release"])).settings["tuning"]
    if family in ENCODERS:
        assert tuning == {"method": "head"}
    else:
        assert len(tuning["scales"]) == (4 if family == "gpt2" else 7) * tiny.architecture_of(family).sizes.layers
    assert usertune.verify(result["run"])["epsilon"] <= 8
