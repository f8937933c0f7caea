"""Finds the base model that a config starts from: a pretrained one that suits the config, or a new GPT-2."""

import logging

from trainer.config import CoreConfig, ModelConfig
from trainer.errors import TrainingError
from trainer.files import read_json
from trainer.limits import check_fits_host
from trainer.models.families.gpt2 import Gpt2Architecture
from trainer.models.family import Architecture
from trainer.models.locate import CONFIG_FILES, MODEL_FILES, TOKENIZER_FILES, Location, locate, with_base
from trainer.models.network import Network
from trainer.models.storage import Model, read_architecture, read_model, with_labels
from trainer.models.tokenizer import Tokenizer

log = logging.getLogger("usertune")

# The keys under `model` that state a size, each with GPT-2's name for it.
_SIZE_KEYS = {"layers": "n_layer", "width": "n_embd", "heads": "n_head", "vocabulary_size": "vocab_size"}


def load_base_model(
    config: CoreConfig, revision: str | None = None, revision_under_adapter: str | None = None
) -> tuple[Model, Location]:
    """Returns the base model and the location of its files. A model from scratch has only its tokenizer's files."""
    seed = config.training.init_seed
    if config.model.name:
        # This refuses an unsuitable model before its weights are downloaded.
        settings = _locate_pretrained(config.model, CONFIG_FILES, revision, revision_under_adapter)
        network = Network(_check_pretrained(config, settings))
        # A smaller model loads at once.
        if millions := round(network.count(network.base_names) / 1e6):
            log.info("Loading %s, which has %s million parameters.", config.model.name, f"{millions:,}")
        location = _locate_pretrained(config.model, MODEL_FILES, revision, revision_under_adapter)
        labels = config.task.labels if config.task.kind == "classification" else None
        return read_model(location, labels, seed), location
    location = locate(str(config.model.tokenizer), TOKENIZER_FILES, revision)
    tokenizer = Tokenizer(location.folder)
    architecture = _new_architecture(config, tokenizer.size)
    layers, width, _, positions = architecture.sizes
    check_fits_host(
        (architecture.vocab_size + positions) * width + 12 * layers * width**2,  # all but the biases and the norms
        "`model.width`, `model.layers`, `model.vocabulary_size` or `model.sequence_length`",
    )
    network = Network(architecture)
    return Model(architecture, tokenizer, network.initial_weights(network.base_names, seed)), location


def architecture_of(config: CoreConfig) -> Architecture:
    """Returns the base model's architecture, without reading its weights.

    If the config states every size, no file is read at all, and the model is taken to be a GPT-2.
    """
    if _states_every_size(config.model):
        return _new_architecture(config, tokenizer_size=0)
    if config.model.name:
        return _check_pretrained(config, _locate_pretrained(config.model, CONFIG_FILES))
    location = locate(str(config.model.tokenizer), TOKENIZER_FILES)
    return _new_architecture(config, Tokenizer(location.folder).size)


def declared_dtype(config: CoreConfig) -> str:
    """Returns the dtype that the base model's config.json says its weights are in, if `architecture_of` reads that."""
    if not config.model.name or _states_every_size(config.model):
        return "float32"
    location = _locate_pretrained(config.model, CONFIG_FILES)
    settings = read_json((location.base or location).folder / "config.json")
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    return dtype if dtype in ("bfloat16", "float16") else "float32"


def _states_every_size(model: ModelConfig) -> bool:
    return all(getattr(model, key) for key in _SIZE_KEYS)


def pretrained_architecture(name: str, base: str | None = None) -> Architecture:
    """Returns the architecture behind `model.name` and `model.base`, without reading or downloading weights."""
    return read_architecture(with_base(locate(name, CONFIG_FILES), CONFIG_FILES, base))


def _locate_pretrained(
    model: ModelConfig, patterns: list[str], revision: str | None = None, revision_under_adapter: str | None = None
) -> Location:
    return with_base(locate(str(model.name), patterns, revision), patterns, model.base, revision_under_adapter)


def _check_pretrained(config: CoreConfig, location: Location) -> Architecture:
    """Reads only the model's config.json, checks it against the config, and returns the architecture."""
    architecture = read_architecture(location)
    if architecture.adapter_bottleneck and config.release.weights == "adapter":
        raise TrainingError(
            f"{config.model.name} has adapters that PEFT cannot load, so LoRA on it cannot be released alone. "
            "Remove `release.weights`."
        )
    _check_sizes(config.model, architecture)
    _check_task(config, architecture)
    return with_labels(architecture, config.task.labels)


def _new_architecture(config: CoreConfig, tokenizer_size: int) -> Architecture:
    """Returns a GPT-2 of the config's sizes. Its vocabulary is the tokenizer's, unless the config asks for more."""
    model = config.model
    if model.vocabulary_size and model.vocabulary_size < tokenizer_size:
        raise TrainingError(
            f"`model.vocabulary_size` is {model.vocabulary_size:,}, but {model.tokenizer} has {tokenizer_size:,} "
            "tokens. Raise it, or remove it."
        )
    # Of these keys, a config without `model.name` may leave out only the vocabulary's size.
    sizes = {field: getattr(model, key) or tokenizer_size for key, field in _SIZE_KEYS.items()}
    architecture = Gpt2Architecture.model_validate({"n_positions": model.sequence_length, **sizes})
    _check_task(config, architecture)
    return architecture


def _check_task(config: CoreConfig, architecture: Architecture) -> None:
    """Refuses a classifier for a language task, and a language model for classification."""
    is_classification = config.task.kind == "classification"
    if architecture.is_classifier and not is_classification:
        raise TrainingError(
            f"{config.model.name} can only classify. Set task.kind=classification and `task.labels`, "
            "or start from a language model, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if is_classification and not architecture.is_classifier:
        raise TrainingError(
            "`task.kind: classification` needs an encoder, such as sentence-transformers/all-MiniLM-L6-v2 or "
            "FacebookAI/roberta-base."
        )


def _check_sizes(config: ModelConfig, architecture: Architecture) -> None:
    """Refuses a sequence length that the pretrained model does not allow, and a stated size that it does not have."""
    sizes = architecture.sizes._asdict() | {"vocabulary_size": architecture.vocab_size}
    if config.sequence_length > sizes["positions"]:
        raise TrainingError(
            f"`model.sequence_length` is {config.sequence_length}, but {config.name} allows at most "
            f"{sizes['positions']}. Lower it."
        )
    for key in _SIZE_KEYS:
        stated_size = getattr(config, key)
        if stated_size not in (None, sizes[key]):
            raise TrainingError(
                f"`model.{key}` is {stated_size}, but {config.name} has {sizes[key]}. Remove it, or to start from "
                "scratch give `model.tokenizer` in place of `model.name`."
            )
