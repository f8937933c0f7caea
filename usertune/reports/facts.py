"""What a report shows. The public facts come from `release/` alone, and nothing private is opened for them."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from accounting import Mechanism, composed_epsilon, round_up
from pipelines.dataset import DataError, open_dataset
from trainer.audit.results import read_audit_results
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.privacy.charges import total_cost
from trainer.run_paths import HeldOutResult
from trainer.runs.metrics import StepMetrics, read_metrics
from trainer.runs.run_folder import RunFolder
from trainer.runs.statement import Statement
from trainer.runs.verification import check_release, release_folder

_POINTS_ON_A_CURVE = 25
FALSE_ALARMS = 0.01


@dataclasses.dataclass
class Model:
    label: str
    statement: Statement
    # The rest is private.
    folder: str | None = None
    records: list[StepMetrics] = dataclasses.field(default_factory=list)
    audits: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    evaluation: dict[str, Any] | None = None
    personalization: dict[str, Any] | None = None

    @property
    def method(self) -> str:
        return self.statement.settings["privacy"]["method"]

    @property
    def mechanism(self) -> Mechanism | None:
        return self.statement.charges[-1].mechanism

    @property
    def most_caught(self) -> float:
        """How often any test can find a user in the data, if it accuses them FALSE_ALARMS of the time without it."""
        odds, delta = math.exp(min(self.statement.epsilon or 0.0, 700)), self.statement.delta or 0.0
        return min(1.0, odds * FALSE_ALARMS + delta, 1 - (1 - delta - FALSE_ALARMS) / odds)

    def epsilon_by_step(self) -> dict[int, float]:
        """It starts at what the planning and the starting model cost."""
        *earlier, own = self.statement.charges
        assert own.mechanism and own.delta
        before = total_cost(earlier).epsilon or 0.0
        steps = {math.ceil(own.mechanism.steps * share**1.5) for share in np.linspace(0, 1, _POINTS_ON_A_CURVE)[1:]}
        return {0: before} | {
            step: before + composed_epsilon(own.mechanism.segments(step), own.delta) for step in sorted(steps)
        }


def released(paths: Sequence[PathLike]) -> list[Model]:
    """Each is checked as `verify` checks it, and named by its settings."""
    statements = [check_release(release_folder(path))[0] for path in paths]
    labels, seen = list(map(_label, statements)), collections.Counter[str]()
    models = []
    for label, statement in zip(labels, statements, strict=True):
        seen[label] += 1
        models.append(Model(f"{label} ({seen[label]})" if labels.count(label) > 1 else label, statement))
    return models


def _label(statement: Statement) -> str:
    method = statement.settings["privacy"]["method"]
    if statement.charges[-1].mechanism is None:
        return (
            "Pretrained on public text" if {one.kind for one in statement.charges} == {"public"} else "Without privacy"
        )
    if not statement.guarantee or statement.epsilon is None:
        return f"{method.upper()}, no guarantee"
    return f"{method.upper()}, ε = {round_up(statement.epsilon):g}"


def add_private_facts(model: Model, path: PathLike) -> None:
    run = RunFolder(path)
    if (spec := run.read_spec()) is None:
        raise TrainingError(f"{path} has no private/ folder. Give the whole run, or pass --public.")
    run.check_own_release(spec)

    def kept(what: HeldOutResult) -> dict[str, Any] | None:
        """Of the run's own dataset, on the test split if that was scored."""
        on_test = run.read_held_out(what, "test", spec.fingerprint)
        return on_test or run.read_held_out(what, "validation", spec.fingerprint)

    model.folder, model.records, model.audits = str(path), read_metrics(run), read_audit_results(run)
    model.evaluation, model.personalization = kept("evaluation"), kept("personalization")


def examples_per_user(path: PathLike) -> np.ndarray | None:
    """Of a run's training users, if its dataset has users and is still there."""
    spec = RunFolder(path).read_spec()
    assert spec
    try:
        dataset = open_dataset(spec.data)
    except (DataError, OSError):
        return None
    has_users = dataset.fingerprint == spec.fingerprint and not dataset.public and not dataset.example_level
    return dataset.split("train").examples_per_user if has_users else None
