"""`usertune synthesize`, from a run to a checked release."""

import collections
import json
import random
import re
import shutil

import numpy as np
import pytest

import usertune
from pipelines.dataset import Example
from pipelines.dataset.ledger.events import LedgerError
from tests import object_store, tiny
from tests.trainer.interruption import Crash
from tests.trainer.saved_models import change_json
from trainer.errors import TrainingError
from trainer.privacy.secret import Secret
from trainer.synthesis import pool, voting
from usertune.cli import main

LABELS = ["w1", "w2"]
LABELLED = f"task={{kind: text, labels: {LABELS}}}"
PRIVATE = "privacy.noise_multiplier=null", "privacy.epsilon=4", "privacy.delta=1e-5", "privacy.population=400"


def labelled_people(count):
    """Three quarters have the first label. Half of each label's texts are of the words from w10, and half from w20."""
    rng = random.Random(0)

    def example(user):
        first = 10 + 10 * (user % 8 < 4)
        return Example(" ".join(f"w{first + rng.randrange(5)}" for _ in range(4)), label=LABELS[user % 4 == 0])

    return {f"user{user}": [example(user)] for user in range(count)}


def write_labelled(folder, people):
    from pipelines.dataset.writer import write_dataset

    write_dataset(folder, {"train": people}, "person")
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny.write_base(tmp_path_factory.mktemp("embedder"), "bert")


@pytest.fixture(scope="module")
def run(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("labelled")
    data = write_labelled(folder / "users", labelled_people(400))
    usertune.train(tiny.settings(base, data), LABELLED, *PRIVATE, out=folder / "run")
    return folder / "run"


@pytest.fixture
def voters(tmp_path):
    return write_labelled(tmp_path / "voters", labelled_people(400))


def rows_of(result):
    with open(result["data"], encoding="utf-8") as file:
        return list(map(json.loads, file))


def crash(*_):
    raise Crash


def test_sampling_needs_only_the_release_and_costs_nothing(tmp_path, run, capsys):
    shutil.copytree(run / "release", tmp_path / "published")
    assert main(["synthesize", str(tmp_path / "published"), "--count", "31", "--out", str(tmp_path / "out")]) == 0
    assert "Wrote 31 texts" in capsys.readouterr().out
    result = usertune.synthesize(run, count=31, out=tmp_path / "out")
    rows = rows_of(result)
    assert collections.Counter(row["label"] for row in rows) == result["labels"] == {"w1": 16, "w2": 15}
    assert (
        all(row.keys() == {"text", "label"} and row["text"] for row in rows) and len({row["text"] for row in rows}) > 25
    )
    own = usertune.verify(run)
    for checked in (usertune.verify(tmp_path / "out"), usertune.verify(run, tmp_path / "out" / "release"), result):
        assert (checked["epsilon"], checked["delta"]) == (own["epsilon"], own["delta"])
    assert sorted(path.name for path in (tmp_path / "out/release").iterdir()) == [
        "README.md",
        "data.jsonl",
        "privacy.json",
    ]

    usertune.describe(tmp_path / "out", purpose="To try classifiers on")
    assert "To try classifiers on" in (tmp_path / "out/release/README.md").read_text()
    assert usertune.verify(tmp_path / "out")["guarantee"]
    with open(result["data"], "a") as file:
        file.write('{"text": "a real one", "label": "w1"}\n')
    with pytest.raises(TrainingError, match="has changed"):
        usertune.verify(tmp_path / "out")


def test_a_stopped_job_resumes_to_the_same_texts_and_another_format_costs_nothing(tmp_path, run, monkeypatch):
    options = {"count": 40, "shares": "W1=3, w2=1", "seed": 1}
    whole = usertune.synthesize(run, out=tmp_path / "whole", **options)
    monkeypatch.setattr(pool, "_SAMPLES_IN_A_FILE", 16)
    write = pool.write_atomically
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(pool, "write_atomically", lambda *arguments: (write(*arguments), crash()))
        usertune.synthesize(run, out=tmp_path / "out", **options)
    resumed = usertune.synthesize(run, out=tmp_path / "out", **options)
    assert resumed["labels"] == {"w1": 30, "w2": 10}
    assert sorted(map(str, rows_of(resumed))) == sorted(map(str, rows_of(whole)))

    with pytest.raises(TrainingError, match="began with another --count"):
        usertune.synthesize(run, out=tmp_path / "out", **options | {"count": 41})
    with pytest.raises(TrainingError, match=r"Delete .* at no cost"):
        usertune.synthesize(run, out=tmp_path / "out", format="parquet", **options)
    shutil.rmtree(tmp_path / "out/release")
    assert (
        usertune.synthesize(run, out=tmp_path / "out", format="parquet", **options)["first_rows"]
        == resumed["first_rows"]
    )


def test_generate_writes_to_a_label_as_transformers_does_from_the_cards_prompt(run, base):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(run / "release")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "release")
    prompt = tokenizer(f"{tokenizer.bos_token} Label: w2\n w5", return_tensors="pt", add_special_tokens=False)
    written = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt.input_ids.shape[1] - 1 :].tolist()
    expected = tokenizer.decode([token for token in written if token != tokenizer.eos_token_id])
    assert usertune.generate(run, "w5", label="W2", max_new_tokens=6)["texts"] == [expected]
    with pytest.raises(TrainingError, match="--label one of: w1, w2"):
        usertune.generate(run, "w5")
    with pytest.raises(TrainingError, match="Leave it out"):
        usertune.generate(base, "w5", label="w1")


def test_votes_are_charged_once_and_set_the_labels_shares(tmp_path, run, embedder, voters, monkeypatch):
    options = {"count": 40, "epsilon": 2, "embedder": embedder, "data": voters, "out": tmp_path / "out"}
    usertune.ledger(voters, cap_epsilon=5.9)
    with pytest.raises(LedgerError, match="what is left"):
        usertune.synthesize(run, **options)
    assert not (tmp_path / "out").exists()
    usertune.ledger(voters, cap_epsilon=6)

    noised, answers = voting.noised_histogram, []

    def vote_and_crash(*arguments):
        assert usertune.ledger(voters)["epsilon"] > 5.9
        answers.append(noised(*arguments))
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(voting, "noised_histogram", vote_and_crash)
        usertune.synthesize(run, **options)
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    with pytest.raises(TrainingError, match="--only-copy"):
        usertune.synthesize(run, **options | {"out": tmp_path / "copy"})

    result = usertune.synthesize(run, **options)
    assert json.loads((tmp_path / "out/private/label-votes.json").read_text())["votes"] == answers[0].tolist()
    assert 28 <= result["labels"]["w1"] <= 32 and (result["sampled"], len(rows_of(result))) == (160, 40)
    assert result["epsilon"] == usertune.verify(tmp_path / "out", run)["epsilon"] == pytest.approx(6, rel=2e-3)
    assert result["delta"] == pytest.approx(1.1e-5) and not (tmp_path / "out/private/key").exists()
    assert usertune.synthesize(run, **options) == result and result["ledger"]["jobs"] == 1
    assert usertune.ledger(voters)["epsilon"] == result["epsilon"] and usertune.ledger(voters)["jobs"] == 1
    assert usertune.ledger(tmp_path / "new", import_from=tmp_path / "out")["epsilon"] == result["epsilon"]

    shutil.rmtree(tmp_path / "out/release")
    (tmp_path / "out/private/cluster-votes.json").unlink()
    with pytest.raises(TrainingError, match="cannot be replayed"):
        usertune.synthesize(run, **options)


def test_resampling_keeps_the_samples_that_are_like_the_real_texts(tmp_path, run, embedder, monkeypatch):
    def draw(model, task, settings, label_numbers, is_missing):
        for number, label in enumerate(label_numbers.tolist()):
            words = [f"w{(3, 3, 3, 12)[number % 4] + place % 3}" for place in (number, number // 3, number // 9, 0)]
            yield pool.Sample(number, label, " ".join(words), False)

    monkeypatch.setattr(pool, "_draw", draw)
    people = {str(user): [Example(f"w{12 + user % 3} w13 w{12 + user % 2} w12", label="w1")] for user in range(1500)}
    options = {"count": 100, "embedder": embedder, "data": write_labelled(tmp_path / "voters", people)}
    result = usertune.synthesize(
        run, epsilon=8, oversample=12, shares={"w1": 1, "w2": 0}, out=tmp_path / "out", **options
    )
    assert np.mean([row["text"].endswith("w12") for row in rows_of(result)]) > 0.9


def test_neighbouring_datasets_give_the_same_release_but_for_the_noised_votes(tmp_path, run, embedder, monkeypatch):
    people = labelled_people(200)
    newcomer = {"newcomer": [Example("w9 " * 50, label="w2"), Example("w8", label="unheard of"), Example("w7")]}
    monkeypatch.setattr(Secret, "fresh", lambda: Secret.from_seed(0))
    monkeypatch.setattr(voting, "noised_histogram", lambda split, bins_of, size, *_: np.arange(size) * 100.0 + 400)
    releases = []
    for name, users in {"without": people, "with": people | newcomer}.items():
        data = write_labelled(tmp_path / f"data-{name}", users)
        usertune.synthesize(run, count=20, epsilon=1, embedder=embedder, data=data, seed=0, out=tmp_path / name)
        files = sorted((tmp_path / name / "release").iterdir())
        releases.append([re.sub(rb'"id": "[0-9a-f]{32}"', b"", file.read_bytes()) for file in files])
    assert releases[0] == releases[1] and len(releases[0]) == 3
    assert str(tmp_path.parent).encode() not in b"".join(releases[0])


def test_whole_conversations_come_out_as_messages_and_without_privacy_there_is_no_guarantee(
    tmp_path, config, monkeypatch
):
    chats = tiny.write_users(tmp_path / "chats", tiny.people(20), form=tiny.for_every_task)
    usertune.train(config, f"data={chats}", "task.conversations=true", "privacy.method=none", out=tmp_path / "run")
    result = usertune.synthesize(tmp_path / "run", count=5, out=tmp_path / "out")
    assert [row.keys() for row in rows_of(result)] == [{"messages"}] * 5 and not result["guarantee"]
    assert rows_of(result)[0]["messages"][0].keys() == {"role", "content"}
    card = (tmp_path / "out/release/README.md").read_text()
    assert "no privacy guarantee" in card and "They may repeat what a real person wrote" in card
    with pytest.raises(TrainingError, match="has no guarantee"):
        usertune.verify(tmp_path / "out")

    monkeypatch.setattr("trainer.models.tokenizer.Tokenizer.decode", lambda *_: " ")
    with pytest.raises(TrainingError, match="still empty"):
        usertune.synthesize(tmp_path / "run", count=2, out=tmp_path / "empty")


@pytest.mark.slow
def test_it_writes_to_a_bucket(run, embedder, voters):
    with object_store.running():
        for data_format in ("csv", "parquet"):
            out = f"gs://bucket/{data_format}"
            result = usertune.synthesize(
                run, count=9, epsilon=1, embedder=embedder, data=voters, format=data_format, out=out
            )
            assert usertune.verify(out)["epsilon"] == result["epsilon"] and len(result["first_rows"]) == 5


def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, run, base, data, embedder, voters, capsys):
    shutil.copytree(run / "release", tmp_path / "published")
    other_unit = tiny.write_users(tmp_path / "homes", labelled_people(9), unit="household")
    shutil.copytree(embedder, tmp_path / "tuned")
    change_json(tmp_path / "tuned" / "config.json", usertune_trained_on_user_data=True)
    with_votes = "--epsilon", 1, "--embedder", embedder
    cases = {
        (run, "--count", 0): "--count is 0",
        (run, "--count", 10**9): "--count is",
        (run, "--top-p", 0): "--top-p is",
        (run, "--oversample", 2): "give --epsilon too",
        (run, "--data", voters): "give --epsilon too",
        (run, "--shares", "w1=1"): "each of the model's labels once: w1, w2",
        (run, "--shares", "w1=0,w2=0"): "above 0",
        (run, "--shares", "w1,w2"): "as in negative=2",
        (run, "--epsilon", 1, "--embedder", base): "not a BERT",
        (run, *with_votes, "--data", other_unit): "different units",
        (run, *with_votes, "--data", data): "a label among",
        (tmp_path / "published", *with_votes): "Give it as --data",
        (run, "--epsilon", 1, "--embedder", tmp_path / "tuned"): "must be a public model",
        (run, "--epsilon", 1, "--oversample", 1, "--shares", "w1=1,w2=1"): "would change nothing",
        (base,): "Give a finished run",
    }
    for (source, *words), message in cases.items():
        assert main(["synthesize", *map(str, [source, "--count", 5, "--out", tmp_path / "out", *words])]) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "out").exists(), words
    with pytest.raises(TrainingError, match="did not write"):
        usertune.synthesize(run, count=5, out=run)
    with pytest.raises(TrainingError, match="lies in a release"):
        usertune.synthesize(run, count=5, out=run / "release" / "texts")
