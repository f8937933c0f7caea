"""Gathers the facts, draws the charts and writes the page."""

import collections
from collections.abc import Sequence
from typing import Any

import jinja2
import matplotlib
import numpy as np
from upath import UPath

from accounting import round_up
from trainer.audit.results import read_audit_results
from trainer.errors import TrainingError
from trainer.files import PathLike, is_local, write_whole
from trainer.run_paths import STATEMENT_FILE
from trainer.runs.run_folder import RunFolder
from trainer.runs.verification import WHAT_IS_CHECKED, verify
from usertune.reports import facts, run_charts, sweep_charts
from usertune.reports.drawing import NAMES, STYLE, as_image
from usertune.sweeps import table
from usertune.sweeps.ledger import Ledger, SweepFolder

_MARKS = {
    True: '<meta name="generator" content="usertune report, public">',
    False: '<meta name="generator" content="usertune report, private">',
}


def write_report(paths: Sequence[PathLike], out: PathLike | None, public: bool) -> dict[str, Any]:
    ledgers = [SweepFolder(path).read() if UPath(path).is_dir() else None for path in paths]
    if len(paths) > 1 and (any(ledgers) or out is None):
        raise TrainingError("A report on several paths takes runs alone, and needs --out FILE.")
    target = UPath(out) if out else RunFolder(paths[0]).report_file(public)
    with matplotlib.rc_context(STYLE):
        if ledgers[0] and not public:
            content = _of_sweep(SweepFolder(paths[0]), ledgers[0])
        else:
            content = _of_runs(_publishable(SweepFolder(paths[0]), ledgers[0]) if ledgers[0] else paths, public)
    _check_target(target, public)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, _rendered(content, public).encode(), mode=0o666 if public else 0o600)
    return {"report": str(target), "public": public, "models": len(content["models"])}


def _check_target(target: UPath, public: bool) -> None:
    if any(
        (folder / STATEMENT_FILE).is_file() for folder in (target.resolve() if is_local(target) else target).parents
    ):
        raise TrainingError(f"{target} lies in a release, which would then fail `verify`. Choose another --out.")
    if target.exists() and not (
        target.is_file() and _MARKS[public].encode() in target.fs.cat_file(target.path, 0, 1024)
    ):
        raise TrainingError(
            f"{target} is something other than a {'public' if public else 'private'} report. Choose another --out."
        )


def _publishable(folder: SweepFolder, ledger: Ledger) -> list[UPath]:
    """Without the repeats that only chosen settings get, which would give the choice away."""
    entries = [entry for entry in ledger.entries.values() if entry.setting.sampling and ledger.is_in_grid(entry)]
    runs = [folder.run(name) for name in sorted(entry.name for entry in entries)]
    if not (finished := [run.root for run in runs if run.is_finished()]):
        raise TrainingError(f"{folder.root} has no finished private run. Repeat its sweep command to resume.")
    return finished


def _of_runs(paths: Sequence[PathLike], public: bool) -> dict[str, Any]:
    models = facts.released(paths)
    content: dict[str, Any] = {"models": models, "charts": {"epsilon": run_charts.epsilon_over_steps(models)}}
    if len(guaranteed := [path for path, one in zip(paths, models, strict=True) if one.statement.guarantee]) > 1:
        try:
            content["together"] = verify(guaranteed)
        except TrainingError:  # Its message may hold a path.
            content["together"] = {"guarantee": False, "runs": len(guaranteed)}
    if not public:
        _add_private(content, paths, {"": models})
    return content


def _of_sweep(folder: SweepFolder, ledger: Ledger) -> dict[str, Any]:
    """The first run of each chosen setting stands for it, unless a later one has been audited."""
    summary, rows = table.summary_of(ledger), table.rows_of(ledger)
    if not summary["chosen"]:
        raise TrainingError(f"{folder.root} has no finished run. Repeat its sweep command to resume.")
    paths = [
        max(map(folder.run, one["runs"]), key=lambda run: bool(read_audit_results(run))).root
        for one in summary["chosen"]
    ]
    models, groups = facts.released(paths), collections.defaultdict(list)
    for model, one in zip(models, summary["chosen"], strict=True):
        stated = model.statement
        epsilon = (
            f", ε = {round_up(stated.epsilon or 0, 3):g}"
            if stated.guarantee
            else ", no guarantee" * bool(model.mechanism)
        )
        groups[budget := f"budget {one['budget']:,}"].append(model)
        model.label = f"{NAMES[model.method]}{epsilon}, {budget}"
    charts = {
        "epsilon": run_charts.epsilon_over_steps(models),
        "by_epsilon": sweep_charts.loss_against_epsilon(summary),
        "by_compute": sweep_charts.loss_against_compute(summary),
        "heat_map": sweep_charts.group_by_cohort(rows),
    }
    content = {"models": models, "charts": charts, "sweep": summary, "rows": rows, "not_covered": ledger.not_covered}
    _add_private(content, paths, groups)
    return content


def _add_private(content: dict[str, Any], paths: Sequence[PathLike], groups: dict[str, list[facts.Model]]) -> None:
    for model, path in zip(content["models"], paths, strict=True):
        facts.add_private_facts(model, path)
    content["charts"] |= {"loss": run_charts.loss_curves(groups), "roc": run_charts.roc_curves(content["models"])}
    if (counts := facts.examples_per_user(paths[0])) is not None:
        content["charts"]["users"] = run_charts.examples_per_user(counts)
        content["users"] = {
            "count": len(counts),
            "examples": counts.sum(),
            "median": np.median(counts),
            "most": counts.max(),
        }


def _rendered(content: dict[str, Any], public: bool) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("usertune.reports", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "up": lambda value: f"{round_up(value):g}",
        "f": lambda value, form: "" if value is None else format(value, form),
    }
    charts = {name: as_image(figure) for name, figure in content["charts"].items() if figure}
    sentences = (sentence for model in content["models"] for sentence in model.statement.not_covered)
    of_other_runs = content.get("not_covered", ())
    return environment.get_template("page.html.jinja").render(
        content | {"charts": charts},
        public=public,
        mark=_MARKS[public],
        names=NAMES,
        not_covered=list(dict.fromkeys([*sentences, *of_other_runs])),
        what_is_checked=WHAT_IS_CHECKED,
        false_alarms=facts.FALSE_ALARMS,
    )
