"""Reads the `sweep` section of a config, and turns it into grid points and a config for each run."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError

from accounting import MAX_JOINT_RUNS, SamplingMethod
from trainer.config import MODEL_PATH_KEYS, Config, CoreConfig, Count, Positive, PrivacyMethod, Section, sampling_of
from trainer.config_file import ConfigSource, check_settings, load_config, planning_in, read_settings
from trainer.errors import TrainingError
from usertune.sweeps.grid_point import GridPoint

_AxisValue = TypeVar("_AxisValue")
# The values to try for one hyperparameter.
Axis = Annotated[list[_AxisValue], Field(min_length=1, max_length=100)]
GroupSize = Count | Literal["median"]

_PRIVACY_KEYS_SET_BY_THE_GRID = (
    "method",
    "epsilon",
    "noise_multiplier",
    "cohort_size",
    "batch_size",
    "group_size",
    "clip_norm",
)
# Unless the config sets it, a private score gets this share of a run's ε, up to this much.
_SCORE_SHARE = 1 / 8
_MAX_SCORE_EPSILON = 2.0


class SweepConfig(Section):
    """The `sweep` section of a config. docs/how-to/sweep.md describes each key."""

    methods: Axis[PrivacyMethod] = ["els", "uls"]  # noqa: RUF012
    epsilons: Axis[Positive] | None = None
    # In place of `epsilons`, the ε of the whole sweep.
    total_epsilon: Positive | None = None
    # Whether the best point is chosen by exact validation losses, or by private scores, which are charged.
    choose: Literal["exact", "private"] = "exact"
    # Compute budgets: how many examples' gradients one step may take.
    budgets: Axis[Count]
    # Each of these is one list for all the methods, or a list for each.
    group_sizes: Axis[GroupSize] | dict[PrivacyMethod, Axis[GroupSize]] | None = None
    learning_rates: Axis[Positive] | dict[PrivacyMethod, Axis[Positive]] | None = None
    clip_norms: Axis[Positive] | dict[PrivacyMethod, Axis[Positive]] | None = None
    # How many runs a grid point gets, and whether all the points get them or only the chosen ones.
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    repeat: Literal["all", "chosen"] = "all"
    # The most examples to score in a split. 0 takes them all.
    max_examples: Annotated[int, Field(ge=0)] = 2000
    # What else to do with the first run of each chosen point.
    then: tuple[Literal["audit", "personalize"], ...] = ()

    @property
    def is_closed(self) -> bool:
        """Whether the sweep's whole cost is fixed when it begins, so that no run may be added later."""
        return self.total_epsilon is not None or self.choose == "private"


class SweepGrid:
    """The points that a sweep's config asks for, each checked to give a valid config. It reads no data.

    An axis that is left out takes its one value from the rest of the config.
    """

    def __init__(self, source: ConfigSource, overrides: Sequence[str]) -> None:
        self._settings = read_settings(source, overrides, [f"sweep.{key}" for key in SweepConfig.model_fields])
        self.sweep_config = _check_sweep_section(self._settings.pop("sweep", {}))
        for section in ("privacy", "training"):
            if not isinstance(self._settings.setdefault(section, {}), dict):
                raise TrainingError("`privacy` and `training` each map keys to settings.")
        # `source` is read again without the overrides, so that none of them can remove what a plan has cost.
        self.planning = planning_in(source).merged_with(planning_in(self._settings))
        self._privacy = self._settings["privacy"] | {"planning": self.planning.model_dump()}

        without_privacy = {key: value for key, value in self._settings.items() if key != "privacy"}
        self.core_config = check_settings(without_privacy, CoreConfig)
        self._check_choice_and_total()
        if self.core_config.execution.hosts:
            raise TrainingError("A sweep runs on one host, with all of its devices. Remove `execution.hosts`.")

        # A grid may be huge, so no more of it is listed than it takes to pass the limit. Duplicates count once.
        self.points = list(dict.fromkeys(itertools.islice(self._generate_points(), MAX_JOINT_RUNS + 1)))
        if self.run_count > MAX_JOINT_RUNS:
            raise TrainingError(f"A sweep takes at most {MAX_JOINT_RUNS:,} runs. Shorten the lists under `sweep`.")
        for point in self.points:
            self.config_for(point, repeat=1)

    def with_run_epsilon(self, epsilon: float) -> "SweepGrid":
        """Returns the grid with this ε for each private run. Until then, those of a sweep with a total have it all."""
        grid = copy.copy(self)
        grid.points = [point._replace(epsilon=epsilon) if point.sampling else point for point in self.points]
        return grid

    @property
    def repeats_before_choice(self) -> int:
        """How many times every point runs before the best ones are chosen."""
        return self.sweep_config.repeats if self.sweep_config.repeat == "all" else 1

    @property
    def run_count(self) -> int:
        """The number of runs in the sweep, repeats included, if a point is chosen in every category."""
        return len(self._budget_of_each_run())

    def outline(self) -> dict[str, Any]:
        """Returns the result of a dry run: the number of runs, the points, and the most tokens to train on."""
        gradients_per_step = sum(self._budget_of_each_run())
        config = self.core_config
        return {
            "runs": self.run_count,
            "settings": [point._asdict() for point in self.points],
            "most_tokens": gradients_per_step * config.training.steps * config.model.sequence_length,
        }

    def fixed_settings(self) -> dict[str, Any]:
        """Returns, by section, the settings that may not change when the sweep is resumed.

        They leave out the paths of the data and the model, which the caller compares by their hashes.
        """
        config = self.core_config
        return {
            "model": config.model.model_dump(exclude=MODEL_PATH_KEYS),
            "task": config.task.model_dump(mode="json"),
            "tuning": config.tuning.model_dump(),
            "privacy": self._privacy_outside_the_grid(),
            "training": config.training.model_dump(exclude={"learning_rate"}),
            "release": config.release.model_dump(),
            "sweep": self.sweep_config.model_dump(include={"max_examples", "repeat"})
            | self._settings_of_a_closed_sweep(),
        }

    def config_for(self, point: GridPoint, repeat: int) -> Config:
        """Returns the config of one run. Repeats count from 1, and each has its own initial values and noise."""
        training = self._settings["training"] | {
            "learning_rate": point.learning_rate,
            "init_seed": self.core_config.training.init_seed + repeat - 1,
        }
        return load_config(self._settings | {"privacy": self._privacy_for(point, repeat), "training": training})

    def _check_choice_and_total(self) -> None:
        sweep, score = self.sweep_config, self._privacy.get("score") or {}
        if sweep.total_epsilon and sweep.epsilons:
            raise TrainingError("`sweep.total_epsilon` sets the ε of each run, so set `sweep.epsilons=null`.")
        if sweep.is_closed and self.repeats_before_choice < sweep.repeats:
            raise TrainingError(
                "With `sweep.total_epsilon` or `sweep.choose: private`, all runs are fixed before the first begins. "
                "Set `sweep.repeat=all`."
            )
        if sweep.choose == "exact" and score:
            raise TrainingError(
                "A sweep takes private scores only with `sweep.choose: private`. Set that, or remove `privacy.score`."
            )
        if sweep.choose == "private" and "none" in sweep.methods:
            raise TrainingError("A run without privacy has no private score. Take `none` out of `sweep.methods`.")
        if not isinstance(score, dict) or score.get("split", "validation") != "validation":
            raise TrainingError("A sweep chooses on the validation split. Set `privacy.score.split=validation`.")

    def _settings_of_a_closed_sweep(self) -> dict[str, Any]:
        sweep = self.sweep_config
        if not sweep.is_closed:
            return {}
        points = [point._replace(epsilon=None) if sweep.total_epsilon else point for point in self.points]
        return sweep.model_dump(include={"total_epsilon", "choose", "repeats"}) | {"grid": points}

    def _budget_of_each_run(self) -> list[int]:
        """Returns a compute budget for every run. Whichever point of a category is chosen, its budget is the same."""
        repeats_after_choice = self.sweep_config.repeats - self.repeats_before_choice
        categories = {point.category for point in self.points}
        before_choice = [point.budget for point in self.points] * self.repeats_before_choice
        after_choice = [category.budget for category in categories] * repeats_after_choice
        return before_choice + after_choice

    def _privacy_outside_the_grid(self) -> dict[str, Any]:
        return {key: value for key, value in self._privacy.items() if key not in _PRIVACY_KEYS_SET_BY_THE_GRID}

    def _privacy_for(self, point: GridPoint, repeat: int) -> dict[str, Any]:
        """Returns the `privacy` section of one run."""
        if point.sampling is None:
            return {"batch_size": point.expected_units, "method": point.method}
        privacy: dict[str, Any] = self._privacy_outside_the_grid()
        privacy |= {
            point.sampling.size_key: point.expected_units,
            "epsilon": point.epsilon,
            "group_size": point.group_size,
            "clip_norm": point.clip_norm,
            "method": point.method,
        }
        if self.sweep_config.choose == "private" and point.epsilon:
            default_epsilon = min(_MAX_SCORE_EPSILON, _SCORE_SHARE * self.planning.epsilon_left(point.epsilon))
            privacy["score"] = {"epsilon": default_epsilon, "split": "validation"} | (privacy.get("score") or {})
        if not self._stated_population_applies(point.sampling, point.group_size):
            privacy.pop("population", None)
        if isinstance(privacy.get("seed"), int):
            privacy["seed"] += repeat - 1
        return privacy

    def _stated_population_applies(self, sampling: SamplingMethod, group_size: int | str | None) -> bool:
        """Returns whether the config's `privacy.population` counts the units that such a run samples from.

        It was stated for the config's own method, or for ULS if that names none. Under ULS it counts users. Under ELS
        it counts the examples that are kept, which depends on the group size.
        """
        same_method = sampling == self._privacy.get("method", SamplingMethod.ULS)
        same_pool = sampling.unit_name == "user" or group_size == self._privacy.get("group_size")
        return same_method and same_pool

    def _generate_points(self) -> Iterator[GridPoint]:
        for method in self.sweep_config.methods:
            default_learning_rate = self.core_config.training.learning_rate
            learning_rates = _values_to_try(self.sweep_config.learning_rates, method, default_learning_rate)
            sampling = sampling_of(method)
            if sampling is None:
                for budget, learning_rate in itertools.product(self.sweep_config.budgets, learning_rates):
                    yield GridPoint(method, None, budget, None, learning_rate, None)
            else:
                yield from self._generate_private_points(method, sampling, learning_rates)

    def _generate_private_points(
        self, method: PrivacyMethod, sampling: SamplingMethod, learning_rates: Sequence[float]
    ) -> Iterator[GridPoint]:
        sweep = self.sweep_config
        default_epsilon = sweep.total_epsilon or self._privacy.get("epsilon")
        if not (sweep.epsilons or default_epsilon):
            raise TrainingError("Give `sweep.epsilons`, such as [1, 4, 16], or `sweep.total_epsilon`.")
        for epsilon, budget, group_size, learning_rate, clip_norm in itertools.product(
            _values_to_try(sweep.epsilons, method, default_epsilon),
            sweep.budgets,
            _values_to_try(sweep.group_sizes, method, self._default_group_size(sampling)),
            learning_rates,
            _values_to_try(sweep.clip_norms, method, self._privacy.get("clip_norm", 1.0)),
        ):
            if sampling.unit_name == "user":
                _check_group_size_divides_budget(group_size, budget)
            yield GridPoint(method, _as_float(epsilon), budget, group_size, learning_rate, _as_float(clip_norm))

    def _default_group_size(self, sampling: SamplingMethod) -> Any:
        """Returns the config's group size, unchecked, if it is for this method. Otherwise it returns the method's."""
        if sampling == self._privacy.get("method") and self._privacy.get("group_size"):
            return self._privacy["group_size"]
        return sampling.default_group_size


def _values_to_try(
    axis: list[Any] | dict[PrivacyMethod, list[Any]] | None, method: PrivacyMethod, default: Any
) -> list[Any]:
    """Returns the values that an axis lists for a method, or just the `default` if it lists none."""
    values = axis.get(method) if isinstance(axis, dict) else axis
    return values if values else [default]


def _check_group_size_divides_budget(group_size: Any, budget: int) -> None:
    """Refuses a ULS group size with which no whole number of users makes up the compute budget."""
    if not isinstance(group_size, int) or group_size < 1 or budget % group_size != 0:
        raise TrainingError(
            f"ULS cannot spend a budget of {budget:,} gradients in groups of {group_size}. "
            "Give it `sweep.group_sizes` that divide every budget."
        )


def _as_float(value: Any) -> float:
    """Returns an ε or a clip norm as a float. One that comes from `privacy` has not been checked before."""
    if not isinstance(value, int | float):
        raise TrainingError(f"`privacy.epsilon` and `privacy.clip_norm` are numbers, and {value!r} is not.")
    return float(value)


def _check_sweep_section(section: Any) -> SweepConfig:
    """Returns the `sweep` section as a checked object, or raises an error that names the key at fault."""
    try:
        return SweepConfig.model_validate(section)
    except ValidationError as error:
        # A misspelt key may also show up as a missing one, so it is reported first.
        problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        key = f"sweep.{problem['loc'][0]}" if problem["loc"] else "sweep"
        if problem["type"] == "extra_forbidden":
            raise TrainingError(f"unknown key `{key}`. `sweep` takes {', '.join(SweepConfig.model_fields)}.") from None
        raise TrainingError(f"`{key}`: {problem['msg'].lower()}. configs/sweep.yaml is an example.") from None
