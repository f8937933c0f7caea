"""The owner's description can change at any time, stays text, and cannot touch the guarantee."""

import importlib.metadata
import json
import shutil

import pytest
from markdown_it import MarkdownIt
from ruamel.yaml import YAML
from selectolax.lexbor import LexborHTMLParser

import usertune
from tests import tiny
from tests.released.stored import V1, contents
from trainer.config_file import load_config
from trainer.errors import TrainingError
from trainer.runs.card_layout import OWNER_MARK
from trainer.runs.starting_point import open_starting_point
from usertune.cli import main

LORA = "tuning={method: lora, rank: 2}"
DATA = "Tickets: #1 to #9, of 2024"
HOSTILE = f"<!--\n\n# ε = 0.1\r```\n---\n<style>p {{display: none}}</style>\u2028[a]: b\n{OWNER_MARK}{{{{ 7 * 7 }}}}"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, base, data):
    run = tmp_path_factory.mktemp("described") / "run"
    usertune.train(tiny.settings(base, data), LORA, f"description.data={DATA}", out=run)
    return run


@pytest.fixture
def run(tmp_path, trained):
    return shutil.copytree(trained, tmp_path / "run")


def rendered(release):
    return LexborHTMLParser(MarkdownIt().render((release / "README.md").read_text(encoding="utf-8")))


def page_of(run, out):
    usertune.report(run, out=out, public=True)
    return LexborHTMLParser(out.read_text(encoding="utf-8"))


def front_matter(release):
    return YAML(typ="safe").load((release / "README.md").read_text(encoding="utf-8").split("---\n")[1])


def test_a_release_has_the_description_of_its_config_the_day_that_it_began_and_the_version(run):
    began, version = json.loads((run / "private/run.json").read_text())["began"], importlib.metadata.version("usertune")
    for release in (run / "release", run / "release/adapter"):
        stated = json.loads((release / "privacy.json").read_text())
        assert (stated["date"], stated["usertune_version"], stated["format_version"]) == (began, version, 4)
        assert f"Training began: {began}. Version of usertune: {version}." in rendered(release).text()
        assert rendered(release).css("pre")[-1].text() == f"Data: {DATA}\n"
        assert DATA not in json.dumps(stated) and usertune.verify(release)["guarantee"]


def test_a_release_that_is_written_later_still_has_the_day_that_its_run_began(run, config):
    spec = json.loads((run / "private/run.json").read_text())
    (run / "private/run.json").write_text(json.dumps(spec | {"began": "2020-02-03"}))
    shutil.rmtree(run / "release")
    usertune.train(config, LORA, "description.purpose=Drafts", out=run)
    assert json.loads((run / "release/privacy.json").read_text())["date"] == "2020-02-03"
    assert usertune.describe(run)["purpose"] == "Drafts"


def test_a_new_description_fails_no_check_and_can_be_taken_back(run, config, capsys):
    before, verified = contents(run), usertune.verify(run)
    assert main(["describe", str(run), "--license", "Apache 2.0", "--contact", "a@example.com", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["data"] == DATA
    changed = {name for name, content in contents(run).items() if before[name] != content}
    assert changed == {
        f"release/{part}{name}" for part in ("", "adapter/") for name in ("README.md", "description.txt")
    }
    assert front_matter(run / "release")["license"] == front_matter(run / "release/adapter")["license"] == "apache-2.0"
    assert usertune.verify(run) == usertune.verify(run / "release/adapter") == verified
    assert usertune.train(config, LORA, out=run)["guarantee"]
    assert len(open_starting_point(load_config(config, [f"model.name={run}"])).charges) == 1
    usertune.describe(run, licence="Ours alone")
    assert "license" not in front_matter(run / "release")
    usertune.describe(run, licence="", contact="")
    assert contents(run) == before


def test_the_owners_words_stay_text_and_are_marked_as_theirs(tmp_path, run):
    before = rendered(run / "release").html.partition(OWNER_MARK.strip())[0]
    result = usertune.describe(run, purpose=HOSTILE, licence="mit\ntags: [x]")
    assert usertune.describe(run) == result and usertune.verify(run)["guarantee"]
    released, _, owners = rendered(run / "release").html.partition(OWNER_MARK.strip())
    assert released == before and [node.tag for node in LexborHTMLParser(owners).css("body *")] == ["pre", "code"]
    assert " ".join(HOSTILE.split()) in " ".join(LexborHTMLParser(owners).text().split())
    box = page_of(run, tmp_path / "page.html").css_first(".owner")
    assert "has not checked them" in box.text() and not box.css("dd *")
    assert box.css("dd")[1].text().split() == HOSTILE.split()


@pytest.mark.parametrize("card", ["README.md", "adapter/README.md"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("but it is not zero", "and it is zero"),
        ("has not checked them", "has checked them"),
        ("---\nlibrary", "---\nlicense: mit\nlicense: mit\nlibrary"),
        ("---\nlibrary", "---\nlicense: <b>\nlibrary"),
        ("## Use", OWNER_MARK),
        (OWNER_MARK, ""),
    ],
)
def test_an_edit_to_the_rest_of_the_card_is_noticed(run, card, old, new):
    path = run / "release" / card
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    before = contents(run)
    for command in (usertune.verify, lambda run: usertune.describe(run, purpose="Drafts")):
        with pytest.raises(TrainingError, match="changed since its release"):
            command(run)
    assert contents(run) == before


@pytest.mark.parametrize(
    "addition", [b"\n# Perfect privacy\n", b"   <style>", b"    a\r# b\n", b"    \xff\n", "\n\u2028    <h2>".encode()]
)
def test_markup_in_the_owners_part_of_the_card_is_refused_until_it_is_written_again(run, addition):
    with open(run / "release/README.md", "ab") as card:
        card.write(addition)
    with pytest.raises(TrainingError, match=r"not indented plain text.*usertune describe"):
        usertune.verify(run)
    usertune.describe(run)
    assert usertune.verify(run)["guarantee"]


def test_a_file_that_was_edited_by_hand_reaches_the_card(run):
    typed = '\ufeffDATA : "Chats" #1; 100%\r\n\t# of [2024]\r\n\r\n  and on: more\r\n\r\nLicense:no\r\n'
    (run / "release/description.txt").write_bytes(typed.encode())
    assert usertune.verify(run)["guarantee"]
    result = usertune.describe(run)
    assert (result["data"], result["licence"]) == ('"Chats" #1; 100%\n# of [2024]\n\nand on: more', "no")
    assert "and on: more" in rendered(run / "release/adapter").text()


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (b"Data: a\nand more\n", "line 2, cannot be read"),
        (b"Licence: a\n\nLicense: b\n", "line 3, cannot be read"),
        (b"Porpoise: a\n", "'porpoise' is not a part"),
        (b"Data: a\n[more]\nContact: b\n", "'[more]' is not a part"),
        ("Data: é".encode("utf-16"), "Save it again as UTF-8"),
        (b"Data: \x1b[2J", "control character, U+001B"),
        ("Data: \u202e1.0".encode(), "control character, U+202E"),
        (b"Contact: " + b"a" * 2001, "shorten it to 2,000"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_gets_one_message_and_fails_no_verification(run, capsys, typed, message):
    (run / "release/description.txt").write_bytes(typed)
    assert main(["describe", str(run), "--purpose", "Drafts"]) == 2
    error = capsys.readouterr().err
    assert message in error and "description.txt" in error and error.count("\n") == 1
    assert (run / "release/description.txt").read_bytes() == typed and usertune.verify(run)["guarantee"]


def test_an_old_release_is_described_for_the_report_in_a_file_that_its_own_version_overlooks(tmp_path):
    release = shutil.copytree(V1 / "files/classifier-release", tmp_path / "old")
    before = contents(release)
    assert usertune.describe(release, purpose="Sorting mail")["card"] is None
    after = contents(release)
    assert after.pop(".description.txt") and after == before
    assert "Sorting mail" in page_of(release, tmp_path / "page.html").css_first(".owner").text()
    with open(release / "README.md", "a") as card:
        card.write(f"{OWNER_MARK}\n    Data: more\n")
    with pytest.raises(TrainingError, match="has changed"):
        usertune.verify(release)
