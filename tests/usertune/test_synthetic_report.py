"""`usertune evaluate` and `usertune report` on synthetic data."""

import collections
import html
import json
import random
import re
import shutil
import stat

import numpy as np
import pytest

import usertune
from pipelines.dataset import Example
from pipelines.dataset.writer import write_dataset
from tests import object_store, tiny
from trainer.errors import TrainingError
from trainer.privacy.secret import Secret
from trainer.synthesis import pool
from trainer.synthesis.quality import sampled_texts, workflow
from trainer.synthesis.quality.job import open_synthesis
from usertune.cli import main

LABELS = ["w1", "w2"]
MARKUP = "<script>alert(1)</script>"


def text_of(label_number, rng):
    return " ".join(f"w{10 + 8 * label_number + rng.randrange(10)}" for _ in range(7))


def people(count, prefix, suffix=""):
    rng = random.Random(prefix)
    return {
        f"{prefix}{user}": [Example(text_of(user % 3 == 0, rng) + suffix, label=LABELS[user % 3 == 0])]
        for user in range(count)
    }


def write_people(folder, **held_out):
    write_dataset(folder, {"train": people(300, "user"), **held_out}, "person")
    return folder


def writing(text_for):
    """Stands in for a model, which the tests have no time to train well."""

    def draw(model, task, settings, label_numbers, is_missing):
        rng = random.Random(0)
        for number, label in enumerate(label_numbers.tolist()):
            yield pool.Sample(number, label, text_for(label, rng), False)

    return draw


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny.write_base(tmp_path_factory.mktemp("embedder"), "bert")


@pytest.fixture(scope="module")
def made(tmp_path_factory, base, embedder):
    """A folder with a dataset, a run, and resampled texts that are like the real ones."""
    folder = tmp_path_factory.mktemp("made")
    data = write_people(folder / "users", test=people(60, "t", f" {MARKUP}"), validation=people(9, "v"))
    usertune.train(tiny.settings(base, data), f"task={{kind: text, labels: {LABELS}}}", out=folder / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_draw", writing(text_of))
        patch.setattr(Secret, "fresh", lambda: Secret.from_seed(0))
        usertune.synthesize(folder / "run", count=50, epsilon=2, embedder=embedder, seed=0, out=folder / "out")
    return folder


@pytest.fixture
def out(tmp_path, made):
    return shutil.copytree(made / "out", tmp_path / "out")


def page_of(result):
    with open(result["report"], encoding="utf-8") as file:
        return file.read()


def test_the_private_report_scores_the_texts_and_leaves_the_release_alone(out, capsys, monkeypatch):
    release, before = tiny.snapshot(out / "release"), tiny.snapshot(out)
    assert main(["report", str(out), "--max-examples", "40", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    scores, page = result["scores"], page_of(result)
    assert (scores["split"], scores["texts"], scores["held_out_users"]) == ("test", 40, 40)
    assert scores["verdict"] == "better_than_floor" and scores["splits_share_users"] is False
    trained_on = {name: row["texts"] for name, row in scores["classifier"]["sources"].items()}
    assert trained_on == dict.fromkeys(("floor", "unresampled", "synthetic", "ceiling"), 40) | {
        "commonest_label": 0,
        "all_synthetic": 50,
        "all_real": 300,
    }
    assert scores["classifier"]["sources"]["commonest_label"]["accuracy"] == pytest.approx(100 * 2 / 3)
    assert "by macro-F1 it made no clear difference" in scores["reasons"][-1]

    assert tiny.snapshot(out / "release") == release and result["report"] == str(out / "private/report.html")
    assert all(name.startswith(str(out / "private")) for name in tiny.snapshot(out).keys() - before.keys())
    assert {stat.S_IMODE((out / "private" / name).stat().st_mode) for name in ("report.html", "quality.json")} == {
        0o600
    }
    assert MARKUP not in page and html.escape(MARKUP) in page
    parts = "as sensitive as the data", scores["headline"], "Who is protected?", "Label: <bdi>w2", "Without resampling"
    places = [html.unescape(page).index(part) for part in parts]
    assert places == sorted(places)

    # The floor is sampled once, and a report takes the stored scores.
    monkeypatch.setattr(pool, "_draw", None)
    assert usertune.evaluate(out, max_examples=40) == scores
    monkeypatch.setattr(workflow, "evaluate", lambda *_: scores)
    assert main(["evaluate", str(out)]) == 0 and scores["headline"] in capsys.readouterr().out
    monkeypatch.setattr(workflow, "score_sources", None)
    assert usertune.report(out)["scores"] == scores


def test_the_public_page_needs_only_the_release_and_tells_votes_from_training(tmp_path, out):
    copy = shutil.copytree(out / "release", tmp_path / "published")
    result = usertune.report(out, public=True)
    page = page_of(result)
    assert page == page_of(usertune.report(copy, public=True, out=tmp_path / "page.html"))
    assert result["scores"] is None and "Floor" not in page and str(tmp_path.parent) not in page
    assert "Poisson sampling, for 4 steps" in page and "votes, with noise, on which synthetic texts" in page


def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, made, out, capsys):
    copy = shutil.copytree(out / "release", tmp_path / "published")
    shutil.copytree(out / "private", tmp_path / "unfinished/private")
    write_people(tmp_path / "nobody held out")
    cases = {
        ("report", copy): "--public",
        ("evaluate", copy): "has no private/ folder",
        ("report", tmp_path / "unfinished", "--public"): "Repeat its synthesize command",
        ("report", made / "run", out, "--out", tmp_path / "both.html"): "that one folder alone",
        ("report", out, "--public", "--data", made / "users"): "for a private report on synthetic data",
        ("report", made / "run", "--max-examples", 5): "for a private report on synthetic data",
        ("report", out, "--out", out / "release/report.html"): "lies in a release",
        ("evaluate", made / "run", "--embedder", "x"): "for scoring synthetic data",
        ("evaluate", out, "--max-examples", -1): "cannot be negative",
        ("evaluate", out, "--split", "train"): "held-out users",
        ("evaluate", out, "--data", tmp_path / "nobody held out"): "no test or validation examples",
        ("evaluate", out, "--embedder", tmp_path / "none"): "--embedder",
    }
    before = tiny.snapshot(out)
    for words, message in cases.items():
        assert main(list(map(str, words))) == 2 and message in capsys.readouterr().err, words
    assert tiny.snapshot(out) == before


@pytest.mark.parametrize("data_format", ["csv", "parquet"])
def test_the_texts_that_are_scored_are_those_that_were_written(tmp_path, made, monkeypatch, data_format):
    texts = ["@united thanks", "=1+1", "'tis so", "-5", "＋ two\nlines"]
    upcoming = iter(texts)
    monkeypatch.setattr(pool, "_draw", writing(lambda *_: next(upcoming)))
    usertune.synthesize(made / "run", count=5, format=data_format, out=tmp_path / "out")
    found = sampled_texts.published_texts(open_synthesis(tmp_path / "out"), 9, np.random.default_rng(0))
    assert sorted(text.text for text in found) == sorted(texts)


def test_the_floor_is_the_starting_models_and_both_it_and_the_pool_match_the_labels(out, monkeypatch):
    job, labels, calls = open_synthesis(out), [1, 0, 1, 1, 1, 0, 1], []
    monkeypatch.setattr(pool, "_draw", lambda *given: calls.append(given) or writing(text_of)(*given))
    assert [text.label_number for text in sampled_texts.floor_texts(job, labels)] == labels
    ((model, _, settings, *_),) = calls
    assert model.digest() == job.run_spec.base.digest and settings.seed != job.spec.seed
    assert {name: getattr(settings, name) for name in job.data.sampling} == job.data.sampling

    unresampled = sampled_texts.unresampled_texts(job, labels, np.random.default_rng(0))
    assert collections.Counter(text.label_number for text in unresampled) == collections.Counter(labels)
    assert {text.text for text in unresampled} <= {sample.text for sample in pool.SamplePool(job.folder.samples)}


@pytest.mark.slow
def test_what_has_moved_is_asked_for_or_left_out(tmp_path, made, out):
    assert usertune.evaluate(out, split="validation", max_examples=35)["held_out_users"] == 9
    assert "too few held-out users" in page_of(usertune.report(out))

    other = write_people(tmp_path / "other", validation=people(40, "user"))
    scores = usertune.report(out, data=other)["scores"]
    assert (scores["split"], scores["splits_share_users"], scores["texts"]) == ("validation", True, 35)
    assert re.search("shares users.*is not the dataset", " ".join(scores["warnings"]))
    assert scores["sources"]["held_out"]["copied_whole"] == 1
    assert usertune.report(out)["scores"]["split"] == "test"

    spec_file = out / "private/synthesis.json"
    spec = json.loads(spec_file.read_text()) | {"run": str(tmp_path / "gone"), "data": str(tmp_path / "gone too")}
    spec_file.write_text(json.dumps(spec))
    for name in ("floor", "samples"):
        shutil.rmtree(out / "private" / name)
    (out / "private/quality.json").write_text("{")
    with pytest.raises(TrainingError, match="write it again"):
        usertune.report(out)
    with pytest.raises(TrainingError, match="as --data"):
        usertune.evaluate(out)
    scores = usertune.evaluate(out, data=made / "users")
    assert (scores["left_out"], scores["verdict"]) == (["floor", "unresampled"], "unclear")
    assert "There is no floor" in page_of(usertune.report(out))

    # Scores that lack a source are not reused once it can be had.
    spec_file.write_text(json.dumps(spec | {"run": str(made / "run/release")}))
    assert usertune.report(out)["scores"]["left_out"] == ["unresampled"]


@pytest.mark.slow
def test_conversations_without_labels_or_privacy_in_a_bucket(tmp_path, config, embedder):
    chats = tiny.write_users(tmp_path / "chats", tiny.people(20), form=tiny.for_every_task)
    usertune.train(config, f"data={chats}", "task.conversations=true", "privacy.method=none", out=tmp_path / "run")
    with object_store.running():
        usertune.synthesize(tmp_path / "run", count=35, format="csv", out="gs://bucket/out")
        result = usertune.report("gs://bucket/out", embedder=embedder, out=tmp_path / "page.html")
    scores, page = result["scores"], page_of(result)
    assert (scores["split"], scores["classifier"], scores["gain_from_resampling"]) == ("validation", None, None)
    assert page.count('dir="auto">user: ') == 3 * 12 and "has no privacy guarantee" in page
