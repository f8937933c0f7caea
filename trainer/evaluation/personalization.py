"""`usertune personalize`: how much a release gains from a little tuning on one user's own text.

For each held-out user it tunes the release, without privacy, on half of that user's examples, and scores it on the
other half. No tuned model is stored, and the scores are not private.
"""

import itertools
import logging
import math
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from trainer.config import CoreConfig, ExecutionConfig, MeshConfig
from trainer.config_file import check_settings
from trainer.data.feed import Batch
from trainer.data.usability import evenly_spaced
from trainer.errors import TrainingError
from trainer.evaluation.held_out import HeldOut, open_held_out
from trainer.files import PathLike
from trainer.inference.scoring import Scorer, mean_loss
from trainer.models.encoded import EncodedExample
from trainer.privacy.sampling import shuffled_examples
from trainer.privacy.secret import Secret
from trainer.step.averaging import PlainMean
from trainer.training.loop import Loop
from trainer.training.setup import set_up

log = logging.getLogger("usertune")

# It divides each user's examples in two. It is public, so that two runs are scored on the same halves.
_PUBLIC_SEED = Secret.from_seed(0)
_DEFAULT_LEARNING_RATES = {"lora": 2e-3, "full": 2e-5}
# One user has few examples, so small shapes on one device waste the least.
_EXECUTION = ExecutionConfig(mesh=MeshConfig(data=1), microbatch_size=2, buckets=2)


class PersonalizationOptions(NamedTuple):
    """The flags of `usertune personalize`."""

    users: int
    examples_per_user: int
    steps: int
    learning_rate: float | None
    tuning: str


class _Halves(NamedTuple):
    """One user's examples: those to tune on, and those to score."""

    tuning: list[EncodedExample]
    scoring: list[EncodedExample]


def personalize(path: PathLike, split: str, data: PathLike | None, options: PersonalizationOptions) -> dict[str, Any]:
    """Returns the users' losses before and after tuning, and stores them with the run."""
    options = _checked_with_defaults(options)
    held_out = open_held_out(path, split, data)
    eligible = np.flatnonzero(held_out.split.examples_per_user >= 2)
    chosen = eligible[evenly_spaced(len(eligible), options.users or len(eligible))].tolist()
    all_halves = (_halves_of(held_out, user, options.examples_per_user) for user in chosen)
    users = [halves for halves in all_halves if halves.tuning]
    if not users:
        raise TrainingError(f"No user in the {split} split has two examples. Choose another --split or --data.")
    before, after = np.transpose(_losses_before_and_after(held_out, users, options))
    if not np.isfinite(after).all():
        raise TrainingError("Tuning diverged for some users. Lower --learning-rate.")
    change = after - before
    result = {
        "loss_before": float(before.mean()),
        "loss_after": float(after.mean()),
        "before": _summarise(before),
        "after": _summarise(after),
        "change": _summarise(change),
        "share_improved": float(np.mean(change < 0)),
        "split": split,
        "users": len(users),
        "eligible_users": len(eligible),
    }
    held_out.save("personalization", result | {"options": options._asdict()})
    return result


def _checked_with_defaults(options: PersonalizationOptions) -> PersonalizationOptions:
    if options.users < 0 or options.examples_per_user < 2 or options.steps < 1:
        raise TrainingError("--users starts at 0 (all of them), --examples-per-user at 2, and --steps at 1.")
    rate = options.learning_rate
    if options.tuning not in _DEFAULT_LEARNING_RATES or (rate is not None and not 0 < rate < math.inf):
        raise TrainingError("Give a --learning-rate above 0, and lora or full for --tuning.")
    return options._replace(learning_rate=rate or _DEFAULT_LEARNING_RATES[options.tuning])


def _halves_of(held_out: HeldOut, user: int, max_examples: int) -> _Halves:
    numbers = shuffled_examples(held_out.split, user, _PUBLIC_SEED, "halves")[:max_examples].tolist()
    examples = held_out.task.first_windows(held_out.split.stream_user(user, numbers))
    middle = len(examples) // 2
    return _Halves(examples[:middle], examples[middle:])


def _losses_before_and_after(
    held_out: HeldOut, users: list[_Halves], options: PersonalizationOptions
) -> list[tuple[float, float]]:
    """Returns each user's loss per token. Every user starts from the release, and each step takes their whole half."""
    setup = set_up(_tuning_config(held_out.spec.config, options), held_out.release)
    # Halves differ in size, and Adam ignores the scale of a gradient, so the sum is not divided.
    loop = Loop(setup, setup.make_step(PlainMean(divisor=1), fit_memory=False))
    scorer = Scorer(setup.network, setup.task.length)

    def loss_on(examples: list[EncodedExample]) -> float:
        return mean_loss(list(scorer(loop.weights, examples)))

    losses = []
    for user in tqdm(users, "Personalizing", unit="user", disable=not log.isEnabledFor(logging.INFO), mininterval=5):
        loop.restart()
        before = loss_on(user.scoring)
        batch = Batch([(example,) for example in user.tuning])
        for _ in loop.run(itertools.repeat(batch), _PUBLIC_SEED, range(options.steps)):
            pass
        losses.append((before, loss_on(user.scoring)))
    return losses


def _tuning_config(run_config: CoreConfig, options: PersonalizationOptions) -> CoreConfig:
    """Returns the run's model and task, with the tuning that the options ask for."""
    settings = {
        "data": run_config.data,
        "model": run_config.model,
        "task": run_config.task,
        "tuning": {"method": options.tuning},
        "training": {"steps": options.steps, "learning_rate": options.learning_rate},
        "execution": _EXECUTION,
    }
    return check_settings(settings, CoreConfig)


def _summarise(values: np.ndarray) -> dict[str, float | None]:
    """Returns the mean and the spread of the users' values. A single user gives no deviation."""
    deviation = float(values.std(ddof=1)) if len(values) > 1 else None
    p10, median, p90 = np.quantile(values, [0.1, 0.5, 0.9]).tolist()
    return {
        "mean": float(values.mean()),
        "deviation": deviation,
        "standard_error": None if deviation is None else deviation / math.sqrt(len(values)),
        "p10": p10,
        "median": median,
        "p90": p90,
    }
