"""`usertune spent`: what a run has cost up to its last checkpoint."""

from typing import Any

from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.privacy.charges import cost_after
from trainer.privacy.risk import risk_of
from trainer.runs import checkpoints
from trainer.runs.run_folder import RunFolder


def spent(path: PathLike) -> dict[str, Any]:
    """Returns the cost of the saved steps, together with that of the run's planning and its ancestors."""
    run = RunFolder(path)
    spec = run.read_spec()
    if spec is None:
        raise TrainingError(f"{path} is not a run. Give the --out of a train command.")
    charge, steps = spec.charge, spec.config.training.steps
    steps_done = steps if run.is_finished() else checkpoints.latest(run.checkpoints, charge.id).step
    # When a diverged run stopped depends on its noised weights, so only the bound for all its steps holds.
    has_diverged = run.has_diverged()
    steps_spent = steps if has_diverged else steps_done
    return cost_after(spec.charges, steps_spent).model_dump() | {
        "risk": risk_of(spec.charges, steps_spent),
        "steps_done": steps_done,
        "steps": steps,
        "final_epsilon": spec.cost.epsilon,
        "diverged": has_diverged,
    }
