"""The make targets, on the miniature."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from tokenizers import Tokenizer
from upath import UPath

from pipelines.dataset import open_dataset
from tests import loopback, miniature
from usertune.cli import main

ROOT = Path(__file__).parents[3]
CLOUD = ["RUNNER=dataflow", "PROJECT=some-project", "REGION=us-central1", "BUCKET=bucket"]


def make(*arguments):
    """Takes the installation as done, and nothing from a make that runs the tests."""
    inherited = {"MAKEFLAGS", "MAKELEVEL", "DATA", "RUNNER", "PROJECT", "REGION", "BUCKET", "FILES", "BEAM", "MIRROR"}
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    command = ["make", "-o", "install", "-o", "install-gcp", f"USERTUNE={sys.executable} -m usertune", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def commands(*arguments):
    """The arguments of each usertune command that make would run."""
    done = make("--dry-run", *arguments)
    assert done.returncode == 0, done.stderr
    return [shlex.split(line)[3:] for line in done.stdout.splitlines()]


def test_c4_comes_after_the_other_two_and_all_cores_are_the_default():
    beam = ["--", "--runner=DirectRunner", "--direct_num_workers=0", "--direct_running_mode=multi_processing"]
    assert commands("c4", "FILES=2", "OVERWRITE=1") == [
        ["preset", "stackoverflow", "--data=data", *beam],
        ["preset", "ccnews", "--data=data", *beam],
        ["preset", "c4", "--data=data", "--overwrite", "--files=2", *beam],
    ]


def test_the_vocabulary_comes_last_and_lies_where_the_papers_config_expects_it():
    config = YAML().load(ROOT / "configs/paper/pretrain.yaml")
    model = config["model"]
    *before, last = commands("vocabulary")
    assert before == commands("c4")
    assert last == ["vocab", config["data"], f"--size={model['vocabulary_size']}", f"--out={model['tokenizer']}"]


@pytest.mark.parametrize("bucket", ["bucket", "gs://bucket", "gs://bucket/"])
def test_the_cloud_variables_become_dataflows_options(bucket):
    [command] = commands("ccnews", *CLOUD, f"BUCKET={bucket}", "BEAM=--max_num_workers=50")
    assert command == [
        *("preset", "ccnews", "--data=gs://bucket/data", "--", "--runner=DataflowRunner", "--project=some-project"),
        *("--region=us-central1", "--temp_location=gs://bucket/usertune-temp", "--max_num_workers=50"),
    ]


def test_a_folder_may_have_spaces_and_quotes():
    [command] = commands("ccnews", "DATA=Ann's data; more")
    assert command[2] == "--data=Ann's data; more"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(CLOUD[:3], "needs BUCKET"), ([*CLOUD, "REGION="], "needs REGION"), (["RUNNER=spark"], "no RUNNER=spark")],
)
def test_a_missing_variable_is_named_before_anything_runs(arguments, message):
    done = make("--dry-run", "c4", *arguments)
    assert done.returncode and message in done.stderr and not done.stdout


def check_built(data):
    assert miniature.texts_in(open_dataset(f"{data}/ccnews")) == sorted(text for _, text in miniature.ARTICLES)
    assert miniature.texts_in(open_dataset(f"{data}/stackoverflow")) == sorted({row[2] for row in miniature.SENTENCES})
    assert miniature.texts_in(open_dataset(f"{data}/c4")) == sorted(text for _, text in miniature.CLEAN_PAGES)
    tokenizer = Tokenizer.from_str(UPath(f"{data}/vocabulary/tokenizer.json").read_text())
    assert tokenizer.encode(text := miniature.CLEAN_PAGES[0][1]).tokens == text.split()


@pytest.mark.slow
def test_the_targets_build_all_three_on_all_cores(publisher, tmp_path):
    miniature.publish(publisher)
    targets = ["c4", "stackoverflow", "ccnews", "vocabulary"]
    arguments = [*targets, f"DATA={tmp_path}/my data", f"MIRROR={publisher.url}", "FILES=2"]
    with loopback.children_only_own_servers(tmp_path / "guard"):
        first = make(*arguments)
        assert first.returncode == 0, first.stderr
        publisher.requests.clear()
        again = make(*arguments)
    check_built(tmp_path / "my data")
    assert first.stderr.count("Licence: ") == 3 and "342,477" in first.stdout
    assert again.returncode == 0 and again.stderr.count("is built already") == 3 and publisher.requests == []


@pytest.mark.slow
def test_the_targets_build_all_three_on_the_stand_in_for_dataflow(publisher, service, workers, tmp_path):
    miniature.publish(publisher)
    service.execute = workers
    arguments = ["vocabulary", *CLOUD, f"MIRROR={publisher.url}", "FILES=2", f"BEAM={shlex.join(service.stand_in)}"]
    with loopback.children_only_own_servers(tmp_path / "guard"):
        assert [main(command) for command in commands(*arguments)] == [0, 0, 0, 0]
    assert len(service.jobs) == 3
    check_built("gs://bucket/data")


@pytest.mark.slow
def test_the_papers_dry_run_shows_the_whole_chain_and_does_none_of_it(tmp_path):
    done = make("paper", "DRY_RUN=1", f"DATA={tmp_path}/data", f"RUNS={tmp_path}/runs")
    assert done.returncode == 0, done.stderr
    chain = [line.split()[3] for line in done.stdout.splitlines() if "-m usertune" in line]
    assert chain == [*["preset"] * 3, "vocab", "train", "sweep", "report", "sweep", "report"]
    assert done.stdout.count("216 runs") == 2 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_miniature_of_the_paper_goes_from_the_downloads_to_the_reports(publisher, tmp_path):
    miniature.publish(publisher)
    for name in ("pretrain", "stackoverflow-sweep", "ccnews-sweep"):
        config = YAML().load(ROOT / f"configs/paper/{name}.yaml")
        config["model"].update(layers=1, width=16, heads=2, vocabulary_size=None, sequence_length=16)
        config["training"].update(steps=3, warmup_steps=0)
        config["execution"].update(mesh={"data": 1}, buckets=1)
        if name == "pretrain":
            config["privacy"]["batch_size"] = 8
        else:
            config["sweep"].update(epsilons=[4], budgets=[8], group_sizes=[2], learning_rates=[0.01])
        YAML().dump(config, tmp_path / f"{name}.yaml")
    places = f"DATA={tmp_path}/my data", f"RUNS={tmp_path}/my runs", f"CONFIGS={tmp_path}"
    with loopback.children_only_own_servers(tmp_path / "guard"):
        done = make("paper", *places, f"MIRROR={publisher.url}", "FILES=2")
    assert done.returncode == 0, done.stderr
    for dataset in ("ccnews", "stackoverflow"):
        page = (tmp_path / "my runs" / dataset / "private/report.html").read_text()
        assert "2 runs together spent" in page and "Loss against ε" in page
    # Personalization takes two test examples of a user, which only the miniature Stack Overflow has.
    assert "Personalization" in page
