"""The three presets on the miniature, whose every record has a known fate."""

import json
import shutil

import pytest

from pipelines import presets
from pipelines.dataset import DataError, open_dataset
from pipelines.presets import preset
from pipelines.runners import staging
from tests import miniature
from tests.publisher import Publisher
from usertune.cli import main


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder that holds all three, and what each preset returned."""
    data = tmp_path_factory.mktemp("data")
    with Publisher() as publisher:
        miniature.publish(publisher)
        results = {name: preset(name, data, mirror=publisher.url) for name in ("stackoverflow", "ccnews")}
        results["c4"] = preset("c4", data, files=miniature.C4_FILES, mirror=publisher.url)
    return data, results


@pytest.fixture(autouse=True)
def published(publisher):
    miniature.publish(publisher)


def compared(result):
    return {row["count"]: (row["here"], row["expected"]) for row in result["comparison"]}


def test_stack_overflow_keeps_the_publishers_splits(built):
    result = built[1]["stackoverflow"]
    assert result["dropped"] == {"duplicate": 1}
    assert compared(result) == {
        "read": (101, 135_818_730 + 16_491_230 + 16_586_035),
        "train users": (18, 342_477),
        "train examples": (54, 135_818_730),
        "validation users": (2, 38_758),
        "validation examples": (10, 16_491_230),
        "test users": (18, 204_088),
        "test examples": (36, 16_586_035),
    }


def test_cc_news_holds_out_part_of_each_registered_domain(built):
    result = built[1]["ccnews"]
    assert compared(result) == {"read": (200, 708_241), "examples": (200, 708_241), "users": (10, 8_759)}
    assert result["splits"]["train"] == {"users": 10, "examples": 180}
    assert result["splits"]["test"] == {"users": 10, "examples": 10}


def test_c4_is_the_clean_pages_and_nothing_else(built):
    data, results = built
    assert miniature.texts_in(open_dataset(data / "c4")) == sorted(text for _, text in miniature.CLEAN_PAGES)
    [row] = results["c4"]["comparison"]
    assert (row["here"], row["note"]) == (307, "only 2 of 1,024 files were taken")


def test_a_finished_dataset_costs_no_request_and_no_job(built, publisher, capsys, monkeypatch):
    data, results = built
    monkeypatch.setattr(presets, "_build", None)
    command = ["preset", "ccnews", "--data", str(data), "--mirror", publisher.url]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == results["ccnews"] | {"built": False}
    assert main(command) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["users", "10", "8,759", "-8,749", "the", "paper"] in rows
    assert not preset("c4", data, files=miniature.C4_FILES, mirror=publisher.url)["built"]
    assert publisher.requests == []


def test_a_sample_is_not_taken_for_the_whole(built, publisher):
    with pytest.raises(DataError, match=r"from other files \(2 of them, not these 1,024\)"):
        preset("c4", built[0], mirror=publisher.url)


@pytest.mark.slow
def test_c4_is_stale_once_what_it_was_filtered_against_changes(built, publisher, tmp_path):
    shutil.copytree(built[0] / "stackoverflow", tmp_path / "stackoverflow")

    def c4(**options):
        return preset("c4", tmp_path, files=miniature.C4_FILES, mirror=publisher.url, **options)

    preset("ccnews", tmp_path, files=1, mirror=publisher.url)
    assert c4()["kept"] == len(miniature.CLEAN_PAGES) + 2  # two pages copy articles of the other files
    preset("ccnews", tmp_path, mirror=publisher.url, overwrite=True)
    with pytest.raises(DataError, match="against other versions of stackoverflow and ccnews"):
        c4()
    assert c4(overwrite=True)["fingerprint"] == built[1]["c4"]["fingerprint"]


def test_a_damaged_dataset_is_not_called_built(built, publisher, tmp_path):
    shutil.copytree(built[0] / "ccnews", tmp_path / "ccnews")
    next(tmp_path.glob("ccnews/train.tfrecord-*")).unlink()
    with pytest.raises(DataError, match="is missing"):
        preset("ccnews", tmp_path, mirror=publisher.url)


def test_what_would_stop_the_job_is_found_before_the_download(publisher, tmp_path, monkeypatch):
    def refused(message, name="stackoverflow", **options):
        with pytest.raises(DataError, match=message):
            preset(name, tmp_path, mirror=publisher.url, **options)

    refused("Run `usertune preset stackoverflow` first", name="c4")
    refused("no option --workers", beam_options=["--workers=2"])
    refused("workers cannot reach", beam_options=["--runner=DataflowRunner"])
    monkeypatch.setattr(staging, "free_disk", lambda _: 10_000)
    refused(r"against 10.0kB of free disk. Use a larger disk or Dataflow\.")
    monkeypatch.setattr(staging, "free_disk", lambda _: len(miniature.cc_news(miniature.ARTICLES)))
    refused("take fewer files", name="ccnews")
    (tmp_path / "ccnews").mkdir()
    (tmp_path / "ccnews/notes.txt").touch()
    refused("holds something else", name="ccnews")
    assert publisher.downloads() == [] and not (tmp_path / "raw").exists()


def test_a_sample_of_c4_is_refused_when_the_examples_keys_alone_fill_the_disk(built, publisher, tmp_path, monkeypatch):
    for name in ("stackoverflow", "ccnews"):
        shutil.copytree(built[0] / name, tmp_path / name)
    monkeypatch.setattr(staging, "free_disk", lambda _: 300 * 320)
    with pytest.raises(DataError, match=r"\(96.0kB of it for the 300 examples .*or Dataflow\.$"):
        preset("c4", tmp_path, files=miniature.C4_FILES, mirror=publisher.url)
    assert publisher.downloads() == []
