import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from usertune.cli import main
from usertune.demo import text

ROOT = Path(__file__).parents[2]


def test_the_public_text_holds_no_customers_secret():
    people = text.invent_customers(300, random.Random(0))
    inbox = list(text.messages_of(people, random.Random(1)))
    articles = " ".join(row["text"] for row in text.public_articles(500, random.Random(2)))
    for person in people:
        assert any(person.secret in row["message"] for row in inbox if row["customer"] == person.address)
        assert person.secret not in articles


def test_the_demo_leaves_another_folder_alone(tmp_path, capsys):
    (tmp_path / "inbox.csv").write_text("mine")
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "other than a demo" in capsys.readouterr().err
    assert (tmp_path / "inbox.csv").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo_from_another_folder(tmp_path, source):
    """Of the last commit, in a new environment."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=clean, check=True, stdout=subprocess.PIPE).stdout

    uv, requirement = Path(sys.executable).with_name("uv"), f"usertune @ git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        requirement = next(tmp_path.glob("dist/*.whl"))
    run(uv, "venv", "--python", os.environ.get("USERTUNE_TEST_PYTHON", sys.executable), "environment")
    run(uv, "pip", "install", "--python", "environment/bin/python", requirement)
    clean["HF_HUB_OFFLINE"] = "1"
    result = json.loads(run(tmp_path / "environment/bin/usertune", "demo", "--json"))
    for method in ("uls", "els"):
        assert result[method]["loss"] < result["base_loss"]
        assert result[method]["epsilon"] <= 4
        assert not result[method]["audit"]["extraction"]["extracted"]
    assert result["none"]["audit"]["extraction"]["extracted"]
    assert len(result["synthesized"]["texts"]) == 5
    assert "leaked" in (tmp_path / result["report"]).read_text()
