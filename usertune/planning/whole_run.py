"""Plans a whole run from its ε and its compute: the model, the sizes, the noise, the optimizer and the score.

Every choice follows from the user's settings, a recipe, the starting model, the device's speed on generated text, and a
noisy census that is charged. Exact facts about the data go only into what is shown, such as the time and the risk,
which decides nothing. A plan without privacy uses exact facts, and is marked as having done so.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.config import Config, PlanningConfig
from trainer.config_file import ConfigSource, check_settings, planning_in, read_settings
from trainer.data.usability import evenly_spaced
from trainer.ledger.balance import Amount
from trainer.privacy.charges import Charge
from trainer.privacy.secret import Secret
from trainer.runs.mistakes import data_warnings, delta_warnings
from trainer.survey.census import SHARE_PER_QUESTION, ensure_census, row_lengths
from trainer.survey.history import Census, SurveyHistory
from trainer.survey.reserving import PlanOwner
from usertune.planning import duration, planned_risk, target_risk
from usertune.planning.advice import INHERITED_COST_WARNING, few_users_warnings
from usertune.planning.choices import choose_sizes, complete_settings
from usertune.planning.draft import Draft, make_draft, with_balanced_scales
from usertune.planning.options import RunBudget
from usertune.planning.plan_file import PlanFile
from usertune.planning.room import check_room, room_warnings

log = logging.getLogger("usertune")

_USERS_SAMPLED_FOR_ESTIMATE = 512
# A run that will take more than this many times its --minutes gets a warning.
_MOST_OVERRUN = 1.25


def plan_whole_run(
    budget: RunBudget,
    source: ConfigSource,
    overrides: Sequence[str],
    out: str,
    overwrite: bool = False,
    again: bool = False,
    dry_run: bool = False,
    experiment: bool = False,
    trains_next: bool = False,
) -> dict[str, Any]:
    """Writes a config to `out` in which a recipe fills in all that `source` and `overrides` leave open.

    It first says how long the run will take, and warns of what may spoil it. A `dry_run` ends there, at no cost.
    If the caller `trains_next`, a run that would pass its ledger's cap is refused here, and otherwise gets a warning.
    """
    plan_file, given = PlanFile(out), read_settings(source, overrides)
    history = plan_file.load_history(overwrite).with_charges(planning_in(source)).with_charges(planning_in(given))
    draft = make_draft(budget, given)
    result: dict[str, Any] = {"epsilon": draft.epsilon, "delta": draft.delta, "level": draft.config.privacy.level}
    ledger_warnings = []
    if draft.is_private and draft.config.privacy.seed is None:
        request = draft.dataset, Amount(draft.epsilon, draft.delta), history.spent, draft.start.charges
        if trains_next:
            check_room(*request, experiment)
        else:
            ledger_warnings = room_warnings(*request)
    result |= _outlook(draft)
    result["warnings"] += ledger_warnings
    result["estimated_risk"] = _check_and_estimate_risk(draft, history, again)
    if dry_run:
        return result

    draft = with_balanced_scales(draft)
    if draft.settings.get("tuning", {}).get("scales"):
        # The release publishes the scales, so a run that uses them must carry the cost of the model they came from.
        history = history.with_charges(PlanningConfig(after=draft.start.private_charge_ids))
    if draft.is_private:
        padding = draft.speed.padded if budget.minutes else None
        seed = draft.config.privacy.seed
        owner = PlanOwner(str(plan_file.path), experiment)
        history = ensure_census(
            history, draft.dataset, draft.setup.task, padding, draft.nominal_epsilon, seed, again, owner
        )
        # The charge is stored before anything that depends on the answers is written or shown, even in an error.
        history = plan_file.save_history(history)
        assert history.census
        census = history.census
    else:
        # The sizes may then be exact counts, which a private run that is later made from this plan must disclose.
        history = history.with_charges(PlanningConfig(uncharged=("data",)))
        census = _exact_census(draft)
    sizes, scoring = choose_sizes(draft, census)
    settings = complete_settings(draft, census.users, sizes, scoring, history.spent)
    config = check_settings(settings, Config)
    plan_file.write_config(settings, history)
    return result | {
        "epsilon": config.privacy.epsilon or draft.epsilon,
        "risk": planned_risk.stated_risk(
            lambda: planned_risk.charges_of_plan(config, draft.dataset, draft.start.charges)
        ),
        "target": settings["privacy"]["target"] if budget.target else None,
        "config": str(plan_file.path),
        "method": config.privacy.method,
        "planning_epsilon": history.spent.epsilon,
        "users": census.users,
        "gradients": sizes.gradients,
        "evaluated_examples": scoring.evaluated_examples,
        "settings": {section: values for section, values in settings.items() if section != "data"},
    }


def _outlook(draft: Draft) -> dict[str, Any]:
    """Logs and returns how long the run will take, and the warnings about it. They rest on exact facts."""
    users, minutes = draft.dataset.split("train").users, _estimate_seconds(draft) / 60
    warnings = data_warnings(draft.dataset, draft.start.location.reference, proxies=())
    if draft.is_private:
        warnings += delta_warnings(draft.delta, users)
        warnings += few_users_warnings(users, draft.nominal_epsilon, draft.delta, draft.config.privacy.level)
        warnings += [INHERITED_COST_WARNING] if draft.start.private_charge_ids else []
    if (untuned := draft.untuned_setting) and not draft.given("training", "learning_rate"):
        warnings.append(
            f"The recipe was not tuned for {untuned}, so its learning rate is a guess. "
            "Set training.learning_rate if you know a good one."
        )
    if draft.budget.minutes and minutes > _MOST_OVERRUN * draft.budget.minutes:
        warnings.append(
            f"With these settings the run cannot end in {draft.budget.minutes:g} minutes on this machine. "
            "Give more --minutes, or a smaller model."
        )
    shown = f"{minutes / 60:.1f} hours" if minutes >= 120 else f"{minutes:.{int(minutes < 10)}f} minutes"
    log.info("The run will take about %s in all on this machine. It has spent no privacy yet.", shown)
    for warning in warnings:
        log.warning("Warning: %s", warning)
    return {"estimated_minutes": round(minutes, 2), "warnings": warnings}


def _check_and_estimate_risk(draft: Draft, history: SurveyHistory, again: bool) -> dict[str, float] | None:
    """Refuses a target risk that leaves no room for the run. Logs and returns the plan's likely risk.

    The refusal follows from public numbers alone, and the estimate from exact facts.
    """
    if not draft.is_private:
        return None
    known = None if again else history.census
    questions = (known is None) + bool(draft.budget.minutes and not (known and known.lengths_subject))
    cost = questions * SHARE_PER_QUESTION * draft.nominal_epsilon
    spent = planned_risk.after_spending(history.spent, cost, draft.dataset)
    target_risk.room_for_run(draft.budget, draft.start.charges, spent.epsilon, draft.delta)

    def likely_charges() -> list[Charge]:
        census = _exact_census(draft)
        settings = complete_settings(draft, census.users, *choose_sizes(draft, census), spent)
        return planned_risk.charges_of_plan(check_settings(settings, Config), draft.dataset, draft.start.charges)

    return planned_risk.estimated_risk(likely_charges, draft.config.privacy.level)


def _estimate_seconds(draft: Draft) -> float:
    census, dataset = _exact_census(draft), draft.dataset
    sizes, scoring = choose_sizes(draft, census)
    evaluated_examples = min(scoring.evaluated_examples, dataset.split("validation").examples)
    examples_per_user = float(np.minimum(dataset.split("train").examples_per_user, sizes.group_size).mean())
    scoring = scoring._replace(evaluated_examples=evaluated_examples)
    return duration.seconds_for(draft.speed, sizes, examples_per_user, census.mean_row_length or 0, scoring)


def _exact_census(draft: Draft) -> Census:
    """Returns the census with no noise. No choice of a private plan may follow from it."""
    split = draft.dataset.split("train")
    users = evenly_spaced(split.users, _USERS_SAMPLED_FOR_ESTIMATE)
    lengths = row_lengths(split, users, draft.setup.task, draft.speed.padded, Secret.from_seed(0))
    return Census(fingerprint=draft.dataset.fingerprint, users=split.users, mean_row_length=float(lengths.mean()))
