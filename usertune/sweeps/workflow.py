"""Runs `usertune sweep`: trains the grid, repeats the chosen points, and scores only those on the test split."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pipelines.dataset import DataError, open_dataset
from trainer.audit.results import read_audit_results
from trainer.errors import TrainingError
from trainer.privacy.risk import risk_of
from trainer.runs.claim import claim
from trainer.runs.run_folder import RunFolder, make_private_folder
from usertune.sweeps import table
from usertune.sweeps.books import SweepBooks
from usertune.sweeps.budget import cost_before_choice, fitted_to_total
from usertune.sweeps.grid import SweepGrid
from usertune.sweeps.grid_point import GridPoint
from usertune.sweeps.job import SweepJob
from usertune.sweeps.state import SweepFolder, SweepState

log = logging.getLogger("usertune")

# For each action that `sweep.then` may name, the function that does it to the run at a path.
FollowUps = Mapping[str, Callable[[str], object]]


def run_sweep(grid: SweepGrid, out: str, follow_ups: FollowUps, experiment: bool, only_copy: bool) -> dict[str, Any]:
    """Runs the sweep in the folder `out`, and returns its summary. The same call resumes."""
    folder = SweepFolder(out)
    folder.check_vacant_or_sweep()
    books = SweepBooks(grid, folder, experiment)
    books.check_any_run_can_start()

    make_private_folder(folder.private)
    with claim(folder.private) as confirm_claim:
        state = books.open_state(confirm_claim, only_copy)
        job = SweepJob(books, experiment, only_copy)
        job.run_stage(_list_runs(books.grid.points, first_repeat=1, last_repeat=grid.repeats_before_choice))

        chosen_points = list(state.chosen_runs())
        if not chosen_points:
            errors = [entry.error for entry in state.entries.values() if entry.error]
            if not errors:
                raise TrainingError("No run has a private score, since the noise hid the few validation users.")
            first_error = errors[0]
            raise TrainingError(f"Every run failed. The first: {first_error}")
        # These runs depend on the first stage's scores, so they are a stage of their own, whose cost is added.
        job.run_stage(_list_runs(chosen_points, grid.repeats_before_choice + 1, grid.sweep_config.repeats))

        for entries in state.chosen_runs().values():
            job.score_on_test_split(entries)
            for action in grid.sweep_config.then:
                _follow_up(folder.run(entries[0].name), action, follow_ups)

    refuted = _refuted_runs(folder, state)
    summary = table.summary_of(state)
    for point in summary["chosen"]:
        point["release"] = str(folder.run(point["runs"][0]).release)
    return summary | {
        "risk": risk_of(state.charges()),
        "ledger": books.account.summary(),
        "refuted": refuted,
        "sweep": out,
        "table": str(folder.table_file),
    }


def outline(grid: SweepGrid) -> dict[str, Any]:
    """Returns the result of a dry run. It has a `cost` if the dataset exists, of which it reads only the counts."""
    try:
        dataset = open_dataset(grid.core_config.data)
    except DataError:
        return grid.outline() | {"cost": None}
    grid = fitted_to_total(grid, dataset)
    has_private_runs = any(point.sampling for point in grid.points)
    return grid.outline() | {"cost": cost_before_choice(grid, dataset).model_dump() if has_private_runs else None}


def _list_runs(points: Iterable[GridPoint], first_repeat: int, last_repeat: int) -> list[tuple[GridPoint, int]]:
    """Returns each point with each repeat, in an order in which all the points run before any is repeated."""
    repeats = range(first_repeat, last_repeat + 1)
    return [(point, repeat) for repeat, point in itertools.product(repeats, points)]


def _follow_up(run: RunFolder, action: str, follow_ups: FollowUps) -> None:
    """Audits or personalizes a chosen run, unless that has been done. A TrainingError does not stop the sweep."""
    result_files = {"audit": run.audit_file("canaries"), "personalize": run.held_out_file("personalization", "test")}
    if result_files[action].is_file():
        return
    try:
        follow_ups[action](str(run.root))
    except TrainingError as error:
        log.warning("Warning: could not %s %s. %s", action, run.root.name, error)


def _refuted_runs(folder: SweepFolder, state: SweepState) -> list[str]:
    """Returns the names of the runs in which the canary audit found more leakage than their ε allows."""
    refuted = []
    for name in state.entries:
        audit = read_audit_results(folder.run(name)).get("canaries")
        if audit and audit["refuted"]:
            refuted.append(name)
    return refuted
