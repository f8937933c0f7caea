"""Plans for a target risk in place of ε.

Guarantee: two pairs of ε and δ are fixed from public numbers before a survey, and the finished run meets both whatever
the survey answers. Bounds that were chosen from its noisy answers would be random, and so would not be bounds.

- The *ceiling* is an ordinary (ε, δ). A risk alone would allow no noise at all, if few enough users are sampled.
- The *room* is a pair with a small ε and a large δ that implies the target, since the risk is at most exp(ε) · α + δ.

The noise is the least that meets both. It is written into the plan as the ε from which training will calibrate it.

Let ε₀ be the ε of one noised sum over all the users that has the target risk: 3.1 for 5%. Planning spends its usual
share of ε₀, and the ceiling is 3 ε₀. The room for 5% is about (1.1, 0.02). The stated risk ends a little under the
target, or well under it where the ceiling decides.
"""

import math
import statistics
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context
from typing import Any

import numpy as np

import accounting
from accounting import SamplingMethod
from accounting.planner import Guarantee, noise_for_both
from accounting.risk import GRID_SPACING, curve_of_point, sum_of_curves
from trainer.config import Config, RiskTarget
from trainer.errors import TrainingError
from trainer.privacy.calibration import SCORE_SHARE_OF_DELTA, training_epsilon
from trainer.privacy.charges import Charge
from trainer.privacy.risk import USUAL_FALSE_ACCUSATIONS, as_percent, privacy_curve
from usertune.planning.options import DEFAULT_DELTA_OF_PRIVATE_PLAN, PrivacyBudget

# The ceiling, as a multiple of `gaussian_epsilon`. Runs that sample under 1% of their users in a step come near it.
_CEILING_FACTOR = 3
# Below this share of false accusations, a privacy curve does not reach far enough to be tight.
_MIN_FALSE_ACCUSATIONS = 1e-6
# The least target, as a multiple of the false accusations, that leaves room for a survey and a run.
_MIN_RISK_RATIO = 1.15
# What a score on the training users takes of the room.
_SCORE_SHARE_OF_ROOM = 0.1
# The most ε that a score on other users takes, as a share of training's.
_SCORE_SHARE_APART = 0.9
# Training calibrates σ from ε to within 0.1%. This much less ε keeps it above the σ that was found here.
_CALIBRATION_MARGIN = 1e-3


def privacy_options(
    epsilon: float | None, risk: float | str | None, false_accusations: float | str | None
) -> dict[str, Any]:
    """Returns the fields of a `PrivacyBudget` for these flags, all but δ. With a target risk, ε is the ceiling."""
    if (epsilon is None) == (risk is None):
        raise TrainingError("Cannot plan: give either --epsilon or --risk, as in --epsilon 8 or --risk 5%.")
    if risk is None:
        if false_accusations is not None:
            raise TrainingError("Cannot plan: --false-accusations goes with --risk. Leave it out, or give --risk.")
        return {"epsilon": epsilon}
    risk = _as_share("risk", risk)
    rate = USUAL_FALSE_ACCUSATIONS if false_accusations is None else _as_share("false-accusations", false_accusations)
    if rate < _MIN_FALSE_ACCUSATIONS:
        raise TrainingError(f"--false-accusations is {rate:g}: give at least {_MIN_FALSE_ACCUSATIONS:g}.")
    if risk <= rate:
        raise TrainingError(
            f"--risk is {as_percent(risk)}, which no model can meet: by guessing alone, an attacker who wrongly "
            f"accuses {as_percent(rate)} of people detects as many. Raise --risk, or lower --false-accusations."
        )
    if risk < _MIN_RISK_RATIO * rate:
        raise TrainingError(
            f"--risk is {as_percent(risk)}, too near the {as_percent(rate)} that guessing alone detects. "
            f"Raise --risk above {as_percent(_MIN_RISK_RATIO * rate)}, or lower --false-accusations."
        )
    ceiling = float(f"{_CEILING_FACTOR * gaussian_epsilon(risk, rate):.2g}")
    return {"risk": risk, "false_accusations": rate, "epsilon": ceiling}


def gaussian_epsilon(risk: float, false_accusations: float) -> float:
    """Returns the ε, to two digits, of one noised sum over all the users that has this risk."""
    quantile = statistics.NormalDist().inv_cdf
    noise = 1 / (quantile(risk) - quantile(false_accusations))
    delta = DEFAULT_DELTA_OF_PRIVATE_PLAN
    return _round_down(accounting.epsilon(method="uls", rate=1, steps=1, noise_multiplier=noise, delta=delta), 2)


def nominal_epsilon(budget: PrivacyBudget, total: float) -> float:
    """Returns the ε of which planning takes its share, given the plan's `total`. That is less than a ceiling."""
    return min(total, gaussian_epsilon(*budget.target)) if budget.target else total


def room_for_run(budget: PrivacyBudget, inherited: Sequence[Charge], planning: float, delta: float) -> Guarantee | None:
    """Returns a pair within which training and its score keep the release at its target risk, if there is a target.

    `inherited` is what the starting model has cost, `planning` is the ε of planning, and `delta` is the run's own.
    What those leave of the target goes half to the factor exp(ε) and half to δ, which suits all kinds of run.
    """
    if budget.target is None:
        return None
    risk, rate = budget.target
    start = privacy_curve(inherited) if any(charge.kind != "public" for charge in inherited) else curve_of_point(0, 0)
    if start is None or any(charge.fixed_seed and charge.kind != "public" for charge in inherited):
        raise TrainingError(
            "The starting model was trained on users' data without privacy, or with a fixed seed, so no run from it "
            "can meet --risk. Start from another model."
        )
    start = sum_of_curves([start])  # On the grid, where the release's own curve will add to it.

    def room_after(planning: float) -> Guarantee | None:
        from_factor = np.exp(start.epsilons + planning) * rate
        best = int(np.argmin(from_factor + start.deltas))
        left = risk - from_factor[best] - start.deltas[best]
        epsilon = _down_to_grid(math.log1p(max(left, 0) / 2 / from_factor[best]))
        # The score and training may each need a step of the grid.
        if epsilon < 2 * GRID_SPACING:
            return None
        return Guarantee(epsilon, float(left - from_factor[best] * math.expm1(epsilon)))

    target = f"--risk is {as_percent(risk)} at {as_percent(rate)} false accusations"
    if room_after(0) is None and start.detection(rate) > rate:
        raise TrainingError(
            f"{target}, and the starting model alone lets an attacker detect {as_percent(start.detection(rate))}. "
            "That leaves nothing for this run. Raise --risk, or start from another model."
        )
    room = room_after(planning)
    if room is None:
        remedy = "Raise --risk" + (", or spend less on planning" if room_after(0) else "")
        raise TrainingError(
            f"{target}, and even without training an attacker could detect "
            f"{as_percent(start.shifted(planning).detection(rate))}. That leaves too little for a run. {remedy}."
        )
    if delta > _SCORE_SHARE_OF_ROOM * room.delta:
        raise TrainingError(
            f"{target}, which is too little for δ = {delta:g}. "
            f"Give a δ of {_round_down(_SCORE_SHARE_OF_ROOM * room.delta, 1):g} or less."
        )
    return room


def check_suits_a_target(privacy: dict[str, Any]) -> None:
    """Refuses those of the user's `privacy` settings with which a plan could not keep to a target risk."""
    remedy = "Leave it out, or give --epsilon in place of --risk."
    if privacy.get("method") == "none":
        raise TrainingError(f"`privacy.method: none` trains without privacy, and can meet no --risk. {remedy}")
    if privacy.get("noise_multiplier") or privacy.get("population_factor", 1) != 1:
        key = "noise_multiplier" if privacy.get("noise_multiplier") else "population_factor"
        raise TrainingError(f"`privacy.{key}` sets the noise, and so does --risk. {remedy}")
    group_size = privacy.get("group_size") or 1
    samples_examples = any(each.unit_name == "example" for each in SamplingMethod if each == privacy.get("method"))
    if samples_examples and (group_size == "median" or (group_size != 1 and not privacy.get("population"))):
        raise TrainingError(
            "With this `privacy.group_size`, ELS would take its noise from an exact count of the data, which --risk "
            "may not use. Leave it out, or plan with --steps and --budget."
        )


def with_target_met(
    privacy: dict[str, Any], config: Config, budget: PrivacyBudget, room: Guarantee, adds_score: bool = False
) -> dict[str, Any]:
    """Returns the `privacy` section of a plan that spends its whole ceiling, with each ε lowered to fit the `room`.

    `config` is that plan, checked. With `adds_score`, its score falls on the training users. No data is read.
    """
    checked = config.privacy
    ceiling, delta, score = checked.epsilon, checked.delta, checked.score
    assert ceiling and delta and checked.sampling and checked.population and budget.target
    adds_score = adds_score and score is not None
    for_training = Guarantee(training_epsilon(checked, ceiling, adds_score), delta)
    score_delta, score_room = delta, room
    if adds_score:
        score_delta = delta * SCORE_SHARE_OF_DELTA
        for_training = for_training._replace(delta=math.nextafter(delta * (1 - SCORE_SHARE_OF_DELTA), 0))
        score_room = Guarantee(
            max(_down_to_grid(_SCORE_SHARE_OF_ROOM * room.epsilon), GRID_SPACING), _SCORE_SHARE_OF_ROOM * room.delta
        )
        room = Guarantee(room.epsilon - score_room.epsilon, room.delta - score_room.delta)
    run = {
        "method": checked.sampling,
        "rate": checked.expected_units / checked.population,
        "group_size": checked.group_size if isinstance(checked.group_size, int) else 1,
        "steps": config.training.steps,
        "noise_schedule": checked.noise_schedule or (),
        "bands": checked.bands,
    }
    training = _epsilon_within(run, for_training, room)
    lowered_by = for_training.epsilon - training
    if score:
        one_sum = {"method": "uls", "rate": score.rate, "steps": 1}
        score_epsilon = _epsilon_within(one_sum, Guarantee(score.epsilon, score_delta), score_room)
        if not adds_score:
            score_epsilon = min(score_epsilon, _SCORE_SHARE_APART * training)
        if score_epsilon < score.epsilon:
            score_epsilon = _round_down(score_epsilon, 2)
        lowered_by += score.epsilon - score_epsilon if adds_score else 0
        privacy = privacy | {"score": privacy["score"] | {"epsilon": score_epsilon}}
    # An ε that comes from an earlier plan for a target was itself chosen from noisy answers, below that plan's ceiling.
    max_epsilon = max(ceiling, checked.target.max_epsilon if checked.target else 0)
    risk, rate = budget.target
    target = RiskTarget(risk=risk, false_accusations=rate, max_epsilon=max_epsilon)
    epsilon = _round_down(ceiling - lowered_by, 4) if lowered_by else ceiling
    return privacy | {"epsilon": epsilon, "target": target.model_dump()}


def _epsilon_within(run: dict[str, Any], limit: Guarantee, room: Guarantee) -> float:
    """Returns the largest ε, at the δ of the `limit` and up to its ε, whose calibrated noise also fits the `room`."""
    noise = noise_for_both(run, limit, room)
    if noise == noise_for_both(run, limit, None):
        return limit.epsilon
    return (1 - _CALIBRATION_MARGIN) * accounting.epsilon(**run, noise_multiplier=noise, delta=limit.delta)


def _as_share(flag: str, value: float | str) -> float:
    """Returns 0.05 for 0.05, "0.05" or "5%"."""
    text = str(value).strip()
    try:
        share = float(f"{text.removesuffix('%').strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        share = math.nan
    if not 0 < share < 1:
        raise TrainingError(f"--{flag} is {text}: give a share above 0 and below 1, such as 0.05, or a percentage, 5%.")
    return share


def _down_to_grid(epsilon: float) -> float:
    return math.floor(epsilon / GRID_SPACING) * GRID_SPACING


def _round_down(value: float, digits: int) -> float:
    return float(Context(prec=digits, rounding=ROUND_FLOOR).create_decimal(repr(float(value))))
