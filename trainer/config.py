"""The typed, frozen settings of a run. docs/config.md describes each key."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from accounting import Query, epsilon_of_queries
from trainer.errors import TrainingError

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Factor = Annotated[float, Field(ge=0.01, le=100)]
Selection = Literal["random", "longest", "shortest", "highest_perplexity", "lowest_perplexity", "random_chunk"]

# Far smaller norms underflow when squared in float32, and would escape clipping.
LEAST_CLIP_NORM, MOST_CLIP_NORM = 1e-6, 1e12


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("it is not a true or false setting")
        return value


class ModelConfig(Section):
    name: str | None = None
    sequence_length: Annotated[int, Field(ge=2)] = 128
    window: Literal["random", "start"] = "random"
    tokenizer: str | None = None
    layers: Count | None = None
    width: Count | None = None
    heads: Count | None = None
    vocabulary_size: Count | None = None

    @model_validator(mode="after")
    def _pretrained_or_from_scratch(self) -> Self:
        if self.name and self.tokenizer:
            raise ValueError("`tokenizer` is for a model from scratch, so remove it or `name`")
        if not self.name and not (self.tokenizer and self.layers and self.width and self.heads):
            raise ValueError("give `name`, or all of `tokenizer`, `layers`, `width` and `heads`")
        if self.width and self.heads and self.width % self.heads:
            raise ValueError(f"`width` ({self.width}) must be a multiple of `heads` ({self.heads})")
        return self


class TaskConfig(Section):
    kind: Literal["text", "chat", "classification"] = "text"
    labels: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    template: str | None = None

    @field_validator("labels", mode="before")
    @classmethod
    def _as_datasets_spell_them(cls, labels: Any) -> Any:
        """YAML reads the labels 0 and true as a number and a boolean."""
        if not isinstance(labels, list):
            return labels
        return [str(label).lower() if isinstance(label, int) else label for label in labels]

    @model_validator(mode="after")
    def _fits_the_kind(self) -> Self:
        if (self.kind == "classification") != bool(self.labels):
            raise ValueError("`kind: classification` and `labels` go together, since labels never come from the data")
        if self.labels and len({label.casefold() for label in self.labels}) < len(self.labels):
            raise ValueError("`labels` names one twice")
        if self.template and self.kind != "chat":
            raise ValueError("`template` needs `kind: chat`")
        return self


# Each method's keys, with their defaults. None leaves it to the model or to another key.
_TUNING_KEYS: dict[str, dict[str, Any]] = {
    "full": {},
    "lora": {"rank": 8, "alpha": None, "targets": None},
    "adapter": {"bottleneck": 16, "layer_norms": False},
    "compacter": {"bottleneck": 96, "factors": 8, "rank": 1, "layer_norms": False},
    "rgp": {"rank": 8, "targets": None},
}


class TuningConfig(Section):
    method: Literal["full", "lora", "adapter", "compacter", "rgp"] = "full"
    rank: Count | None = None
    alpha: Positive | None = None
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    bottleneck: Count | None = None
    factors: Count | None = None
    layer_norms: bool | None = None

    @property
    def in_effect(self) -> dict[str, Any]:
        """The method's own keys, with defaults filled in."""
        return {key: getattr(self, key) or default for key, default in _TUNING_KEYS[self.method].items()}


class PlanningCharge(Section):
    id: str
    unit: str
    epsilon: Positive
    queries: tuple[Query, ...]
    # The noisy counts that it paid for.
    populations: tuple[int, ...]
    fixed_seed: bool = False

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if not math.isclose(self.epsilon, epsilon_of_queries(self.queries), rel_tol=1e-13):
            raise ValueError("a charge's `epsilon` does not follow from its `queries`, so restore it or plan again")
        return self


class PlanningConfig(Section):
    """What `usertune plan` took from the data to choose the settings."""

    charges: tuple[PlanningCharge, ...] = ()
    uncharged: tuple[Literal["counts", "data", "proxy"], ...] = ()
    # The ids of the charges behind the model whose gradients were surveyed.
    after: tuple[str, ...] = ()

    @property
    def epsilon(self) -> float:
        return math.fsum(charge.epsilon for charge in self.charges)

    def left_of(self, epsilon: float) -> float:
        if self.epsilon >= epsilon:
            raise TrainingError(
                f"Planning has spent ε = {self.epsilon:.4g}, which leaves nothing of {epsilon:g} for training. Raise ε."
            )
        return math.nextafter(epsilon - self.epsilon, 0) if self.charges else epsilon

    def joined(self, other: "PlanningConfig") -> "PlanningConfig":
        return self.model_copy(update={key: tuple(dict.fromkeys(own + getattr(other, key))) for key, own in self})


class PrivacyConfig(Section):
    method: Literal["uls", "els", "none"]
    epsilon: Positive | None = None
    noise_multiplier: Positive | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    cohort_size: Count | None = None
    batch_size: Count | None = None
    group_size: Count | Literal["median"] | None = None
    clip_norm: Annotated[float, Field(ge=LEAST_CLIP_NORM, le=MOST_CLIP_NORM)] = 1.0
    clipping: Literal["flat", "per_layer", "adaptive"] = "flat"
    clip_quantile: Annotated[float, Field(gt=0, lt=1)] = 0.5
    clip_rate: Annotated[float, Field(gt=0, le=10)] = 0.2
    count_noise: Positive | None = None
    noise_schedule: Annotated[tuple[Factor, ...], Field(min_length=1)] | None = None
    selection: Selection = "random"
    level: Literal["user", "example"] = "user"
    seed: Seed | None = None
    population: Annotated[int, Field(ge=1, le=2**53)] | None = None
    population_factor: Annotated[float, Field(ge=1, le=1e6)] = 1.0
    planning: PlanningConfig = PlanningConfig()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.method == "uls" and not self.cohort_size:
            raise ValueError("uls needs `cohort_size`, the expected number of users in a step")
        if self.method == "els" and not self.batch_size:
            raise ValueError("els needs `batch_size`, the expected number of examples in a step")
        if self.method == "els" and self.selection == "random_chunk":
            raise ValueError("`selection: random_chunk` needs uls, since els samples whole records")
        if self.method == "none":
            if not (self.batch_size or self.cohort_size):
                raise ValueError("give `batch_size`, the number of sequences in a step")
        elif (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give exactly one of `epsilon` and `noise_multiplier`")
        elif self.population_factor > 1 and self.epsilon is None:
            raise ValueError("`population_factor` changes how σ is calibrated, so it needs `epsilon`")
        return self


class TrainingConfig(Section):
    steps: Count
    optimizer: Literal["sgd", "adam", "adafactor"] = "adam"
    learning_rate: Positive = 1e-3
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    init_seed: Seed = 0

    @model_validator(mode="after")
    def _warmup_ends(self) -> Self:
        if self.warmup_steps >= self.steps:
            raise ValueError(f"`warmup_steps` ({self.warmup_steps}) must be below `steps` ({self.steps})")
        return self


class MeshConfig(Section):
    data: Count | None = None
    fsdp: Count = 1


class HostsConfig(Section):
    coordinator: Annotated[str, Field(pattern=r"^\S+:\d{1,5}$")]
    count: Count
    index: Annotated[int, Field(ge=0)]

    @model_validator(mode="after")
    def _among_them(self) -> Self:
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


class Config(Section):
    data: str
    model: ModelConfig
    task: TaskConfig = TaskConfig()
    tuning: TuningConfig = TuningConfig()
    privacy: PrivacyConfig
    training: TrainingConfig
    execution: ExecutionConfig = ExecutionConfig()

    @field_validator("privacy")
    @classmethod
    def _selection_suits_the_task(cls, privacy: PrivacyConfig, info: ValidationInfo) -> PrivacyConfig:
        kind = info.data["task"].kind if "task" in info.data else "text"
        if privacy.selection == "random_chunk" and kind != "text":
            raise ValueError(
                f"`selection: random_chunk` cuts across records, which `task.kind: {kind}` must keep whole"
            )
        if privacy.selection.endswith("perplexity") and kind == "classification":
            raise ValueError("a classifier gives no perplexity, so choose another `selection`")
        return privacy
