"""What a run tells its operator: the plan, a progress bar and a log of each step. All of it is private."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

from accounting import round_up
from trainer.hardware import devices, hosts
from trainer.privacy.gradients import Tally
from trainer.runs.statement import total_cost
from trainer.training.job import Job

log = logging.getLogger("usertune")

_SECONDS_BETWEEN_LOGGED_BARS = 15
_CLIPPING = {"flat": "", "per_layer": " for each layer", "adaptive": " at first"}
_EARLIER_CHARGES = {"planning": "its planning", "training": "the runs that it starts from"}


def announce(job: Job, first_step: int) -> None:
    plan, network, step = job.plan, job.network, job.step
    config, mechanism, cost = job.config, plan.charge.mechanism, plan.cost
    privacy = config.privacy
    trained, total = network.count(network.trainable_names), network.count(network.base_names)
    people = {"user": f"{plan.users:,} users ({plan.charge.unit})", "example": "no users", None: "a public corpus"}
    lines = {
        "devices": devices.describe(job.mesh),
        "execution": f"{config.execution.dtype}, microbatch size {step.microbatch_size}"
        + (", rematerialised" if step.remat else ""),
        "model": f"{config.model.name or 'from scratch'}, {total:,} parameters; "
        f"{trained:,} trained ({config.tuning.method})",
        "data": f"{people[total_cost([plan.charge]).level]}, {plan.examples:,} examples",
        "steps": f"{config.training.steps:,}" + (f", resuming after {first_step:,}" if first_step else ""),
    }
    if mechanism:
        members = f"{cost.level}s" if mechanism.method == "uls" else "examples"
        lines["sampling"] = (
            f"{mechanism.method.upper()}, rate {mechanism.rate:.4g}: about {mechanism.divisor:,} {members} a "
            f"step, group size {mechanism.group_size}"
            + ("" if privacy.selection == "random" else f", chosen by {privacy.selection}")
        )
        noises = " then ".join(f"{segment.noise_multiplier:.4g}" for segment in mechanism.segments())
        lines["noise"] = f"σ = {noises}, clip norm {privacy.clip_norm:g}{_CLIPPING[privacy.clipping]}"
    if cost.epsilon is not None and cost.delta is not None:
        kinds = {charge.kind for charge in plan.charges[:-1]}
        others = "".join(f", with {name}" for kind, name in _EARLIER_CHARGES.items() if kind in kinds)
        lines["privacy"] = f"ε = {round_up(cost.epsilon):g}, δ = {round_up(cost.delta):g}{others}"
        lines["privacy"] += ", for single examples and not for users" if cost.level == "example" else ""
    if not cost.guarantee:
        lines["guarantee"] = f"none. {' '.join(cost.why_no_guarantee)}"
    log.info("Plan\n%s", "\n".join(f"  {name:<10} {line}" for name, line in lines.items()))


class StepLog:
    def __init__(self, first_step: int, steps: int) -> None:
        self._records: list[dict[str, Any]] = []
        self._clock = time.monotonic()
        self._warned = False
        self._bar = tqdm(
            initial=first_step,
            total=steps,
            unit="step",
            desc="Training",
            disable=not (log.isEnabledFor(logging.INFO) and hosts.is_leader()),
            mininterval=0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS,
            miniters=1,
        )

    def add(self, step: int, tally: Tally, waited: float, clip_norm: float | None) -> None:
        seconds, self._clock = time.monotonic() - self._clock, time.monotonic()
        units, tokens = int(tally.units), int(tally.tokens)
        loss, norm = (float(total) / units if units else None for total in (tally.loss, tally.norm))
        counts = {"units": units, "clipped": int(tally.clipped), "non_finite": int(tally.non_finite)}
        timing = {"tokens": tokens, "seconds": seconds, "seconds_waiting": waited}
        self._records.append(
            {"step": step, "loss": loss, "mean_norm": norm, "clip_norm": clip_norm, **counts, **timing}
        )
        if tally.non_finite and not self._warned:
            self._warned = True
            log.warning("Warning: some gradients are not finite, and count as zero. Try a lower learning rate.")
        shown_loss = "" if loss is None else f", loss {loss:.3f}"
        self._bar.set_postfix_str(f"{tokens / seconds:,.0f} tokens/s{shown_loss}", refresh=False)
        self._bar.update()

    def take(self) -> list[dict[str, Any]]:
        """The records since the last call."""
        records, self._records = self._records, []
        return records

    def close(self) -> None:
        self._bar.close()
