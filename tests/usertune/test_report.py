import base64
import json
import shutil
import xml.etree.ElementTree

import pytest
from selectolax.lexbor import LexborHTMLParser

import usertune
from accounting import round_up
from trainer.audit.results import write_audit_result
from trainer.errors import TrainingError
from trainer.runs.run_folder import RunFolder
from usertune.cli import main
from usertune.reports import facts

HOSTILE = '</td><script>alert(2)</script><img src=x onerror="alert(3)">{{ 7 * 7 }}'


def page_of(result):
    with open(result["report"], encoding="utf-8") as file:
        return LexborHTMLParser(file.read())


def words(page):
    return " ".join(page.body.text().split())


def charts(page):
    for image in page.css("img"):
        xml.etree.ElementTree.fromstring(
            base64.b64decode(image.attributes["src"].removeprefix("data:image/svg+xml;base64,"))
        )
    return " | ".join(image.attributes["alt"] for image in page.css("img"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, swept):
    folder, _, result = swept
    run = shutil.copytree(folder / "runs" / result["chosen"][1]["runs"][0], tmp_path_factory.mktemp("copy") / "acme")
    usertune.evaluate(run)
    found = usertune.audit(run, attacks=["inference", "extraction"], secrets=["w1 w{2}"])["extraction"]
    found["secrets"][0] |= {"prompt": HOSTILE, "secret": HOSTILE, "completion": HOSTILE}
    write_audit_result(RunFolder(run), "extraction", found)
    return run


def test_a_runs_page_states_the_guarantee_in_full_and_needs_nothing_else(run):
    result, stated = usertune.report(run), json.loads((run / "release/privacy.json").read_text())
    page = page_of(result)
    assert result["report"] == str(run / "private/report.html")
    assert (run / "private/report.html").stat().st_mode & 0o777 == 0o600
    cost = f"ε = {round_up(stated['epsilon']):g}, δ = {round_up(stated['delta']):g}"
    for text in (
        "Private.",
        cost,
        stated["adjacency"],
        "Poisson",
        "Privacy loss distributions",
        *stated["not_covered"],
    ):
        assert text in words(page)
    for chart in ("ε against the step", "Training loss", "number of examples of a user", "Members found"):
        assert chart in charts(page)
    addresses = [node.attributes.get("src") or node.attributes["href"] for node in page.css("[src], [href]")]
    assert all(address.startswith(("data:", "#")) for address in addresses)
    assert all(page.css_first(address) for address in addresses if address.startswith("#"))


def test_text_from_the_data_stays_text(run):
    page = page_of(usertune.report(run))
    assert not page.css("script, [onerror]")
    assert words(page).count(HOSTILE) == 3 and "<script>alert(1)</script> & co" in words(page)


def test_the_public_page_follows_from_the_release_alone(tmp_path, run):
    elsewhere = shutil.copytree(run / "release", tmp_path / "downloaded")
    usertune.report(elsewhere, out=tmp_path / "alone.html", public=True)
    result = usertune.report(run, public=True)
    assert (run / "report.html").read_bytes() == (tmp_path / "alone.html").read_bytes()
    assert charts(page_of(result)) == "Detections against false accusations | ε against the step"
    assert "Public." in words(page_of(result))
    assert usertune.verify(run)["guarantee"]


def test_the_curve_of_epsilon_ends_at_the_claim(run):
    (model,) = facts.read_public_facts([run])
    curve = model.epsilon_by_step()
    assert curve[0] == 0 and curve[4] == model.statement.epsilon and list(curve.values()) == sorted(curve.values())
    mechanism = {key: getattr(model.mechanism, key) for key in ("method", "rate", "noise_multiplier")}
    assert curve[2] == usertune.epsilon(steps=2, delta=model.statement.delta, **mechanism)


def test_a_refuted_claim_heads_the_page(tmp_path, run):
    run = shutil.copytree(run, tmp_path / "run")
    counts = {"kind": "gradient", "canaries": 99, "guesses": 9, "right": 9, "ceiling": 9.5}
    write_audit_result(
        RunFolder(run), "canaries", counts | {"epsilon_lower_bound": 9.5, "epsilon_claimed": 8, "refuted": True}
    )
    assert "refutes the guarantee" in page_of(usertune.report(run)).css_first(".lead").text()


def test_a_sweeps_page_has_its_cost_its_charts_and_every_run(tmp_path, swept):
    folder, _, result = swept
    page = page_of(usertune.report(folder, out=tmp_path / "sweep.html"))
    assert f"11 runs together spent ε = {round_up(result['spent']['epsilon']):g}" in words(page)
    for chart in ("Test loss against ε", "against the gradients in a step", "each group size and cohort size"):
        assert chart in charts(page)
    assert len(page.css("table.runs tbody tr")) == 11 and "of which 2 failed" in words(page)
    public = page_of(usertune.report(folder, out=tmp_path / "public.html", public=True))
    assert "Publishing all 6 private models" in words(public)
    assert not any(word in words(public).lower() for word in ("test loss", "validation", "chosen", "failed"))


def test_a_changed_release_gets_no_report_and_no_other_file_is_lost(tmp_path, run, capsys):
    (tmp_path / "notes.html").write_text("mine")
    changed = shutil.copytree(run, tmp_path / "changed")
    (changed / "release/model.safetensors").write_bytes(b"other")
    cases = {
        (changed,): "model.safetensors has changed",
        (run, "--out", tmp_path / "notes.html"): "other than a private report",
        (run, "--out", run / "release/report.html"): "lies in a release",
        (run / "release", "--out", tmp_path / "a.html"): "pass --public",
        (run, run): "needs --out",
        (tmp_path / "nothing",): "Give a finished run",
    }
    for arguments, message in cases.items():
        assert main(["report", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
    assert (tmp_path / "notes.html").read_text() == "mine"
    with pytest.raises(TrainingError, match="lies in a release"):
        usertune.report(run / "release", public=True)
