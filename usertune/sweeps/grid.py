"""The `sweep` section of a config, and the runs that it asks for."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field, ValidationError

from accounting import MAX_JOINT_RUNS
from trainer.config import Config, Count, Positive, Section
from trainer.config_file import ConfigSource, load_config, planning_in, read_settings
from trainer.errors import TrainingError

Method = Literal["els", "uls", "none"]
Value = TypeVar("Value")
Some = Annotated[list[Value], Field(min_length=1, max_length=100)]
GroupSize = Count | Literal["median"]

_SET_BY_THE_GRID = ("method", "epsilon", "noise_multiplier", "cohort_size", "batch_size", "group_size", "clip_norm")


class Setting(NamedTuple):
    """A run without privacy has no ε, group size or clip norm."""

    method: Method
    epsilon: float | None
    budget: int
    group_size: int | str | None
    learning_rate: float
    clip_norm: float | None

    @property
    def contest(self) -> tuple[Method, float | None, int]:
        """The settings that share this compete for one place in the results."""
        return self.method, self.epsilon, self.budget

    @property
    def size(self) -> int:
        """The expected cohort or batch. A step's gradients come to the budget under every method."""
        return self.budget // int(self.group_size or 1) if self.method == "uls" else self.budget

    def name(self, repeat: int) -> str:
        titles = ("", "eps", "budget", "g", "lr", "clip", "repeat")
        values = (f"{value:.15g}" if isinstance(value, float) else value for value in (*self, repeat))
        return "-".join(f"{title}{value}" for title, value in zip(titles, values, strict=True) if value)


class Axes(Section):
    methods: Some[Method] = ["els", "uls"]  # noqa: RUF012
    epsilons: Some[Positive] | None = None
    budgets: Some[Count]
    group_sizes: Some[GroupSize] | dict[Method, Some[GroupSize]] | None = None
    learning_rates: Some[Positive] | dict[Method, Some[Positive]] | None = None
    clip_norms: Some[Positive] | dict[Method, Some[Positive]] | None = None
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    repeat: Literal["all", "chosen"] = "all"
    max_examples: Annotated[int, Field(ge=0)] = 2000
    then: tuple[Literal["audit", "personalize"], ...] = ()


class Grid:
    """An axis that is left out takes its one value from the rest of the config."""

    def __init__(self, source: ConfigSource, overrides: Sequence[str]) -> None:
        self._settings = read_settings(source, overrides, [f"sweep.{key}" for key in Axes.model_fields])
        self.axes = _axes(self._settings.pop("sweep", {}))
        if not all(isinstance(self._settings.setdefault(key, {}), dict) for key in ("privacy", "training")):
            raise TrainingError("`privacy` and `training` each map keys to settings.")
        planning = planning_in(source).joined(planning_in(self._settings))
        self._privacy = self._settings["privacy"] | {"planning": planning.model_dump()}
        # Checks the rest of the config, which need not name a method.
        self.plain = load_config(self._settings | {"privacy": {"method": "none", "batch_size": 1}})
        if self.plain.execution.hosts:
            raise TrainingError("A sweep runs on one host, with all of its devices. Remove `execution.hosts`.")
        self.settings = list(dict.fromkeys(itertools.islice(self._combinations(), MAX_JOINT_RUNS + 1)))
        if self.runs > MAX_JOINT_RUNS:
            raise TrainingError(f"A sweep takes at most {MAX_JOINT_RUNS:,} runs. Shorten the lists under `sweep`.")
        for setting in self.settings:
            self.config(setting, 1)

    @property
    def tuning_repeats(self) -> int:
        """How often each setting runs before the choice."""
        return self.axes.repeats if self.axes.repeat == "all" else 1

    @property
    def runs(self) -> int:
        contests = len({setting.contest for setting in self.settings})
        return len(self.settings) * self.tuning_repeats + contests * (self.axes.repeats - self.tuning_repeats)

    def outline(self) -> dict[str, Any]:
        budgets = [setting.budget for setting in self.settings] * self.tuning_repeats
        contests = {setting.contest for setting in self.settings}
        gradients = sum(budgets) + sum(budget for *_, budget in contests) * (self.axes.repeats - self.tuning_repeats)
        return {
            "runs": self.runs,
            "settings": [setting._asdict() for setting in self.settings],
            "most_tokens": gradients * self.plain.training.steps * self.plain.model.sequence_length,
        }

    @property
    def constants(self) -> dict[str, Any]:
        """What all the runs of one sweep share, apart from the data and the model, which are told by their hashes."""
        free: Any = {"data": True, "execution": True, "model": {"name", "tokenizer"}, "training": {"learning_rate"}}
        privacy = {key: value for key, value in self._privacy.items() if key not in _SET_BY_THE_GRID}
        scoring = self.axes.model_dump(include={"max_examples", "repeat"})
        return self.plain.model_dump(exclude=free) | {"privacy": privacy, "sweep": scoring}

    def config(self, setting: Setting, repeat: int) -> Config:
        """Each repeat has its own initial values, and its own noise."""
        privacy = {key: value for key, value in self._privacy.items() if key not in _SET_BY_THE_GRID}
        if setting.method == "none":
            privacy = {}
        else:
            privacy |= {key: getattr(setting, key) for key in ("epsilon", "group_size", "clip_norm")}
            if not self._population_fits(setting):
                privacy.pop("population", None)
            if isinstance(seed := privacy.get("seed"), int):
                privacy["seed"] = seed + repeat - 1
        privacy |= {"method": setting.method, "cohort_size" if setting.method == "uls" else "batch_size": setting.size}
        training = {"learning_rate": setting.learning_rate, "init_seed": self.plain.training.init_seed + repeat - 1}
        return load_config(self._settings | {"privacy": privacy, "training": self._settings["training"] | training})

    def _population_fits(self, setting: Setting) -> bool:
        """A stated population counts users under ULS, and under ELS the examples that one group size keeps."""
        same_pool = setting.method == "uls" or setting.group_size == self._privacy.get("group_size")
        return same_pool and setting.method == self._privacy.get("method", "uls")

    def _combinations(self) -> Iterator[Setting]:
        def values(key: str, method: Method, otherwise: Any) -> list[Any]:
            axis = getattr(self.axes, key)
            return (axis.get(method) if isinstance(axis, dict) else axis) or [otherwise]

        given = self._privacy
        for method in self.axes.methods:
            rates = values("learning_rates", method, self.plain.training.learning_rate)
            if method == "none":
                for budget, rate in itertools.product(self.axes.budgets, rates):
                    yield Setting(method, None, budget, None, rate, None)
                continue
            if not (self.axes.epsilons or given.get("epsilon")):
                raise TrainingError("Give `sweep.epsilons`, such as [1, 4, 16].")
            own_group_size = given.get("group_size") if given.get("method") == method else None
            for epsilon, budget, group_size, rate, clip_norm in itertools.product(
                values("epsilons", method, given.get("epsilon")),
                self.axes.budgets,
                values("group_sizes", method, own_group_size or ("median" if method == "els" else 1)),
                rates,
                values("clip_norms", method, given.get("clip_norm", 1.0)),
            ):
                if method == "uls" and (not isinstance(group_size, int) or group_size < 1 or budget % group_size):
                    raise TrainingError(
                        f"ULS cannot spend a budget of {budget:,} gradients in groups of {group_size}. "
                        "Give it `sweep.group_sizes` that divide every budget."
                    )
                yield Setting(method, _number(epsilon), budget, group_size, rate, _number(clip_norm))


def _number(value: Any) -> float:
    if not isinstance(value, int | float):
        raise TrainingError(f"`privacy.epsilon` and `privacy.clip_norm` are numbers, and {value!r} is not.")
    return float(value)


def _axes(section: Any) -> Axes:
    try:
        return Axes.model_validate(section)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        key = ".".join(["sweep", *map(str, problem["loc"][:1])])
        if problem["type"] == "extra_forbidden":
            raise TrainingError(f"unknown key `{key}`. `sweep` takes {', '.join(Axes.model_fields)}.") from None
        raise TrainingError(f"`{key}`: {problem['msg'].lower()}. configs/sweep.yaml is an example.") from None
