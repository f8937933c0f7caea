"""The warnings that the reader of a plan should see before trusting it."""

from collections.abc import Iterator

from accounting import calibrate, default_delta, round_up
from accounting import epsilon as epsilon_of_run
from accounting.planner import FIRST_COHORT_SIZE, Choice, Facts
from trainer.config import Level
from trainer.survey.history import SurveyHistory
from usertune.planning.comparison import compare_methods
from usertune.planning.options import PlanOptions

# Even a run that saw every user at once would leave noise of σ / users in their mean gradient, whose norm is at most
# 1. Above this much, runs learnt little or nothing (see docs/results/quality.md).
_MOST_NOISE_IN_THE_MEAN = 0.005

INHERITED_COST_WARNING = "The model was already trained on users' data, and that cost comes on top of this ε."


def few_users_warnings(users: int, epsilon: float, delta: float, level: Level) -> list[str]:
    """Returns a warning if the noise that this ε needs would drown what so few users can teach."""
    noise = calibrate(method="uls", rate=1, steps=1, epsilon=epsilon, delta=delta)
    users_needed = noise / _MOST_NOISE_IN_THE_MEAN
    if users >= users_needed:
        return []
    epsilon_needed = epsilon_of_run(
        method="uls", rate=1, steps=1, noise_multiplier=users * _MOST_NOISE_IN_THE_MEAN, delta=delta
    )
    larger_epsilon = (
        f"an ε of {round_up(epsilon_needed, 1):g}" if epsilon_needed < 20 else "an ε too large to protect anyone"
    )
    return [
        f"{users:,} {level}s are too few for ε = {epsilon:g}: the noise that protects them will drown most of what "
        "they could teach, and the model may well get worse. At this ε it takes about "
        f"{round_up(users_needed, 1):,.0f} {level}s, and this many would need {larger_epsilon}. "
        "More text from the same people helps little."
    ]


def plan_warnings(
    history: SurveyHistory, options: PlanOptions, facts: Facts, chosen: Choice, population_factor: float
) -> Iterator[str]:
    """Yields each reason why the `chosen` settings may be poor, or their guarantee weaker than the ε suggests."""
    spent = history.spent
    if options.reading == "private" and history.survey and history.survey.doubts:
        yield (
            "There are too few users for private planning to be useful at this ε. These may be far off: "
            f"{', '.join(history.survey.doubts)}. Consider --proxy, --uncharged, or --again with a larger --share."
        )
    if options.delta and options.delta > default_delta(facts.users):
        yield f"δ is large for so many users. Consider --delta {default_delta(facts.users):.0e} or less."
    if options.reading == "counts":
        yield _unmeasured_gradients_warning(options, spent.epsilon_left(options.epsilon), population_factor)
    if spent.uncharged:
        yield "What was read or stated outside the budget is disclosed in the release's privacy.json."
    if any(charge.fixed_seed for charge in spent.charges):
        yield "A survey for this plan had a fixed seed, so no run of it has a guarantee."
    if spent.after:
        yield INHERITED_COST_WARNING
    if _group_size_is_limited_by_the_survey(chosen, facts, options):
        yield f"No group above {chosen.group_size} was measured, and a larger one might be better."
    if population_factor > 1:
        yield f"The noise is for {population_factor:g} times the users, so training's true ε is above the budget."


def _unmeasured_gradients_warning(options: PlanOptions, training_epsilon: float, population_factor: float) -> str:
    """Returns what a plan from counts alone assumes of the gradients, and the choice under the opposite assumption."""
    opposite_facts = options.facts_from_counts(identical_gradients=True)
    choice = compare_methods(opposite_facts, options, training_epsilon, population_factor).best
    return (
        "No gradient was measured: a user's gradients are taken to be independent, and the clip norm is left at "
        f"its default. Were they all alike, the choice would be {choice.method.upper()}, G = {choice.group_size}."
    )


def _group_size_is_limited_by_the_survey(chosen: Choice, facts: Facts, options: PlanOptions) -> bool:
    """Returns whether ULS took the largest group that was measured, though the compute allows one twice as large."""
    can_afford_double = 2 * chosen.group_size * FIRST_COHORT_SIZE <= options.budget
    return chosen.method.unit_name == "user" and chosen.group_size == max(facts.norms) and can_afford_double
