"""What a report shows. The public facts come from `release/` alone, and nothing private is opened for them."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accounting import Mechanism, round_up
from pipelines.dataset import DataError, open_dataset
from trainer.audit.results import read_audit_results
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.privacy.charges import cost_after
from trainer.run_paths import HeldOutResult
from trainer.runs.metrics import StepMetrics, read_metrics
from trainer.runs.run_folder import RunFolder
from trainer.runs.statement import Statement
from trainer.runs.verification import check_release, release_folder

_POINTS_ON_A_CURVE = 25
# The false positive rate at which a report explains the guarantee in plain words.
FALSE_POSITIVE_RATE = 0.01
# e^ε overflows a float not far above this.
_MAX_EXPONENT = 700


@dataclasses.dataclass
class ReportedModel:
    """What a report knows about one release."""

    label: str
    statement: Statement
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
    def mechanism(self) -> Mechanism | None:
        """The mechanism of the run's own training, or None if that was not private."""
        return self.statement.charges[-1].mechanism

    @property
    def max_true_positive_rate(self) -> float:
        """How often, at most, any test finds a user who was trained on, if its false positives are as rare as stated.

        (ε, δ)-privacy bounds it twice: through the chance of a yes, and through the chance of a no.
        """
        odds = math.exp(min(self.statement.epsilon or 0.0, _MAX_EXPONENT))
        delta = self.statement.delta or 0.0
        bound_on_yes = odds * FALSE_POSITIVE_RATE + delta
        bound_on_no = 1 - (1 - delta - FALSE_POSITIVE_RATE) / odds
        return min(1.0, bound_on_yes, bound_on_no)

    def epsilon_by_step(self) -> dict[int, float]:
        """Returns the ε spent after some of the steps. At step 0 it is what planning and the starting model cost."""
        assert self.mechanism
        # The points lie closer together at the start, where the curve bends most.
        shares = np.linspace(0, 1, _POINTS_ON_A_CURVE) ** 1.5
        steps = sorted({math.ceil(self.mechanism.steps * share) for share in shares})
        return {step: cost_after(self.statement.charges, step).epsilon or 0.0 for step in steps}


def read_public_facts(paths: Sequence[PathLike]) -> list[ReportedModel]:
    """Returns a model for each run or release, after checking it as `verify` does. Equal labels are numbered."""
    statements = [check_release(release_folder(path))[0] for path in paths]
    labels = [_label_of(statement) for statement in statements]
    seen = collections.Counter[str]()
    models = []
    for label, statement in zip(labels, statements, strict=True):
        seen[label] += 1
        unique_label = f"{label} ({seen[label]})" if labels.count(label) > 1 else label
        models.append(ReportedModel(unique_label, statement))
    return models


def _label_of(statement: Statement) -> str:
    if statement.charges[-1].mechanism is None:
        saw_only_public_text = all(charge.kind == "public" for charge in statement.charges)
        return "Pretrained on public text" if saw_only_public_text else "Without privacy"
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
