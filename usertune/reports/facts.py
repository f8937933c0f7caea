"""What a report shows. The public facts come from `release/` alone, and nothing private is opened for them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accounting import Mechanism, round_up
from accounting.risk import PrivacyCurve
from pipelines.dataset import DataError, open_dataset
from trainer.audit.results import read_audit_results
from trainer.description import Description
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.models.locate import ADAPTER_WEIGHTS, WEIGHTS
from trainer.privacy.charges import Charge, cost_after
from trainer.privacy.risk import privacy_curve
from trainer.run_paths import HeldOutResult
from trainer.runs.description_file import read_description
from trainer.runs.metrics import StepMetrics, read_metrics
from trainer.runs.run_folder import RunFolder
from trainer.runs.statement import Statement
from trainer.runs.verification import check_release, release_folder
from trainer.runs.wording.opening import provenance_of
from trainer.runs.wording.technical import DataUse, is_prepaid, uses_of
from usertune.reports.names import names_of

_POINTS_ON_A_CURVE = 25


@dataclasses.dataclass
class ReportedModel:
    """What a report knows about one release."""

    label: str
    statement: Statement
    description: Description
    # The other fields are private, and stay empty in a public report.
    folder: str | None = None
    metrics: list[StepMetrics] = dataclasses.field(default_factory=list)
    audits: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    evaluation: dict[str, Any] | None = None
    personalization: dict[str, Any] | None = None

    @property
    def method(self) -> str:
        """The run's `privacy.method`."""
        return self.statement.settings["privacy"]["method"]

    @property
    def model_charges(self) -> list[Charge]:
        """Its charges up to that of the model's own training. Votes on synthetic texts come after."""
        charges = self.statement.charges
        return charges[:-1] if charges[-1].kind == "votes" else charges

    @property
    def mechanism(self) -> Mechanism | None:
        """The mechanism of the run's own training, or None if that was not private."""
        return self.model_charges[-1].mechanism

    @functools.cached_property
    def curve(self) -> PrivacyCurve | None:
        """What an attacker can detect, or None if there is no guarantee."""
        return privacy_curve(self.statement.charges) if self.statement.guarantee else None

    @property
    def uses(self) -> list[DataUse]:
        """Its charges, in words."""
        return uses_of(self.statement.charges)

    @property
    def is_prepaid(self) -> bool:
        """Whether a sweep paid for its training beforehand."""
        return is_prepaid(self.model_charges)

    @property
    def provenance(self) -> dict[str, str]:
        """Its date and usertune's version, by title."""
        return provenance_of(self.statement)

    @property
    def weights_hash(self) -> str | None:
        """The SHA-256 of the released weights, or of the adapter if that is all."""
        return self.statement.files.get(WEIGHTS) or self.statement.files.get(ADAPTER_WEIGHTS)

    def epsilon_by_step(self) -> dict[int, float]:
        """Returns the ε spent after some of the steps. At step 0 it is what planning and the starting model cost."""
        assert self.mechanism
        # The points lie closer together at the start, where the curve bends most.
        shares = np.linspace(0, 1, _POINTS_ON_A_CURVE) ** 1.5
        steps = sorted({math.ceil(self.mechanism.steps * share) for share in shares})
        return {step: cost_after(self.statement.charges, step).epsilon or 0.0 for step in steps}


def read_public_facts(paths: Sequence[PathLike], public: bool = True) -> list[ReportedModel]:
    """Returns a model for each run or release, after checking it as `verify` does.

    Each is labelled with its folder's name, except a single one on a `public` page, which needs none.
    """
    releases = [release_folder(path) for path in paths]
    statements = [check_release(release)[0] for release in releases]
    is_unnamed = public and len(paths) == 1
    labels = ["This model"] if is_unnamed else names_of(paths, [_summary_of(one) for one in statements], public)
    return [
        ReportedModel(label, statement, read_description(release, statement))
        for label, statement, release in zip(labels, statements, releases, strict=True)
    ]


def _summary_of(statement: Statement) -> str:
    if statement.charges[-1].mechanism is None:
        saw_only_public_text = all(charge.kind == "public" for charge in statement.charges)
        return "pretrained on public text" if saw_only_public_text else "without privacy"
    method = statement.settings["privacy"]["method"].upper()
    if not statement.guarantee or statement.epsilon is None:
        return f"{method}, no guarantee"
    return f"{method}, ε = {round_up(statement.epsilon):g}"


def add_private_facts(model: ReportedModel, path: PathLike) -> None:
    """Fills in the model's private fields from the run's `private/` folder."""
    run = RunFolder(path)
    spec = run.read_spec()
    if spec is None:
        raise TrainingError(f"{path} has no private/ folder. Give the whole run, or pass --public.")
    run.check_own_release(spec)

    def read_scores(kind: HeldOutResult) -> dict[str, Any] | None:
        """Returns the scores on the run's own dataset: on its test split if that was scored, or else on validation."""
        on_test = run.read_held_out(kind, "test", spec.fingerprint)
        return on_test if on_test else run.read_held_out(kind, "validation", spec.fingerprint)

    model.folder = str(path)
    model.metrics = read_metrics(run)
    model.audits = read_audit_results(run)
    model.evaluation = read_scores("evaluation")
    model.personalization = read_scores("personalization")


def examples_per_user(path: PathLike) -> np.ndarray | None:
    """Returns how many examples each of a run's training users has, or None if its dataset has no users or is gone."""
    spec = RunFolder(path).read_spec()
    assert spec
    try:
        dataset = open_dataset(spec.data)
    except (DataError, OSError):
        return None
    has_users = dataset.fingerprint == spec.fingerprint and not dataset.public and not dataset.example_level
    return dataset.split("train").examples_per_user if has_users else None
