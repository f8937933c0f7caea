"""Makes sure that only one job at a time writes to a run's folder, or to a sweep's."""

import contextlib

from upath import UPath

from pipelines.dataset.claim import ConfirmClaim as ConfirmClaim
from pipelines.dataset.claim import hold_claim
from trainer.errors import TrainingError


def claim(private_folder: UPath) -> contextlib.AbstractContextManager[ConfirmClaim]:
    """Returns a context that holds the claim on a run. Entering it raises if another live job has the claim."""
    root = private_folder.parent
    return hold_claim(
        private_folder / "claim",
        if_taken=TrainingError(f"Another job is training {root}. Wait for it, or stop it first."),
        if_moved=TrainingError(
            f"{root} was moved or deleted during training, so this job stopped. "
            "If it was moved, resume it with its new place as --out."
        ),
    )
