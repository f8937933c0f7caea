"""Opens and checks all that a run needs. It writes nothing."""

from dataclasses import dataclass

from jax.sharding import Mesh

from pipelines.dataset import Dataset, open_dataset
from trainer.config import Config
from trainer.data.tasks import Text, task_for
from trainer.errors import TrainingError
from trainer.hardware import devices
from trainer.models.network import Network
from trainer.models.starting import starting_point
from trainer.models.storage import Model
from trainer.runs.spec import Plan, check_same_settings, make_plan
from trainer.runs.verification import ancestry
from trainer.step import memory
from trainer.step.step import Step


@dataclass(frozen=True)
class Job:
    """One attempt at a run. Its config may differ from the plan's in `execution`."""

    config: Config
    plan: Plan
    dataset: Dataset
    base: Model
    task: Text
    network: Network
    mesh: Mesh
    step: Step


def open_job(config: Config, plan: Plan | None, fit_memory: bool = True) -> Job:
    mesh = devices.make_mesh(config.execution.mesh)
    dataset = open_dataset(config.data)
    if plan:
        check_same_settings(plan, config, dataset.fingerprint)
    revision = plan.base.revision if plan else None
    base, location = starting_point(config, revision)
    network, task = Network(base.architecture, config.tuning), task_for(config, base.tokenizer)
    if plan is None:
        ancestor = ancestry(location) if config.model.name else None
        plan = make_plan(config, dataset, base, location, ancestor)
        task.check(dataset.split("train"), config.data)
    elif base.digest() != plan.base.digest:
        raise TrainingError(
            f"{location.reference} is not the model that this run began with. Restore it, or train into a new --out."
        )
    step = (memory.fitted_step if fit_memory else Step)(network, mesh, config, plan.charge.mechanism)
    return Job(config, plan, dataset, base, task, network, mesh, step)
