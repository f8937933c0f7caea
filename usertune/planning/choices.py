"""Chooses a run's sizes, noise, optimizer and score, from its draft and a census.

It reads no data. Of the dataset it uses only the settings that it was prepared with.
"""

import accounting
from accounting.planner import Guarantee
from pipelines.dataset import Dataset
from trainer.config import Config, PlanningConfig, sampling_of
from trainer.config_file import check_settings
from trainer.survey.history import Census
from usertune.planning import duration, recipes, target_risk
from usertune.planning.draft import Draft, merged
from usertune.planning.duration import Scoring
from usertune.planning.recipes import RunSizes, Settings

# The least and the most that is scored: examples for the verdict, and users for the private score.
_EVALUATED_EXAMPLES = (200, 2000)
_PRIVATELY_SCORED_USERS = (200, 500)
# Of --minutes: what each of those two may take, and the least that the steps get.
_SCORING_SHARE = 0.08
_MIN_TRAINING_SHARE = 0.2
# Under --minutes, more passes over the users than this are not worth their time.
_MAX_GRADIENTS_PER_USER = 64
# The private score's largest ε, and its largest share of the budget: on other users than training, and on the same.
_MAX_SCORE_EPSILON = 2.0
_SCORE_SHARE_APART = 0.9
_SCORE_SHARE_ON_TOP = 0.1


def choose_sizes(draft: Draft, census: Census) -> tuple[RunSizes, Scoring]:
    """Returns the steps, the cohort and the group size that fit the compute, and how much to score afterwards."""
    budget, speed = draft.budget, draft.speed
    steps = draft.given("training", "steps")
    cohort_size = draft.given("privacy", "cohort_size") or draft.given("privacy", "batch_size")
    group_size = draft.given("privacy", "group_size")
    # Only under ULS does the group size multiply the work, and a median is not known here.
    sampling = sampling_of(draft.given("privacy", "method", "uls"))
    if not (sampling and sampling.unit_name == "user") or group_size == "median":
        group_size = 1

    def sizes_for(gradients: float) -> RunSizes:
        return recipes.sizes_for(max(1, int(gradients)), census.users, steps, cohort_size, group_size)

    row_length = max(census.mean_row_length or 0, speed.row_lengths[0])
    scoring = _choose_scoring(draft, census.users, row_length)
    if budget.minutes is None:
        return sizes_for(budget.gradients or 1), scoring
    seconds = 60 * budget.minutes
    for_steps = max(seconds - duration.seconds_beside_steps(speed, row_length, scoring), _MIN_TRAINING_SHARE * seconds)
    per_gradient = row_length * speed.gradient_per_token
    overhead = sizes_for(for_steps / per_gradient).steps * speed.overhead_per_step
    gradients = max(for_steps - overhead, for_steps / 2) / per_gradient
    return sizes_for(min(gradients, _MAX_GRADIENTS_PER_USER * census.users)), scoring


def _choose_scoring(draft: Draft, users: int, row_length: float) -> Scoring:
    def affordable(limits: tuple[int, int], tokens_each: float) -> int:
        least, most = limits
        if draft.budget.minutes is None:
            return most
        count = _SCORING_SHARE * 60 * draft.budget.minutes / (tokens_each * draft.speed.scoring_per_token)
        return min(max(int(count), least), most)

    models = 1 if draft.setup.task.kind == "classification" else 2
    scored_users = affordable(_PRIVATELY_SCORED_USERS, models * duration.user_row_length(row_length))
    scored_users = min(scored_users, round(_users_in_score_split(draft.dataset, users))) if draft.is_private else 0
    return Scoring(affordable(_EVALUATED_EXAMPLES, 2 * row_length), scored_users, models)


def complete_settings(draft: Draft, users: int, sizes: RunSizes, scoring: Scoring, spent: PlanningConfig) -> Settings:
    """Returns the whole config, for about this many users and with what planning has `spent`."""
    room = target_risk.room_for_run(draft.budget, draft.start.charges, spent.epsilon, draft.delta)
    settings = _settings_for(draft, users, sizes, scoring, spent.epsilon_left(draft.epsilon), room)
    settings["privacy"]["planning"] = spent.model_dump(mode="json", exclude_defaults=True)
    if room:
        config, adds_score = check_settings(settings, Config), not draft.dataset.manifest.is_split_by_user
        settings["privacy"] = target_risk.with_target_met(settings["privacy"], config, draft.budget, room, adds_score)
    return settings


def _settings_for(
    draft: Draft, users: int, sizes: RunSizes, scoring: Scoring, epsilon_left: float, room: Guarantee | None
) -> Settings:
    """Returns the config of a run that has `epsilon_left` for training and the score."""
    if not draft.is_private:
        training = recipes.training_for(draft.recipe, sizes.steps, bands=1)
        return merged({"privacy": {"batch_size": sizes.cohort_size}, "training": training}, draft.settings)
    bands = draft.given("privacy", "bands", 1 if draft.given("privacy", "noise_schedule") else None)
    bands = bands or recipes.bands_for(sizes, users, epsilon_left, draft.delta, room)
    method = accounting.sampling_method(draft.given("privacy", "method", "uls"))
    privacy: Settings = {
        "method": method.value,
        "epsilon": None if draft.given("privacy", "noise_multiplier") else draft.epsilon,
        "delta": draft.delta,
        method.size_key: sizes.cohort_size,
        "group_size": sizes.group_size,
        "bands": bands,
        "clip_norm": draft.recipe.clip_norm,
        "score": _score_settings(draft.dataset, users, scoring, epsilon_left),
    }
    # The census counts users, which are ELS's units too only if each keeps one example.
    if method.unit_name == "user" or draft.given("privacy", "group_size", 1) == 1:
        privacy["population"] = max(users, bands * sizes.cohort_size)
    training = recipes.training_for(draft.recipe, sizes.steps, min(bands, sizes.steps))
    return merged({"privacy": privacy, "training": training}, draft.settings)


def _score_settings(dataset: Dataset, users: int, scoring: Scoring, epsilon_left: float) -> Settings:
    share = _SCORE_SHARE_APART if dataset.manifest.is_split_by_user else _SCORE_SHARE_ON_TOP
    epsilon = min(_MAX_SCORE_EPSILON, share * epsilon_left)
    rate = min(1, max(1, scoring.privately_scored_users) / max(1, _users_in_score_split(dataset, users)))
    return {
        "epsilon": float(f"{epsilon:.2g}"),
        "split": _score_split(dataset),
        "rate": float(f"{rate:.2g}"),
        "examples_per_user": 1,
    }


def _score_split(dataset: Dataset) -> str:
    """Returns the split for the private score: test, which the verdict leaves unseen, unless the settings make none."""
    settings = dataset.manifest.job.settings
    return "test" if settings.get("test_share") or settings.get("test_from") else "validation"


def _users_in_score_split(dataset: Dataset, training_users: int) -> float:
    """Returns about how many users the private score's split has. Where splits share users, that is a guess."""
    settings = dataset.manifest.job.settings
    if not dataset.manifest.is_split_by_user:
        return training_users / 4
    training_share = 1 - settings["validation_share"] - settings["test_share"]
    return training_users * settings[f"{_score_split(dataset)}_share"] / training_share
