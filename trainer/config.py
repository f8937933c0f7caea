"""The typed, frozen settings of a run. docs/reference/config.md describes each key."""

import datetime
import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from accounting import MAX_BANDS, Query, SamplingMethod, epsilon_of_queries
from trainer.description import Description
from trainer.errors import TrainingError

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
NoiseFactor = Annotated[float, Field(ge=0.01, le=100)]
TaskKind = Literal["text", "chat", "classification"]
Selection = Literal["random", "longest", "shortest", "highest_perplexity", "lowest_perplexity", "random_chunk"]
# What a config may say for `privacy.method`: the name of a `SamplingMethod`, or "none" to train without privacy.
PrivacyMethod = Literal["uls", "els", "none"]
# Whether the guarantee protects all the data of a user, or only single examples.
Level = Literal["user", "example"]

# Far smaller norms underflow when squared in float32, and would escape clipping.
MIN_CLIP_NORM = 1e-6
MAX_CLIP_NORM = 1e12
# The range of each value in `tuning.scales`.
MIN_LORA_SCALE = 1e-4
MAX_LORA_SCALE = 1e4


def sampling_of(method: PrivacyMethod) -> SamplingMethod | None:
    """Returns the sampling method that a config names, or None for training without privacy."""
    return None if method == "none" else SamplingMethod(method)


class Section(BaseModel):
    """A frozen group of settings, which refuses unknown keys and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        takes_booleans = cls.model_fields[str(info.field_name)].annotation in (bool, bool | None)
        if isinstance(value, bool) and not takes_booleans:
            raise ValueError("it is not a true or false setting")
        return value


# The keys under `model` that say where files are. They may be spelt in any way that finds the same model.
MODEL_PATH_KEYS = {"name", "base", "tokenizer"}


class ModelConfig(Section):
    """The model to start from: a pretrained one by `name`, or a new one by its tokenizer and sizes."""

    name: str | None = None
    # If `name` is a PEFT adapter, the model that it goes on.
    base: str | None = None
    sequence_length: Annotated[int, Field(ge=2)] = 128
    window: Literal["random", "anchored", "start"] = "random"
    tokenizer: str | None = None
    layers: Count | None = None
    width: Count | None = None
    heads: Count | None = None
    vocabulary_size: Count | None = None

    @model_validator(mode="after")
    def _check_pretrained_or_from_scratch(self) -> Self:
        if self.name and self.tokenizer:
            raise ValueError("`tokenizer` is for a model from scratch, so remove it or `name`")
        if self.base and not self.name:
            raise ValueError("`base` is for a PEFT adapter, so give that as `name`, or remove it")
        if not self.name and not (self.tokenizer and self.layers and self.width and self.heads):
            raise ValueError("give `name`, or all of `tokenizer`, `layers`, `width` and `heads`")
        if self.width and self.heads and self.width % self.heads:
            raise ValueError(f"`width` ({self.width}) must be a multiple of `heads` ({self.heads})")
        return self


class TaskConfig(Section):
    """What the model learns. Code tells tasks apart by `kind` alone."""

    kind: TaskKind = "text"
    labels: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    # Whether the texts of `kind: text` are whole conversations, with every speaker's turns in the loss.
    conversations: bool = Field(default=False, exclude_if=lambda conversations: not conversations)
    template: str | None = None
    # The day that a chat template is told it is. A new run fixes it, so that a resume reads the same tokens.
    date: datetime.date | None = Field(default=None, exclude_if=lambda date: date is None)

    @property
    def learns_whole_texts(self) -> bool:
        """Whether each text is learnt from its start, as it must be under a label, or as a conversation."""
        return self.kind == "text" and (bool(self.labels) or self.conversations)

    @field_validator("labels", mode="before")
    @classmethod
    def _spell_labels_as_text(cls, labels: Any) -> Any:
        """Turns the labels 0 and true, which YAML reads as a number and a boolean, into a dataset's text."""
        if not isinstance(labels, list):
            return labels
        return [str(label).lower() if isinstance(label, int) else label for label in labels]

    @model_validator(mode="after")
    def _check_keys_fit_the_kind(self) -> Self:
        if self.kind == "classification" and not self.labels:
            raise ValueError("`kind: classification` and `labels` go together, since labels never come from the data")
        if self.labels and self.kind == "chat":
            raise ValueError("`labels` needs `kind: classification` to learn them, or `kind: text` to write to them")
        if self.labels and "kind" not in self.model_fields_set:
            raise ValueError(
                "`kind: classification` and `labels` go together. To write texts to a label instead, set `kind: text`"
            )
        if self.conversations and self.kind != "text":
            raise ValueError("`conversations` needs `kind: text`")
        if self.labels and len({label.casefold() for label in self.labels}) < len(self.labels):
            raise ValueError("`labels` names one twice")
        for key in ("template", "date"):
            if getattr(self, key) and self.kind != "chat":
                raise ValueError(f"`{key}` needs `kind: chat`")
        return self


# Each tuning method's keys, with their defaults. None leaves the value to the model or to another key.
_TUNING_DEFAULTS: dict[str, dict[str, Any]] = {
    "full": {},
    "head": {},
    "lora": {"rank": 8, "alpha": None, "targets": None, "scales": None},
    "adapter": {"bottleneck": 16, "layer_norms": False},
    "compacter": {"bottleneck": 96, "factors": 8, "rank": 1, "layer_norms": False},
    "rgp": {"rank": 8, "targets": None},
}


class TuningConfig(Section):
    """Which parameters are trained: all of them, or a few that are added to a frozen model."""

    method: Literal["full", "head", "lora", "adapter", "compacter", "rgp"] = "full"
    rank: Count | None = None
    alpha: Positive | None = None
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    # For each projection that LoRA tunes, by its whole name: a further factor on its update.
    scales: dict[str, Annotated[float, Field(ge=MIN_LORA_SCALE, le=MAX_LORA_SCALE)]] | None = None
    bottleneck: Count | None = None
    factors: Count | None = None
    layer_norms: bool | None = None

    @property
    def in_effect(self) -> dict[str, Any]:
        """The keys that the chosen method uses, with their defaults filled in."""
        return {key: getattr(self, key) or default for key, default in _TUNING_DEFAULTS[self.method].items()}


class PlanningCharge(Section):
    """The privacy cost of one survey that `usertune plan` took of the data."""

    id: str
    unit: str
    epsilon: Positive
    queries: tuple[Query, ...]
    # The noisy counts of users and of pooled examples that the survey paid for.
    populations: tuple[int, ...]
    fixed_seed: bool = False

    @model_validator(mode="after")
    def _check_epsilon_matches_queries(self) -> Self:
        if not math.isclose(self.epsilon, epsilon_of_queries(self.queries), rel_tol=1e-13):
            raise ValueError("a charge's `epsilon` does not follow from its `queries`, so restore it or plan again")
        return self


class PlanningConfig(Section):
    """What `usertune plan` took from the data to choose the settings."""

    charges: tuple[PlanningCharge, ...] = ()
    # What it read outside the budget, which the release discloses.
    uncharged: tuple[Literal["counts", "data", "proxy"], ...] = ()
    # The ids of the charges behind the model whose gradients were surveyed.
    after: tuple[str, ...] = ()
    # The datasets that were surveyed as public stand-ins, so that training can warn if they hold its private text.
    proxies: tuple[str, ...] = Field(default=(), exclude_if=lambda proxies: not proxies)

    @property
    def epsilon(self) -> float:
        """The ε that planning has spent."""
        return math.fsum(charge.epsilon for charge in self.charges)

    def epsilon_left(self, total: float) -> float:
        """Returns what planning leaves of a `total` ε for training, rounded down."""
        if self.epsilon >= total:
            raise TrainingError(
                f"Planning has spent ε = {self.epsilon:.4g}, which leaves nothing of {total:g} for training. Raise ε."
            )
        return math.nextafter(total - self.epsilon, 0) if self.charges else total

    def merged_with(self, other: "PlanningConfig") -> "PlanningConfig":
        """Returns all that either has taken. An entry that both list counts once."""
        merged = {key: tuple(dict.fromkeys(entries + getattr(other, key))) for key, entries in self}
        return self.model_copy(update=merged)


class ScoreConfig(Section):
    """A noised score on held-out users, which the release states, and which its ε covers."""

    epsilon: Annotated[float, Field(gt=0, le=20)]
    split: Literal["validation", "test"] = "test"
    # The share of the split's users who are scored, and the most examples of each.
    rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    examples_per_user: Count = 2


class RiskTarget(Section):
    """The risk that `usertune plan` chose a run's ε for. It is a record, and sets no noise."""

    # The share of the users that an attacker may detect, and of the others that the attacker wrongly accuses.
    risk: Annotated[float, Field(gt=0, lt=1)]
    false_accusations: Annotated[float, Field(gt=0, lt=1)]
    # The limit on `privacy.epsilon` that was fixed before planning looked at the data.
    max_epsilon: Positive


class PrivacyBasics(Section):
    """The privacy settings that make sense before a sampling method is chosen, and that planning keeps."""

    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    level: Level = "user"
    seed: Seed | None = None
    population_factor: Annotated[float, Field(ge=1, le=1e6)] = 1.0
    planning: PlanningConfig = PlanningConfig()


class PrivacyConfig(PrivacyBasics):
    """How units are sampled, clipped and noised. `trainer.privacy.calibration` turns it into a mechanism."""

    method: PrivacyMethod
    epsilon: Positive | None = None
    noise_multiplier: Positive | None = None
    cohort_size: Count | None = None
    batch_size: Count | None = None
    group_size: Count | Literal["median"] | None = None
    clip_norm: Annotated[float, Field(ge=MIN_CLIP_NORM, le=MAX_CLIP_NORM)] = 1.0
    clipping: Literal["flat", "per_layer", "adaptive"] = "flat"
    clip_quantile: Annotated[float, Field(gt=0, lt=1)] = 0.5
    clip_rate: Annotated[float, Field(gt=0, le=10)] = 0.2
    count_noise: Positive | None = None
    noise_schedule: Annotated[tuple[NoiseFactor, ...], Field(min_length=1)] | None = None
    bands: Annotated[int, Field(ge=1, le=MAX_BANDS)] = 1
    selection: Selection = "random"
    population: Annotated[int, Field(ge=1, le=2**53)] | None = None
    score: ScoreConfig | None = None
    target: RiskTarget | None = Field(default=None, exclude_if=lambda target: target is None)

    @property
    def sampling(self) -> SamplingMethod | None:
        """The sampling method, or None for training without privacy."""
        return sampling_of(self.method)

    @property
    def expected_units(self) -> int:
        """The expected number of units in a step. Without privacy, it is the exact number of sequences."""
        if self.sampling:
            return getattr(self, self.sampling.size_key)
        # A private config whose method is changed to none keeps its compute.
        group_size = self.group_size if isinstance(self.group_size, int) else 1
        return self.batch_size or (self.cohort_size or 1) * group_size

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        sampling = self.sampling
        if sampling is None:
            if not (self.batch_size or self.cohort_size):
                raise ValueError("give `batch_size`, the number of sequences in a step")
            return self
        if not getattr(self, sampling.size_key):
            raise ValueError(
                f"{sampling} needs `{sampling.size_key}`, the expected number of {sampling.unit_name}s in a step"
            )
        if self.selection == "random_chunk" and sampling.unit_name != "user":
            raise ValueError(f"`selection: random_chunk` needs uls, since {sampling} samples whole records")
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give exactly one of `epsilon` and `noise_multiplier`")
        if self.bands > 1 and self.noise_schedule:
            raise ValueError("`bands` and `noise_schedule` do not go together, so remove one")
        if self.population_factor > 1 and self.epsilon is None:
            raise ValueError("`population_factor` changes how σ is calibrated, so it needs `epsilon`")
        return self


class TrainingConfig(Section):
    """The number of steps, and the optimizer that applies each step's gradient."""

    steps: Count
    optimizer: Literal["sgd", "adam", "tensor_adam", "adafactor"] = "adam"
    learning_rate: Positive = 1e-3
    # Adam's decay rates, for the mean of the gradients (its momentum) and for the mean of their squares.
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    # The share of the steps after the warm-up, at the end of the run, over which the rate decays.
    decay_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    init_seed: Seed = 0

    @model_validator(mode="after")
    def _check_warmup_ends(self) -> Self:
        if self.warmup_steps >= self.steps:
            raise ValueError(f"`warmup_steps` ({self.warmup_steps}) must be below `steps` ({self.steps})")
        return self


class ReleaseConfig(Section):
    """The form of the released weights."""

    weights: Literal["merged", "adapter"] = "merged"
    # "base" is the dtype that the starting model is stored in.
    dtype: Literal["float32", "base"] = "float32"

    @model_validator(mode="after")
    def _check_dtype_applies(self) -> Self:
        if self.weights == "adapter" and self.dtype != "float32":
            raise ValueError("an adapter is always float32, so remove `dtype` or `weights`")
        return self


class MeshConfig(Section):
    """How the devices are arranged: `data` copies of the model, each spread over `fsdp` devices."""

    data: Count | None = None
    fsdp: Count = 1


class HostsConfig(Section):
    """This host's place in a job that runs on several."""

    coordinator: Annotated[str, Field(pattern=r"^\S+:\d{1,5}$")]
    count: Count
    index: Annotated[int, Field(ge=0)]

    @model_validator(mode="after")
    def _check_index_is_in_range(self) -> Self:
        if self.index >= self.count:
            raise ValueError(f"`index` ({self.index}) must be below `count` ({self.count})")
        return self


class ExecutionConfig(Section):
    """How the run is computed. Nothing here changes the guarantee, and a resume may change all of it."""

    mesh: MeshConfig = MeshConfig()
    dtype: Literal["float32", "bfloat16"] = "float32"
    microbatch_size: Count | None = None
    remat: bool | None = None
    buckets: Annotated[int, Field(ge=1, le=16)] | None = None
    clipping: Literal["auto", "ghost", "direct"] = "auto"
    attention: Literal["auto", "fused", "plain"] = "auto"
    compilation_cache: bool = True
    hosts: HostsConfig | Literal["auto"] | None = None
    checkpoint_seconds: Positive = 120.0
    checkpoint_steps: Count | None = None
    validation_steps: Count | None = None
    validation_examples: Count = 256


class CoreConfig(Section):
    """Every section of a config but `privacy`: all that it takes to load a model and compute its gradients."""

    data: str
    model: ModelConfig
    task: TaskConfig = TaskConfig()
    tuning: TuningConfig = TuningConfig()
    training: TrainingConfig
    release: ReleaseConfig = ReleaseConfig()
    description: Description = Field(default=Description(), exclude_if=lambda description: not description.by_title)
    execution: ExecutionConfig = ExecutionConfig()

    @field_validator("release")
    @classmethod
    def _check_there_is_an_adapter(cls, release: ReleaseConfig, info: ValidationInfo) -> ReleaseConfig:
        # A section is absent when it has a mistake of its own, which is then the one to report.
        model, tuning = info.data.get("model"), info.data.get("tuning")
        if release.weights == "adapter" and model and tuning and not (model.name and tuning.method == "lora"):
            raise ValueError("`weights: adapter` needs `tuning.method: lora`, and a pretrained model in `model.name`")
        return release

    def with_execution(self, **changes: Any) -> Self:
        """Returns a copy in which some keys of `execution` have other values."""
        return self.model_copy(update={"execution": self.execution.model_copy(update=changes)})


class SurveyConfig(CoreConfig):
    """The config that `usertune plan` starts from, in which the method and its sizes are still open."""

    privacy: PrivacyBasics = PrivacyBasics()


class Config(CoreConfig):
    """The complete settings of a run."""

    privacy: PrivacyConfig

    @field_validator("privacy")
    @classmethod
    def _check_selection_suits_the_task(cls, privacy: PrivacyConfig, info: ValidationInfo) -> PrivacyConfig:
        # `task` is absent when it has a mistake of its own, which is then the one to report.
        task = info.data.get("task", TaskConfig())
        kind = task.kind
        if privacy.selection == "random_chunk" and task.learns_whole_texts:
            raise ValueError(
                "`selection: random_chunk` cuts across records, which labels and conversations must keep whole"
            )
        if privacy.selection == "random_chunk" and kind != "text":
            raise ValueError(
                f"`selection: random_chunk` cuts across records, which `task.kind: {kind}` must keep whole"
            )
        if privacy.selection.endswith("perplexity") and kind == "classification":
            raise ValueError("a classifier gives no perplexity, so choose another `selection`")
        return privacy
