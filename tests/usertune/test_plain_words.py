"""How the model card and the report explain a release. Most releases here are a statement and nothing else."""

import types

import pytest
from markdown_it import MarkdownIt
from selectolax.lexbor import LexborHTMLParser
from upath import UPath

import usertune
from accounting import Mechanism, SamplingMethod, epsilon_of, joint_epsilon
from pipelines.dataset import EXAMPLE_UNIT
from tests.released.stored import V1
from trainer.config import PrivacyConfig
from trainer.files import write_json
from trainer.privacy.charges import Charge, total_cost
from trainer.privacy.disclosures import not_covered_by
from trainer.privacy.risk import as_percent, risk_of
from trainer.runs.statement import Statement, read_statement
from trainer.training.model_card import model_card
from usertune.reports import facts, run_charts
from usertune.reports.names import names_of

DELTA = 1e-6
# One step on everybody is the Gaussian mechanism, which detects Φ(Φ⁻¹(α) + 1/σ): 0.480%, 3.390% and 21.72% here.
RUN = Mechanism(SamplingMethod.ULS, 1.0, 10, 1, 2.0, 1)
SCORE = Mechanism(SamplingMethod.ULS, 1.0, 1, 1, 8.0, 1)
WEAK_RUN = Mechanism(SamplingMethod.ULS, 1.0, 10, 1, 0.4, 1, noise_draws=4)
SETTINGS = {
    "model": {"name": None, "sequence_length": 16},
    "task": {"kind": "text"},
    "tuning": {"method": "full"},
    "privacy": {"method": "uls", "clip_norm": 1.0, "clipping": "flat"},
}


def charge(name, mechanism=RUN, kind="training", unit="customer", **fields):
    epsilon = epsilon_of(mechanism, DELTA)
    return Charge(id=name, kind=kind, unit=unit, mechanism=mechanism, epsilon=epsilon, delta=DELTA, **fields)


def sweep(name, mechanisms, **fields):
    epsilon = joint_epsilon(mechanisms, DELTA)
    return Charge(id=name, kind="sweep", unit="customer", mechanisms=mechanisms, epsilon=epsilon, delta=DELTA, **fields)


def release(folder, *charges, not_covered=(), **fields):
    cost = total_cost(charges)
    fields |= {"adjacency": cost.neighbours, "charges": charges, "not_covered": not_covered, "settings": SETTINGS}
    folder.mkdir(parents=True)
    write_json(
        UPath(folder / "privacy.json"), Statement(**cost.model_dump(), **fields, files={}).model_dump(mode="json")
    )
    return folder


def card_of(folder):
    model = {"architecture": types.SimpleNamespace(adapter_bottleneck=None), "dtype": "float32", "is_adapter": False}
    card = model_card(read_statement(UPath(folder)), **model, base_name=None, base_revision=None)
    return LexborHTMLParser(MarkdownIt().enable("table").render(card))


def page_of(tmp_path, *folders):
    usertune.report(*folders, out=tmp_path / "page.html", public=True)
    return LexborHTMLParser((tmp_path / "page.html").read_text(encoding="utf-8"))


def words(node):
    return " ".join(node.text().split())


def rows(table):
    return [[words(cell) for cell in row.css("th, td")] for row in table.css("tbody tr")]


@pytest.mark.parametrize(
    ("share", "shown"),
    [(0.06401, "6.5%"), (0.065, "6.5%"), (0.00101, "0.11%"), (0.0999, "10%"), (0.20601, "20.7%"), (0.9991, "100%")],
)
def test_a_percentage_is_rounded_up(share, shown):
    assert as_percent(share) == shown


def test_both_open_with_the_same_plain_sentences_and_the_gaussian_mechanisms_risk(tmp_path):
    unit = "*customer* <!-- [a](b)\n# `of` $ours$ &amp; |"
    folder = release(tmp_path / "run", charge("a", unit=unit), date="2025-03-04", usertune_version="7.1")
    card, page = card_of(folder), page_of(tmp_path, folder)
    for document in (card, page):
        text = words(document.body)
        assert rows(document.css_first("table")) == [
            ["0.1%", "0.1%", "0.48%"],
            ["1%", "1%", "3.4%"],
            ["10%", "10%", "21.8%"],
        ]
        assert "at most 3.4% of the time" in text and f"means one {' '.join(unit.split())}." in text
        assert "Training began: 2025-03-04. Version of usertune: 7.1." in text
    sentences = [words(node) for node in page.css(".opening > p, .opening > ul li")]
    assert len(sentences) > 8 and [one for one in sentences if one not in words(card.body)] == []
    jargon = ("ULS", "charge", "adjacen", "σ", "ε", "δ", "Poisson", "nats")
    assert [word for word in jargon if word in " ".join(sentences)] == []
    assert not page.css(".lead.bad") and not card.css("blockquote")


def test_the_chart_passes_through_the_stated_risk_between_guessing_and_epsilon_alone(tmp_path):
    (axes,) = run_charts.risk_curves(facts.read_public_facts([release(tmp_path / "run", charge("a"))]))
    own, guessing, alone = (line.get_xydata()[-1] for line in axes.lines[:3])
    assert own == pytest.approx([0.1, 0.2172], abs=1e-4) and guessing == pytest.approx([0.1, 0.1])
    assert alone == pytest.approx([0.1, 0.1 * 2.718282 ** epsilon_of(RUN, DELTA)], abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "headline", "has_figures"),
    [
        ({"fixed_seed": True}, "has no privacy guarantee", False),
        ({"unit": EXAMPLE_UNIT}, "It does not protect people", True),
        ({"mechanism": WEAK_RUN}, "may be too weak", True),
    ],
)
def test_bad_news_heads_both(tmp_path, fields, headline, has_figures):
    folder = release(tmp_path / "run", charge("a", **fields))
    card, page = card_of(folder), page_of(tmp_path, folder)
    assert headline in words(card.css_first("blockquote")) and headline in words(page.css_first(".lead.bad"))
    for document in (card, page):
        assert ("a false accusation" in words(document.body)) == has_figures
        assert "limits what it can reveal" not in words(document.body)


@pytest.mark.parametrize(
    ("stated", "is_revealed"),
    [({"population": 50}, True), ({"delta": 1e-6}, True), ({"population": 50, "delta": 1e-6}, False)],
)
def test_the_opening_says_when_the_settings_reveal_a_count(tmp_path, stated, is_revealed):
    sentences = not_covered_by(PrivacyConfig(method="uls", epsilon=1, cohort_size=5, **stated))
    card = card_of(release(tmp_path / "run", charge("a"), not_covered=sentences))
    assert ("give away an exact count" in words(card.body)) == is_revealed


def test_what_a_sweep_paid_for_is_shown_as_paid_and_has_no_curve_over_its_steps(tmp_path):
    charges = sweep("s", (RUN,) * 3), sweep("t", (SCORE,) * 3, apart_from="s")
    own = charge("b", SCORE, "score", part_of="t", apart_from="a"), charge("a", part_of="s")
    folder = release(tmp_path / "winner", *charges, *own)
    card, page = card_of(folder), page_of(tmp_path, folder)
    apart = "Its users are not those of row {}, so only the larger of the two counts."
    for document in (card, page):
        assert [row[1] for row in rows(document.css("table")[1])[:4]] == [
            "A sweep's training runs, 3 in all. " + apart.format(2),
            "A sweep's private scores, 3 in all. " + apart.format(1),
            "A private score: a measure of quality, with noise. Adds nothing: row 2 has paid for it.",
            "Private training of this model. Adds nothing: row 1 has paid for it.",
        ]
        assert "at most 7.3% of the time" in words(document.body)  # Φ(Φ⁻¹(1%) + √3 / 2) is 7.21%.
    assert not page.css("img[alt='ε against the step']") and "did not grow with its steps" in words(page.body)

    (child,) = facts.read_public_facts([release(tmp_path / "child", *charges, *own, charge("c"))])
    assert not child.is_prepaid and child.epsilon_by_step() == {0: charges[0].epsilon, 1: child.statement.epsilon}


def test_a_comparison_names_its_runs_and_no_other_part_of_their_paths(tmp_path):
    first, second = charge("a"), charge("b", SCORE)
    folders = [
        release(tmp_path / "alice/_march<b>", first),
        release(tmp_path / "alice/april", first, second),
        release(tmp_path / "alice/trial", charge("c", fixed_seed=True)),
    ]
    page = page_of(tmp_path, *folders)
    together = as_percent(risk_of([first, second])["0.01"])
    assert [row[:3] for row in rows(page.css("table")[1])] == [
        ["_march<b>", "Each user", "3.4%"],
        ["april", "Each user", together],
        ["trial", "Nobody", "No limit"],
    ]
    assert words(page.css_first(".lead")) == "About the model “trial”: This model has no privacy guarantee."
    assert f"at most {together} of the time" in words(page.body) and f"detect up to {together}," in words(page.body)
    assert "_march<b>" in words(page.css_first(".legend")) and "alice" not in page.html


def test_equal_names_are_made_distinct(tmp_path):
    for name in ("chats/private", "mail/run/private", "mail/private"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "mail/private/fit.json").touch()
    paths = [tmp_path / name for name in ("chats/release", "mail/run", "bob/release", "a/x", "b/x", "c/x")]
    summaries = ["ULS", "ULS", "ULS", "ULS", "ELS", "ELS"]
    assert names_of(paths, summaries, public=False) == ["chats", "mail", "release", "a/x", "b/x", "c/x"]
    assert names_of(paths, summaries, public=True)[2:] == ["release", "x (ULS)", "x (ELS) (1)", "x (ELS) (2)"]


def test_an_old_release_gets_its_risk_and_no_invented_date(tmp_path):
    folder = V1 / "files/runs/finished"
    text = words(page_of(tmp_path, folder).body)
    assert "Training began: not recorded. Version of usertune: not recorded." in text
    assert f"at most {as_percent(risk_of(read_statement(UPath(folder / 'release')).charges)['0.01'])} of" in text
