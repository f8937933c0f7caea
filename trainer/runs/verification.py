"""Checks a release's arithmetic and integrity. No check can show that its training was honest."""

import math
from collections.abc import Sequence
from typing import Any

from upath import UPath

from trainer.errors import TrainingError
from trainer.files import PathLike, files_under, read_json, sha256_of
from trainer.models.locate import Location
from trainer.runs.statement import FILE_NAME, Charge, Statement, read_statement, total_cost

# In config.json, where it survives a save by transformers that leaves privacy.json behind.
LINEAGE_MARK = "usertune_trained_on_user_data"

WHAT_IS_CHECKED = "The arithmetic and the files' hashes check out. That does not show that the training was honest."

# Another machine's FFT rounds differently, and a later accountant may be a little tighter.
_MAY_UNDERSTATE, _MAY_OVERSTATE = 1e-4, 1e-2


def verify(runs: Sequence[PathLike]) -> dict[str, Any]:
    """The runs' joint cost, assuming that their users overlap. A shared ancestor counts once."""
    charges: dict[str, Charge] = {}
    outputs: dict[str, str | None] = {}
    for run in runs:
        release = release_folder(run)
        statement, checked = checked_release(release)
        if not statement.guarantee:
            raise TrainingError(f"{release} has no guarantee. {' '.join(statement.why_no_guarantee)}")
        if any(outputs.setdefault(charge.id, charge.weights) != charge.weights for charge in statement.lineage):
            raise TrainingError(
                f"{release} and another of these are, or descend from, different releases of one run. Their noise "
                "cancels, so together they have no guarantee. Publish only one."
            )
        for charge in checked:
            first = charges.setdefault(charge.id, charge)
            if (first.mechanism, first.queries) != (charge.mechanism, charge.queries):
                raise TrainingError(f"{release}: charge {charge.id} differs from another run's copy of it.")
    cost = total_cost(list(charges.values()))
    if not cost.guarantee:
        raise TrainingError(f"Together the runs have no guarantee. {' '.join(cost.why_no_guarantee)}")
    counts = {"runs": len(runs), "charges": len(charges)}
    return cost.model_dump(exclude={"why_no_guarantee"}) | counts | {"checked": WHAT_IS_CHECKED}


def checked_release(release: UPath) -> tuple[Statement, list[Charge]]:
    """Whether or not it has a guarantee."""
    statement = read_statement(release)
    _check_files(release, statement, complete=True)
    return statement, _check_arithmetic(release, statement)


def release_folder(run: PathLike) -> UPath:
    """Takes a run, or its release wherever that was copied."""
    for folder in (UPath(run) / "release", UPath(run)):
        if (folder / FILE_NAME).is_file():
            return folder
    raise TrainingError(
        f"{run} has no release/{FILE_NAME}. Give a finished run; repeating its train command resumes it."
    )


def ancestry(base: Location) -> Statement | None:
    """What the starting model has already cost. One that usertune did not train counts as public."""
    if not (base.folder / FILE_NAME).is_file():
        if read_json(base.folder / "config.json").get(LINEAGE_MARK):
            raise TrainingError(
                f"{base.folder} was trained on users' data but has lost its {FILE_NAME}, so its cost is "
                "unknown. Start from the original release."
            )
        return None
    statement = read_statement(base.folder)
    # From the hub come only the files that training reads.
    _check_files(base.folder, statement, complete=base.hub_name is None)
    _check_arithmetic(base.folder, statement)
    return statement


def _check_files(release: UPath, statement: Statement, complete: bool) -> None:
    found = {name: file for name, file in files_under(release).items() if name != FILE_NAME}
    missing = sorted(set(statement.files) - set(found))
    if complete and missing:
        raise TrainingError(f"{release / missing[0]} is missing. Restore the release from a good copy.")
    for name, file in found.items():
        if name not in statement.files:
            if not any(part.startswith(".") for part in name.split("/")):
                raise TrainingError(f"{file} is not part of the release. Move it out.")
        elif sha256_of(file) != statement.files[name]:
            raise TrainingError(f"{file} has changed since its release. Restore it from a good copy.")


def _check_arithmetic(release: UPath, statement: Statement) -> list[Charge]:
    """The charges, each with the larger of its stated and its recomputed ε."""
    path, checked = release / FILE_NAME, []
    for charge in statement.charges:
        if (true := charge.recomputed_epsilon()) is not None and charge.epsilon is not None:
            if not true * (1 - _MAY_UNDERSTATE) <= charge.epsilon <= true * (1 + _MAY_OVERSTATE) + 1e-6:
                raise TrainingError(
                    f"{path} states ε = {charge.epsilon:.6g} for a charge that costs {true:.6g}. "
                    "Do not rely on this release."
                )
            charge = charge.model_copy(update={"epsilon": max(true, charge.epsilon)})
        checked.append(charge)
    if len({charge.id for charge in checked}) < len(checked):
        raise TrainingError(f"{path} gives two charges the same id. Do not rely on this release.")
    cost = total_cost(statement.charges)
    implications = cost.model_dump(exclude={"why_no_guarantee"}) | {"adjacency": cost.neighbours}
    for name, implied in implications.items():
        stated = getattr(statement, name)
        close = isinstance(stated, float) and isinstance(implied, float) and math.isclose(stated, implied)
        if not close and stated != implied:
            raise TrainingError(
                f"{path} states {name} = {stated}, but its charges give {implied}. Do not rely on this release."
            )
    return checked
