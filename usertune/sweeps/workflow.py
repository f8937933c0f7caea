"""Runs `usertune sweep`: trains the grid, repeats the chosen points, and scores only those on the test split."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trainer.audit.results import read_audit_results
from trainer.errors import TrainingError
from trainer.runs.claim import claim
from trainer.runs.run_folder import RunFolder, make_private_folder
from usertune.sweeps import table
from usertune.sweeps.grid import SweepGrid
from usertune.sweeps.grid_point import GridPoint
from usertune.sweeps.job import SweepJob
from usertune.sweeps.state import SweepFolder, SweepState

log = logging.getLogger("usertune")

# For each action that `sweep.then` may name, the function that does it to the run at a path.
FollowUps = Mapping[str, Callable[[str], object]]


def run_sweep(grid: SweepGrid, out: str, follow_ups: FollowUps) -> dict[str, Any]:
    """Runs the sweep in the folder `out`, and returns its summary. The same call resumes."""
    folder = SweepFolder(out)
    folder.check_vacant_or_sweep()
    job = SweepJob(grid, folder)
    job.check_any_run_can_start()

    make_private_folder(folder.private)
    with claim(folder.private) as confirm_claim:
        state = job.open_state(confirm_claim)
        job.run_stage(_list_runs(grid.points, first_repeat=1, last_repeat=grid.repeats_before_choice))

        chosen_points = list(state.chosen_runs())
        if not chosen_points:
            first_error = next(entry.error for entry in state.entries.values() if entry.error)
            raise TrainingError(f"Every run failed. The first: {first_error}")
        # These runs depend on the first stage's scores, so they are a stage of their own, whose cost is added.
        job.run_stage(_list_runs(chosen_points, grid.repeats_before_choice + 1, grid.sweep_config.repeats))

        for entries in state.chosen_runs().values():
            job.score_on_test_split(entries)
            for action in grid.sweep_config.then:
                _follow_up(folder.run(entries[0].name), action, follow_ups)

    refuted = _refuted_runs(folder, state)
    return table.summary_of(state) | {"refuted": refuted, "sweep": out, "table": str(folder.table_file)}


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
