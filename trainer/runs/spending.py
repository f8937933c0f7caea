"""What a run has cost up to its last checkpoint."""

from typing import Any

from accounting import composed_epsilon
from trainer.errors import TrainingError
from trainer.files import PathLike
from trainer.runs import checkpoints
from trainer.runs.run_folder import RunFolder
from trainer.runs.statement import total_cost


def spent(path: PathLike) -> dict[str, Any]:
    run = RunFolder(path)
    if (plan := run.read_plan()) is None:
        raise TrainingError(f"{path} is not a run. Give the --out of a train command.")
    own, steps = plan.charge, plan.config.training.steps
    done = steps if run.is_finished() else checkpoints.latest(run.checkpoints, own.id).step
    if own.mechanism and own.delta:
        so_far = composed_epsilon(own.mechanism.segments(done), own.delta) if done else 0.0
        own = own.model_copy(update={"epsilon": so_far})
    cost = total_cost([*plan.charges[:-1], own])
    return cost.model_dump() | {"steps_done": done, "steps": steps, "final_epsilon": plan.cost.epsilon}
