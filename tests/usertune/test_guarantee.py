"""The guarantee from raw files to the release: neighbouring inputs, chains of runs, and what a release discloses."""

import json
import random
import re
import shutil

import pytest
from upath import UPath

import usertune
from pipelines.dataset import open_dataset
from pipelines.dataset.manifest import read_manifest, write_manifest
from tests import tiny
from tests.trainer.interruption import interrupt
from trainer.errors import TrainingError

# With these stated, nothing in a release may follow from the data.
STATED = ("privacy.population=30", "privacy.delta=1e-5")
EARLIER_SENTENCE = (
    "The order of day and month was taken from other rows of a file, so one user's row "
    "may have changed other users' dates, and with them their splits or the order of their turns."
)


def statement(run):
    return json.loads((run / "release" / "privacy.json").read_text())


def examples_by_user(path):
    dataset, found = open_dataset(path), {}
    for name in ("train", "validation", "test"):
        split = dataset.split(name)
        for user, count in enumerate(split.examples_per_user):
            found[name, split.user_id(user)] = split.read([(user, number) for number in range(count)])
    return found


def release_without_weights_and_ids(run):
    """Each file of the release. A run's id is 32 hexadecimal digits, and a file's hash is 64."""
    files = {}
    for path in sorted((run / "release").rglob("*.*")):
        content = path.read_bytes()
        if path.suffix == ".safetensors":
            content = content[: 8 + int.from_bytes(content[:8], "little")]  # its header
        files[str(path.relative_to(run))] = re.sub(
            rb'("id"|safetensors"|merged_weights"|privacy.json"): "[0-9a-f]{32,64}"', rb"\1", content
        )
    return files


@pytest.mark.parametrize(
    ("seed", "overrides"),
    [(0, ()), (1, ("privacy.method=els", "privacy.batch_size=12", "privacy.group_size=2", "tuning.method=lora"))],
)
def test_neighbouring_files_give_the_same_examples_for_others_and_the_same_release(tmp_path, config, seed, overrides):
    rng = random.Random(seed)
    rows = []
    for user, texts in tiny.people(30, seed).items():
        for text in texts:
            quotation = rng.choice(["", "", '"w1" '])
            rows.append(f"{user}\t{quotation}{text}\t{rng.randint(13, 28)}/{rng.randint(1, 12)}/2024\n")
    # Their rows end in a tab, open a quote and have a date that reads both ways.
    added = [f'newcomer\t"{tiny.sentence(rng, 5 + number)}\t01/02/2024\t\n' for number in range(20)]
    with_newcomer = rows + added
    rng.shuffle(with_newcomer)
    for name, lines in {"without": rows, "with": with_newcomer}.items():
        (tmp_path / f"{name}.tsv").write_text("user\ttext\tday\n" + "".join(lines))
        usertune.prepare("table", tmp_path / f"{name}.tsv", tmp_path / name, date_field="day")
        usertune.train(config, f"data={tmp_path / name}", *STATED, *overrides, out=tmp_path / f"run-{name}")

    before, after = examples_by_user(tmp_path / "without"), examples_by_user(tmp_path / "with")
    ((split, _),) = after.keys() - before.keys()
    assert split == "train" and {user: after[user] for user in before} == before
    releases = [release_without_weights_and_ids(tmp_path / f"run-{name}") for name in ("without", "with")]
    assert releases[0] == releases[1] and len(releases[0]) >= 6


def test_a_chain_of_three_runs_pays_for_all_and_a_plan_names_them_all(tmp_path, config, data):
    spent, start = [], ()
    for name in ("grandparent", "parent", "child"):
        usertune.train(config, *start, out=tmp_path / name)
        spent.append(statement(tmp_path / name)["charges"][-1])
        start = (f"model.name={tmp_path / name}",)
    stated = statement(tmp_path / "child")
    assert [charge["id"] for charge in stated["charges"]] == [charge["id"] for charge in spent]
    for key in ("epsilon", "delta"):
        assert stated[key] == pytest.approx(sum(charge[key] for charge in spent))
    assert usertune.verify(tmp_path / "child")["epsilon"] == pytest.approx(stated["epsilon"])

    usertune.plan(data, *start, epsilon=8, steps=4, budget=8, config=config, out=tmp_path / "plan.yaml")
    history = json.loads((tmp_path / "plan.yaml.survey.json").read_text())
    assert history["spent"]["after"] == [charge["id"] for charge in spent]
    with pytest.raises(TrainingError, match="its cost would be lost"):
        usertune.train(tmp_path / "plan.yaml", f"model.name={tmp_path / 'parent'}", out=tmp_path / "sibling")


def test_surveys_without_a_seed_differ(tmp_path, config, data):
    options = {"epsilon": 0.1, "steps": 4, "budget": 8, "config": config, "share": 0.5}
    answers = set()
    for number in range(4):
        path = tmp_path / f"{number}.yaml"
        usertune.plan(data, **options, out=path)
        answers.add(json.dumps(json.loads(path.with_suffix(".yaml.survey.json").read_text())["survey"]["facts"]))
    assert len(answers) > 1


def test_a_release_says_that_releases_add_up_and_that_posts_hold_other_peoples_edits(tmp_path, config):
    rows = "".join(f"{number},{text}\n" for number, texts in enumerate(tiny.people(30).values(), 1) for text in texts)
    (tmp_path / "posts.csv").write_text("OwnerUserId,Body\n" + rows)
    usertune.prepare("stackexchange", tmp_path / "posts.csv", tmp_path / "posts")
    usertune.train(config, f"data={tmp_path / 'posts'}", out=tmp_path / "run")
    for disclosed in (
        " ".join(statement(tmp_path / "run")["not_covered"]),
        (tmp_path / "run/release/README.md").read_text(),
    ):
        assert "other releases" in disclosed and "edit a Stack Exchange post" in disclosed
        assert "earlier version" not in disclosed


def as_version_1_stored_it(dataset, sentences):
    manifest = read_manifest(UPath(dataset))
    write_manifest(UPath(dataset), manifest.model_copy(update={"not_covered": sentences, "readers_version": 1}))


def test_a_dataset_from_earlier_readers_gives_the_same_release_whatever_they_stored(tmp_path, config):
    rows = "".join(f"{user},{text}\n" for user, texts in tiny.people(30).items() for text in texts)
    (tmp_path / "rows.csv").write_text("user,text\n" + rows)
    usertune.prepare("table", tmp_path / "rows.csv", tmp_path / "plain")
    shutil.copytree(tmp_path / "plain", tmp_path / "telling")
    disclosed = []
    for name, sentences in {"plain": (), "telling": (EARLIER_SENTENCE,)}.items():
        as_version_1_stored_it(tmp_path / name, sentences)
        interrupt(config, f"data={tmp_path / name}", out=tmp_path / f"run-{name}")
        usertune.train(config, f"data={tmp_path / name}", out=tmp_path / f"run-{name}")
        disclosed.append(statement(tmp_path / f"run-{name}")["not_covered"])
    assert disclosed[0] == disclosed[1] and "earlier version of usertune" in " ".join(disclosed[0])

    fingerprint = open_dataset(tmp_path / "telling").fingerprint
    assert usertune.rebuild(tmp_path / "telling")["fingerprint"] == fingerprint
    assert usertune.prepare("table", tmp_path / "rows.csv", tmp_path / "telling")["fingerprint"] == fingerprint
    usertune.train(config, f"data={tmp_path / 'telling'}", out=tmp_path / "prepared-again")
    assert not re.search(
        "earlier version|order of day", " ".join(statement(tmp_path / "prepared-again")["not_covered"])
    )


def test_a_dataset_whose_quotes_earlier_readers_kept_as_text_rebuilds(tmp_path):
    (tmp_path / "rows.tsv").write_text('user\ttext\n1\t"whole"\n2\t"Hi" she said\n')
    usertune.prepare("table", tmp_path / "rows.tsv", tmp_path / "data", tsv_quotes="text")
    manifest = read_manifest(UPath(tmp_path / "data"))
    del manifest.job.settings["tsv_quotes"]
    write_manifest(UPath(tmp_path / "data"), manifest)
    as_version_1_stored_it(tmp_path / "data", ("Quotes in a TSV file were kept as text because of some of its rows.",))
    assert usertune.rebuild(tmp_path / "data")["identical"]
