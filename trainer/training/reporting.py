"""What a run tells its operator: a summary at the start, a progress bar and each step's figures. All are private."""

import logging
import sys
import time

from tqdm import tqdm

from accounting import Mechanism, round_up
from trainer.hardware import devices, hosts
from trainer.privacy.charges import level_of
from trainer.privacy.risk import describe_risk, risk_of
from trainer.runs.metrics import StepMetrics
from trainer.runs.spec import RunSpec
from trainer.training.job import Job
from trainer.training.loop import StepResult

log = logging.getLogger("usertune")

_SECONDS_BETWEEN_BARS_IN_A_LOG = 15
_CLIP_NORM_SUFFIXES = {"flat": "", "per_layer": " for each layer", "adaptive": " at first"}
_EARLIER_CHARGES = {
    "planning": "its planning",
    "score": "a private score",
    "training": "the runs that it starts from",
    "sweep": "a whole sweep",
}


def announce(job: Job, steps_done: int) -> None:
    """Logs what the job is about to do, and what it will cost."""
    config, network, step, spec = job.config, job.network, job.step, job.spec
    trained, total = network.count(network.trainable_names), network.count(network.base_names)
    remat = ", rematerialised" if step.remat else ""
    resuming = f", resuming after {steps_done:,}" if steps_done else ""
    lines = {
        "devices": devices.describe_mesh(step.mesh),
        "execution": f"{config.execution.dtype}, microbatch size {step.microbatch_size}{remat}",
        "model": f"{config.model.name or 'from scratch'}, {total:,} parameters; "
        f"{trained:,} trained ({config.tuning.method})",
        "data": f"{_describe_users(spec)}, {spec.examples:,} examples",
        "steps": f"{config.training.steps:,}{resuming}",
    }
    if spec.charge.mechanism:
        lines |= _describe_mechanism(spec, spec.charge.mechanism)
    lines |= _describe_cost(spec)
    log.info("Plan\n%s", "\n".join(f"  {name:<10} {line}" for name, line in lines.items()))


def _describe_users(spec: RunSpec) -> str:
    level = level_of(spec.charge.unit)
    if level == "user":
        return f"{spec.users:,} users ({spec.charge.unit})"
    return "no users" if level == "example" else "a public corpus"


def _describe_mechanism(spec: RunSpec, mechanism: Mechanism) -> dict[str, str]:
    privacy = spec.config.privacy
    # In example-level data, each "user" is a single example.
    unit_name = "example" if spec.cost.level == "example" else mechanism.method.unit_name
    selection = "" if privacy.selection == "random" else f", chosen by {privacy.selection}"
    noises = " then ".join(f"{segment.noise_multiplier:.4g}" for segment in mechanism.segments())
    bands = f" in {mechanism.bands} bands" if mechanism.band_coefficients else ""
    return {
        "sampling": f"{mechanism.method.upper()}, rate {mechanism.rate:.4g}: about {mechanism.divisor:,} "
        f"{unit_name}s a step, group size {mechanism.group_size}{selection}",
        "noise": f"σ = {noises}{bands}, clip norm {privacy.clip_norm:g}{_CLIP_NORM_SUFFIXES[privacy.clipping]}",
    }


def _describe_cost(spec: RunSpec) -> dict[str, str]:
    cost, lines = spec.cost, {}
    if cost.epsilon is not None and cost.delta is not None:
        earlier_kinds = {charge.kind for charge in spec.charges[:-1]}
        includes = "".join(f", with {name}" for kind, name in _EARLIER_CHARGES.items() if kind in earlier_kinds)
        caveat = ", for single examples and not for users" if cost.level == "example" else ""
        lines["privacy"] = f"ε = {round_up(cost.epsilon):g}, δ = {round_up(cost.delta):g}{includes}{caveat}"
    if risk := risk_of(spec.charges):
        lines["risk"] = describe_risk(risk, cost.level)
    if not cost.guarantee:
        lines["guarantee"] = f"none. {' '.join(cost.why_no_guarantee)}"
    return lines


class StepLog:
    """Shows the progress bar, and collects each step's figures until a checkpoint takes them."""

    def __init__(self, steps_done: int, steps: int, is_private: bool) -> None:
        self._is_private = is_private
        self._metrics: list[StepMetrics] = []
        self._last_step_ended = time.monotonic()
        self._has_warned = False
        self._bar = tqdm(
            initial=steps_done,
            total=steps,
            unit="step",
            desc="Training",
            disable=not (log.isEnabledFor(logging.INFO) and hosts.is_leader()),
            mininterval=0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_BARS_IN_A_LOG,
            miniters=1,
        )

    def add(self, result: StepResult) -> None:
        """Notes a step that has just ended."""
        now = time.monotonic()
        seconds = now - self._last_step_ended
        self._last_step_ended = now
        statistics = result.statistics
        units, tokens = int(statistics.units), int(statistics.tokens)
        loss = float(statistics.loss) / units if units else None
        self._metrics.append(
            {
                "step": result.number + 1,
                "loss": loss,
                "mean_norm": float(statistics.norm) / units if units else None,
                "clip_norm": result.clip_norm if self._is_private else None,
                "units": units,
                "clipped": int(statistics.clipped),
                "non_finite": int(statistics.non_finite),
                "tokens": tokens,
                "seconds": seconds,
                "seconds_waiting": result.seconds_waiting,
            }
        )
        if statistics.non_finite and not self._has_warned:
            self._has_warned = True
            log.warning("Warning: some gradients are not finite, and count as zero. Try a lower learning rate.")
        shown_loss = "" if loss is None else f", loss {loss:.3f}"
        self._bar.set_postfix_str(f"{tokens / seconds:,.0f} tokens/s{shown_loss}", refresh=False)
        self._bar.update()

    def add_validation_loss(self, loss: float | None) -> None:
        """Notes the validation loss after the last step. The time that it took counts toward no step."""
        self._metrics[-1]["validation_loss"] = loss
        self._last_step_ended = time.monotonic()
        shown = "not finite" if loss is None else f"{loss:.4f}"
        log.info("The validation loss after step %d is %s.", self._metrics[-1]["step"], shown)

    def take_metrics(self) -> list[StepMetrics]:
        """Returns the figures of the steps since the last call."""
        metrics, self._metrics = self._metrics, []
        return metrics

    def close(self) -> None:
        """Ends the progress bar."""
        self._bar.close()
