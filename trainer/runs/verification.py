"""Checks a release's arithmetic and its files' hashes. No check can show that its training was honest."""

import hashlib
import logging
import math
import shlex
from collections.abc import Sequence
from typing import Any

from upath import UPath

from pipelines.dataset.file_operations import is_file
from trainer.errors import TrainingError
from trainer.files import PathLike, as_path, files_under, sha256_of
from trainer.privacy.charges import Charge, total_cost
from trainer.privacy.risk import risk_of
from trainer.run_paths import ADAPTER_FOLDER, CARD_FILE, DESCRIPTION_FILE, STATEMENT_FILE, RunPaths
from trainer.runs.card_layout import as_released, owners_part_is_text
from trainer.runs.statement import Statement, read_statement

log = logging.getLogger("usertune")

_UNROUNDED_SCORE = (
    "is of a format before version 4. The last digits of its score can give away the exact number of held-out users "
    "who were scored, which its ε does not cover. Delete the release, and repeat its train command to write it anew."
)
WHAT_IS_CHECKED = "The arithmetic and the files' hashes check out. That does not show that the training was honest."

# How far a stated ε may lie from the recomputed one, as shares of it. Another machine's FFT rounds differently, and
# a later accountant may be a little tighter.
_MAX_UNDERSTATEMENT = 1e-4
_MAX_OVERSTATEMENT = 1e-2
# The files in which a release's owner has a say.
_CARD_FILES = (CARD_FILE, f"{ADAPTER_FOLDER}/{CARD_FILE}")
DESCRIPTION_FILES = (DESCRIPTION_FILE, f"{ADAPTER_FOLDER}/{DESCRIPTION_FILE}")


def verify(runs: Sequence[PathLike]) -> dict[str, Any]:
    """Returns the runs' joint cost, assuming that their users overlap. A shared ancestor counts once."""
    charges: dict[str, Charge] = {}
    weights_by_charge: dict[str, str | None] = {}
    for run in runs:
        release = release_folder(run)
        statement, checked_charges = check_release(release)
        if not statement.guarantee:
            raise TrainingError(f"{release} has no guarantee. {' '.join(statement.why_no_guarantee)}")
        if statement.score and statement.score.users is not None and not statement.has_owners_part:
            log.warning("Warning: %s %s", release / STATEMENT_FILE, _UNROUNDED_SCORE)
        for charge in statement.lineage:
            if weights_by_charge.setdefault(charge.id, charge.weights) != charge.weights:
                raise TrainingError(
                    f"{release} and another of these are, or descend from, different releases of one run. Their "
                    "noise cancels, so together they have no guarantee. Publish only one."
                )
        for charge in checked_charges:
            first_seen = charges.setdefault(charge.id, charge)
            if (first_seen.all_mechanisms, first_seen.queries) != (charge.all_mechanisms, charge.queries):
                raise TrainingError(f"{release}: charge {charge.id} differs from another run's copy of it.")
    cost = total_cost(list(charges.values()))
    if not cost.guarantee:
        raise TrainingError(f"Together the runs have no guarantee. {' '.join(cost.why_no_guarantee)}")
    counts = {"runs": len(runs), "charges": len(charges)}
    risk = {"risk": risk_of(list(charges.values()))}
    return cost.model_dump(exclude={"why_no_guarantee"}) | risk | counts | {"checked": WHAT_IS_CHECKED}


def check_release(release: UPath, complete: bool = True) -> tuple[Statement, list[Charge]]:
    """Checks one release, whether or not it has a guarantee. Unless it must be `complete`, files may be missing.

    Returns its statement, and its charges, each with the larger of its stated and its recomputed ε.
    """
    statement = read_statement(release)
    _check_files(release, statement, complete)
    path = release / STATEMENT_FILE
    charges = [_check_charge(path, charge) for charge in statement.charges]
    if len({charge.id for charge in charges}) < len(charges):
        raise TrainingError(f"{path} gives two charges the same id. Do not rely on this release.")
    _check_totals(path, statement)
    return statement, charges


def release_folder(run: PathLike) -> UPath:
    """Returns the release of a run, or the path itself if it is a release that was copied elsewhere."""
    for folder in (RunPaths(run).release, as_path(run)):
        if is_file(folder / STATEMENT_FILE):
            return folder
    raise TrainingError(
        f"{run} has no release/{STATEMENT_FILE}. Give a finished run; repeating its train command resumes it."
    )


def hash_as_released(release: UPath, statement: Statement, name: str) -> str:
    """Returns the hash that a statement lists for a file, which for a card leaves out its owner's part."""
    if statement.has_owners_part and name in _CARD_FILES:
        return hashlib.sha256(as_released((release / name).read_bytes())).hexdigest()
    return sha256_of(release / name)


def _check_files(release: UPath, statement: Statement, complete: bool) -> None:
    unlisted = (STATEMENT_FILE, *(DESCRIPTION_FILES if statement.has_owners_part else ()))
    found = files_under(release)
    missing = sorted(set(statement.files) - set(found))
    if complete and missing:
        raise TrainingError(f"{release / missing[0]} is missing. Restore the release from a good copy.")
    for name, file in found.items():
        is_hidden = any(part.startswith(".") for part in name.split("/"))
        if name not in statement.files and name not in unlisted and not is_hidden:
            raise TrainingError(f"{file} is not part of the release. Move it out.")
        if name in statement.files and hash_as_released(release, statement, name) != statement.files[name]:
            raise TrainingError(f"{file} has changed since its release. Restore it from a good copy.")
        if name in _CARD_FILES and not owners_part_is_text(file.read_bytes()):
            raise TrainingError(
                f"The owner's part of {file} is not indented plain text, so it could pass for part of the guarantee. "
                f"`usertune describe {shlex.quote(str(release))}` writes it again from {DESCRIPTION_FILE}."
            )


def _check_charge(path: UPath, charge: Charge) -> Charge:
    """Returns the charge with the larger of its stated and its recomputed ε, which must be close."""
    recomputed, stated = charge.recomputed_epsilon(), charge.epsilon
    if recomputed is None or stated is None:
        return charge
    if not recomputed * (1 - _MAX_UNDERSTATEMENT) <= stated <= recomputed * (1 + _MAX_OVERSTATEMENT) + 1e-6:
        raise TrainingError(
            f"{path} states ε = {stated:.6g} for a charge that costs {recomputed:.6g}. Do not rely on this release."
        )
    return charge.model_copy(update={"epsilon": max(recomputed, stated)})


def _check_totals(path: UPath, statement: Statement) -> None:
    """Refuses a statement whose headline figures do not follow from its charges."""
    cost = total_cost(statement.charges)
    implied_fields = cost.model_dump(exclude={"why_no_guarantee"}) | {"adjacency": cost.neighbours}
    for name, implied in implied_fields.items():
        stated = getattr(statement, name)
        is_close = isinstance(stated, float) and isinstance(implied, float) and math.isclose(stated, implied)
        if not is_close and stated != implied:
            raise TrainingError(
                f"{path} states {name} = {stated}, but its charges give {implied}. Do not rely on this release."
            )
