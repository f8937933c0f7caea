"""The benchmark of synthetic tweets, on a tiny model."""

import csv
import gzip
import json

import pytest

from benchmarks import synthetic_data
from tests import tiny


def test_a_secret_is_counted_once_for_each_sample_that_holds_it(tmp_path):
    samples = tmp_path / "private" / "samples"
    samples.mkdir(parents=True)
    texts = ["late again", f"code {synthetic_data.SECRET} or {synthetic_data.SECRET}", "code 739"]
    (samples / "0.jsonl").write_text("".join(json.dumps([n, 0, text, False]) + "\n" for n, text in enumerate(texts)))
    assert synthetic_data.secrets_in(tmp_path) == {"sampled": 3, "with_secret": 1}


@pytest.mark.slow
def test_both_arms_make_and_score_texts_and_only_one_has_a_guarantee(tmp_path, byte_model, run_script):
    with gzip.open(tmp_path / "tweets.csv.gz", "wt", newline="") as file:
        rows = [
            (user, texts[0], synthetic_data.LABELS[n % 3]) for n, (user, texts) in enumerate(tiny.people(600).items())
        ]
        csv.writer(file).writerows([("user", "text", "sentiment"), *rows])
    (tmp_path / "embedder").mkdir()
    models = f"--model={byte_model}", f"--embedder={tiny.write_base(tmp_path / 'embedder', 'bert')}"
    sizes = "--gradients=256", "--count=12"
    printed = run_script("synthetic_data.py", tmp_path / "tweets.csv.gz", f"--out={tmp_path / 'out'}", *models, *sizes)
    stages = {stage["stage"]: stage for stage in map(json.loads, printed.splitlines())}
    assert stages["prepare"]["examples"] == 600 + synthetic_data.SECRET_REPEATS
    assert 7.9 < stages["private: synthesize"]["epsilon"] <= 8 and stages["non-private: synthesize"]["epsilon"] is None
    for arm, sampled in {"private": 48, "non-private": 12}.items():
        assert sum(stages[f"{arm}: synthesize"]["labels"].values()) == 12
        assert stages[f"{arm}: secret"]["sampled"] >= sampled and stages[f"{arm}: evaluate"]["scores"]
