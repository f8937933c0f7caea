"""`usertune spent`: what a run has cost up to its last checkpoint."""

from typing import Any

from accounting import composed_epsilon
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.privacy.charges import total_cost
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
    if charge.mechanism and charge.delta and not has_diverged:
        epsilon = composed_epsilon(charge.mechanism.segments(steps_done), charge.delta) if steps_done else 0.0
        charge = charge.model_copy(update={"epsilon": epsilon})
    cost = total_cost([*spec.charges[:-1], charge])
    return cost.model_dump() | {
        "steps_done": steps_done,
        "steps": steps,
        "final_epsilon": spec.cost.epsilon,
        "diverged": has_diverged,
    }
