"""Gathers the facts, draws the charts and writes the page."""

import collections
from collections.abc import Sequence
from typing import Any

import jinja2
import matplotlib
import numpy as np
from upath import UPath

from accounting import round_up
from pipelines.dataset.file_operations import make_folder
from trainer.audit.results import read_audit_results
from trainer.errors import TrainingError
from trainer.files import PathLike, as_path, is_local, write_atomically
from trainer.privacy.risk import as_percent, privacy_curve
from trainer.run_paths import STATEMENT_FILE
from trainer.runs.run_folder import RunFolder
from trainer.runs.verification import WHAT_IS_CHECKED, verify
from trainer.runs.wording import opening
from trainer.runs.wording.technical import GLOSSARY
from trainer.synthesis.quality.job import QualityOptions, holds_synthetic_data
from trainer.training.scoring import MAX_LOSS_GAIN
from usertune.reports import facts, run_charts, sweep_charts, synthetic
from usertune.reports.drawing import NAMES, STYLE, as_chart
from usertune.sweeps import table
from usertune.sweeps.state import SweepFolder, SweepState

# A report's head has one of these tags, by whether it is public. Only a file with the same tag is overwritten.
_GENERATOR_TAGS = {
    True: '<meta name="generator" content="usertune report, public">',
    False: '<meta name="generator" content="usertune report, private">',
}
_BYTES_SEARCHED_FOR_TAG = 1024
_NO_OPTIONS = QualityOptions()
_UNRELEASED_RUNS_NOT_COVERED = (
    "Any run of the sweep that did not finish is neither shown nor counted here, "
    "though a gap in the grid can show that there was one."
)

# The variables of the page's templates. Under "charts" are the panels by name, or None where there is nothing to draw.
PageContent = dict[str, Any]


def write_report(
    paths: Sequence[PathLike], out: PathLike | None, public: bool, scoring: QualityOptions = _NO_OPTIONS
) -> dict[str, Any]:
    """Writes the page about a sweep, synthetic data, or some runs. With `public` it shows only what they released."""
    is_synthetic = any(map(holds_synthetic_data, paths))
    if is_synthetic and len(paths) > 1:
        raise TrainingError(
            "A report on synthetic data takes that one folder alone. Write a report for each, and use "
            "`usertune verify` on them all for their joint cost."
        )
    if scoring != _NO_OPTIONS and (public or not is_synthetic):
        raise TrainingError(
            "--data, --max-examples and --embedder are for a private report on synthetic data. Leave them out."
        )
    sweep_states = [SweepFolder(path).read() if as_path(path).is_dir() else None for path in paths]
    if len(paths) > 1 and (any(sweep_states) or out is None):
        raise TrainingError("A report on several paths takes runs alone, and needs --out FILE.")
    sweep_state = sweep_states[0]
    target = as_path(out) if out else RunFolder(paths[0]).report_file(public)
    with matplotlib.rc_context(STYLE):
        if is_synthetic:
            if out:
                _check_target(target, public)  # before the minutes that scoring takes
            content = synthetic.content_of_synthetic_data(paths[0], public, scoring)
        elif sweep_state is None:
            content = _content_of_runs(paths, public)
        elif public:
            content = _content_of_runs(_publishable_runs(SweepFolder(paths[0]), sweep_state), public)
            content["not_covered"] = [_UNRELEASED_RUNS_NOT_COVERED]
        else:
            content = _content_of_sweep(SweepFolder(paths[0]), sweep_state)
        content["groups"] = _groups_of(content["models"])
    _check_target(target, public)
    make_folder(target.parent)
    write_atomically(target, _render(content, public).encode(), mode=0o666 if public else 0o600)
    models = content["models"]
    names = [model.label for model in models] if len(models) > 1 else []
    result = {"report": str(target), "public": public, "models": len(models), "names": names}
    return result | ({"scores": content.get("scores")} if is_synthetic else {})


def _check_target(target: UPath, public: bool) -> None:
    """Refuses to write into a release, or over anything but a report of the same kind."""
    real_target = target.resolve() if is_local(target) else target
    if any((folder / STATEMENT_FILE).is_file() for folder in real_target.parents):
        raise TrainingError(f"{target} lies in a release, which would then fail `verify`. Choose another --out.")
    if not target.exists():
        return
    head = target.fs.cat_file(target.path, 0, _BYTES_SEARCHED_FOR_TAG) if target.is_file() else b""
    if _GENERATOR_TAGS[public].encode() not in head:
        kind = "public" if public else "private"
        raise TrainingError(f"{target} is something other than a {kind} report. Choose another --out.")


def _publishable_runs(folder: SweepFolder, state: SweepState) -> list[UPath]:
    """Returns the sweep's finished private runs, without the repeats of chosen points, which give the choice away."""
    entries = [entry for entry in state.entries.values() if entry.setting.sampling and state.is_in_grid(entry)]
    runs = [folder.run(name) for name in sorted(entry.name for entry in entries)]
    finished = [run.root for run in runs if run.is_finished()]
    if not finished:
        raise TrainingError(f"{folder.root} has no finished private run. Repeat its sweep command to resume.")
    return finished


def _content_of_runs(paths: Sequence[PathLike], public: bool) -> PageContent:
    models = facts.read_public_facts(paths, public)
    content: PageContent = {"models": models, "charts": {"epsilon": run_charts.epsilon_over_steps(models)}}
    guaranteed = [path for path, model in zip(paths, models, strict=True) if model.statement.guarantee]
    if len(guaranteed) > 1:
        try:
            content["together"] = verify(guaranteed) | _joint_risk(models)
        except TrainingError:  # Its message may hold a path, so it stays off the page.
            content["together"] = {"guarantee": False, "runs": len(guaranteed)}
    if not public:
        _add_private_content(content, paths, models_by_panel={"": models})
    return content


def _joint_risk(models: Sequence[facts.ReportedModel]) -> dict[str, Any]:
    """Returns what an attacker can detect who has all the models that have a guarantee. A shared charge counts once."""
    charges = {charge.id: charge for model in models if model.curve for charge in model.statement.charges}
    curve = privacy_curve(list(charges.values()))
    assert curve
    detection = curve.detection(opening.HEADLINE_RATE)
    return {"detection": detection, "is_weak": detection > opening.WEAK_DETECTION}


def _groups_of(models: Sequence[facts.ReportedModel]) -> list[dict[str, Any]]:
    """Returns the models in groups that protect the same unit, each with its opening. Bad news comes first."""
    models_by_unit = collections.defaultdict(list)
    for model in models:
        models_by_unit[model.statement.unit if model.statement.guarantee else None].append(model)
    groups = []
    for members in models_by_unit.values():
        statements, curves = [model.statement for model in members], [model.curve for model in members if model.curve]
        panels = run_charts.risk_curves(members)
        chart = as_chart(panels) if panels else None
        groups.append({"models": members, "opening": opening.opening_of(statements, curves), "chart": chart})
    return sorted(groups, key=lambda group: (bool(group["opening"].risk), not group["opening"].is_warning))


def _content_of_sweep(folder: SweepFolder, state: SweepState) -> PageContent:
    """Returns the content of a private page, whose models are one run of each chosen point."""
    summary = table.summary_of(state)
    rows = table.rows_of(state)
    if not summary["chosen"]:
        raise TrainingError(f"{folder.root} has no finished run. Repeat its sweep command to resume.")
    paths = [_representative_run(folder, point["runs"]) for point in summary["chosen"]]
    models = facts.read_public_facts(paths)
    models_by_budget = collections.defaultdict(list)
    for model, point in zip(models, summary["chosen"], strict=True):
        budget = f"budget {point['budget']:,}"
        model.label = f"{_method_and_epsilon(model)}, {budget}"
        models_by_budget[budget].append(model)
    charts = {
        "epsilon": run_charts.epsilon_over_steps(models),
        "by_epsilon": sweep_charts.loss_against_epsilon(summary),
        "by_compute": sweep_charts.loss_against_compute(summary),
        "heat_map": sweep_charts.group_by_cohort(rows),
    }
    content: PageContent = {
        "models": models,
        "charts": charts,
        "sweep": summary,
        "rows": rows,
        "not_covered": state.not_covered,
    }
    if curve := privacy_curve(state.charges()):
        content["sweep_detection"] = curve.detection(opening.HEADLINE_RATE)
    _add_private_content(content, paths, models_by_budget)
    return content


def _representative_run(folder: SweepFolder, names: Sequence[str]) -> UPath:
    """Returns the first of a point's runs that has been audited, or else its first."""
    runs = [folder.run(name) for name in names]
    audited = [run for run in runs if read_audit_results(run)]
    return (audited if audited else runs)[0].root


def _method_and_epsilon(model: facts.ReportedModel) -> str:
    method = NAMES[model.method]
    if model.statement.guarantee:
        return f"{method}, ε = {round_up(model.statement.epsilon or 0, 3):g}"
    return f"{method}, no guarantee" if model.mechanism else method


def _add_private_content(
    content: PageContent, paths: Sequence[PathLike], models_by_panel: dict[str, list[facts.ReportedModel]]
) -> None:
    """Adds the scores, the audits, the loss curves and the sizes of the first run's users."""
    for model, path in zip(content["models"], paths, strict=True):
        facts.add_private_facts(model, path)
    content["charts"]["loss"] = run_charts.loss_curves(models_by_panel)
    content["charts"]["roc"] = run_charts.roc_curves(content["models"])
    counts = facts.examples_per_user(paths[0])
    if counts is not None:
        content["charts"]["users"] = run_charts.examples_per_user(counts)
        content["users"] = {
            "count": len(counts),
            "examples": counts.sum(),
            "median": np.median(counts),
            "most": counts.max(),
        }


def _render(content: PageContent, public: bool) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("usertune.reports", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "round_up": lambda value: f"{round_up(value):g}",
        "percent_up": as_percent,
        "formatted": lambda value, format_spec: "" if value is None else format(value, format_spec),
    }
    charts = {name: as_chart(panels) for name, panels in content["charts"].items() if panels}
    descriptions, provenance = collections.defaultdict(list), collections.defaultdict(set)
    for model in content["models"]:
        if model.description.by_title:
            descriptions[model.description].append(model)
        for title, fact in model.provenance.items():
            provenance[title].add(fact)
    not_covered = [sentence for model in content["models"] for sentence in model.statement.not_covered]
    not_covered += content.get("not_covered", [])  # A sweep adds the sentences of the runs that are not shown.
    return environment.get_template(content.get("template", "page.html.jinja")).render(
        content | {"charts": charts},
        public=public,
        generator_tag=_GENERATOR_TAGS[public],
        names=NAMES,
        not_covered=list(dict.fromkeys(not_covered)),
        what_is_checked=WHAT_IS_CHECKED,
        descriptions=descriptions,
        provenance={title: sorted(found) for title, found in provenance.items()},
        headline_rate=opening.HEADLINE_RATE,
        risk_titles=opening.RISK_TITLES,
        how_to_read_the_limits=opening.HOW_TO_READ_THE_LIMITS,
        glossary=GLOSSARY,
        max_loss_gain=MAX_LOSS_GAIN,
    )
