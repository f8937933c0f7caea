"""Tunes a release on half of each held-out user's examples, without privacy, and scores it on the other half.

Every user starts from the release. No tuned model is stored, and the scores are not private.
"""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from trainer.config import Config, MeshConfig
from trainer.config_file import load_config
from trainer.data.tasks import spread
from trainer.errors import TrainingError
from trainer.evaluation.held_out import HeldOut, open_held_out
from trainer.files import PathLike
from trainer.hardware import devices
from trainer.inference.scoring import Scorer, mean_loss
from trainer.models.network import Network
from trainer.privacy.sampling import shuffled_examples
from trainer.privacy.secret import Secret
from trainer.step.step import Step

log = logging.getLogger("usertune")

# Public, so that two runs are scored on the same halves.
_HALVES = Secret.from_seed(0)
_USUAL_RATES = {"lora": 2e-3, "full": 2e-5}


class Options(NamedTuple):
    users: int
    examples_per_user: int
    steps: int
    learning_rate: float | None
    tuning: str


class _User(NamedTuple):
    tuning: list[np.ndarray]
    scoring: list[np.ndarray]


def personalize(path: PathLike, split: str, data: PathLike | None, options: Options) -> dict[str, Any]:
    options = _checked(options)
    held_out = open_held_out(path, split, data)
    eligible = np.flatnonzero(held_out.split.examples_per_user >= 2)
    chosen = eligible[spread(len(eligible), options.users or len(eligible))].tolist()
    users = [halves for user in chosen if (halves := _halves(held_out, user, options.examples_per_user)).tuning]
    if not users:
        raise TrainingError(f"No user in the {split} split has two examples. Choose another --split or --data.")
    before, after = np.transpose(_losses(held_out, users, options))
    if not np.isfinite(after).all():
        raise TrainingError("Tuning diverged for some users. Lower --learning-rate.")
    change = after - before
    result = {
        "loss_before": float(before.mean()),
        "loss_after": float(after.mean()),
        "before": _spread_of(before),
        "after": _spread_of(after),
        "change": _spread_of(change),
        "share_improved": float(np.mean(change < 0)),
        "split": split,
        "users": len(users),
        "eligible_users": len(eligible),
    }
    held_out.keep("personalization", result | {"options": options._asdict()})
    return result


def _checked(options: Options) -> Options:
    if options.users < 0 or options.examples_per_user < 2 or options.steps < 1:
        raise TrainingError("--users starts at 0 (all of them), --examples-per-user at 2, and --steps at 1.")
    rate = _USUAL_RATES.get(options.tuning) if options.learning_rate is None else options.learning_rate
    if options.tuning not in _USUAL_RATES or not 0 < (rate or 0) < math.inf:
        raise TrainingError("Give a --learning-rate above 0, and lora or full for --tuning.")
    return options._replace(learning_rate=rate)


def _halves(held_out: HeldOut, user: int, most: int) -> _User:
    numbers = shuffled_examples(held_out.split, user, _HALVES, "halves")[:most].tolist()
    encoded = held_out.task.encode(held_out.split.read([(user, number) for number in numbers]))
    examples = [held_out.task.window(tokens) for tokens in encoded if len(tokens)]
    return _User(examples[: len(examples) // 2], examples[len(examples) // 2 :])


def _losses(held_out: HeldOut, users: list[_User], options: Options) -> list[tuple[float, float]]:
    """Each user's loss per token, before and after."""
    config, release = _tuning_config(held_out.plan.config, options), held_out.release
    network = Network(release.architecture, config.tuning)
    step = Step(network, devices.make_mesh(MeshConfig(data=1)), config, None)
    scorer = Scorer(network, held_out.task.length)
    weights = release.weights | network.initial(network.added_names, 0)
    frozen, losses = step.frozen(weights), []
    for user in tqdm(users, "Personalizing", unit="user", disable=not log.isEnabledFor(logging.INFO), mininterval=5):
        state = step.first_state(weights)
        before = mean_loss(list(scorer(frozen | state.weights, user.scoring)))
        for number in range(options.steps):
            state, _ = step(state, frozen, [(example,) for example in user.tuning], _HALVES, number)
        losses.append((before, mean_loss(list(scorer(frozen | state.weights, user.scoring)))))
    return losses


def _tuning_config(run: Config, options: Options) -> Config:
    """A step takes all of a user's half. Adam makes the divisor immaterial, and a small one keeps the shapes small."""
    settings = run.model_dump(include={"data", "model", "task"}) | {
        "tuning": {"method": options.tuning},
        "privacy": {"method": "none", "batch_size": 1},
        "training": {"steps": options.steps, "learning_rate": options.learning_rate},
        "execution": {"microbatch_size": 2, "buckets": 2},
    }
    return load_config(settings)


def _spread_of(values: np.ndarray) -> dict[str, float | None]:
    deviation = float(values.std(ddof=1)) if len(values) > 1 else None
    p10, median, p90 = np.quantile(values, [0.1, 0.5, 0.9]).tolist()
    error = None if deviation is None else deviation / math.sqrt(len(values))
    return {
        "mean": float(values.mean()),
        "deviation": deviation,
        "standard_error": error,
        "p10": p10,
        "median": median,
        "p90": p90,
    }
