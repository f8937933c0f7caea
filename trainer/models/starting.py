"""The model that a config starts from: a pretrained one that suits it, or a new GPT-2."""

from trainer.config import Config, ModelConfig
from trainer.errors import TrainingError
from trainer.models.families import gpt2
from trainer.models.family import Architecture
from trainer.models.locate import MODEL_FILES, TOKENIZER_FILES, Location, locate
from trainer.models.network import Network
from trainer.models.storage import Model, read_architecture, read_model, with_labels
from trainer.models.tokenizer import Tokenizer

_SHAPE_KEYS = {"layers": "n_layer", "width": "n_embd", "heads": "n_head", "vocabulary_size": "vocab_size"}


def starting_point(config: Config, revision: str | None = None) -> tuple[Model, Location]:
    """The model, and where its files are (only the tokenizer's, from scratch)."""
    seed = config.training.init_seed
    if config.model.name:
        # Before the weights are downloaded.
        _pretrained(config, revision)
        location = locate(config.model.name, MODEL_FILES, revision)
        return read_model(location.folder, config.task.labels, seed), location
    location = locate(str(config.model.tokenizer), TOKENIZER_FILES, revision)
    tokenizer = Tokenizer(location.folder)
    architecture = _suited(config, _from_scratch(config.model, tokenizer.size))
    network = Network(architecture)
    return Model(architecture, tokenizer, network.initial(network.base_names, seed)), location


def architecture_of(config: Config) -> Architecture:
    """Reads no weights, and no file at all when the config states the whole shape, which is then GPT-2's."""
    model = config.model
    if all(getattr(model, key) for key in _SHAPE_KEYS):
        return _suited(config, _from_scratch(model, 0))
    if model.name:
        return _pretrained(config)
    return _suited(config, _from_scratch(model, Tokenizer(locate(str(model.tokenizer), TOKENIZER_FILES).folder).size))


def _pretrained(config: Config, revision: str | None = None) -> Architecture:
    architecture = read_architecture(locate(str(config.model.name), ["config.json"], revision).folder)
    _check_fits(config.model, architecture)
    return with_labels(_suited(config, architecture), config.task.labels)


def _from_scratch(config: ModelConfig, tokens: int) -> Architecture:
    if (config.vocabulary_size or tokens) < tokens:
        raise TrainingError(
            f"`model.vocabulary_size` is {config.vocabulary_size:,}, but {config.tokenizer} has {tokens:,} tokens. "
            "Raise it, or remove it."
        )
    sizes = {field: getattr(config, key) or tokens for key, field in _SHAPE_KEYS.items()}
    return gpt2.Architecture.model_validate({"n_positions": config.sequence_length, **sizes})


def _suited(config: Config, architecture: Architecture) -> Architecture:
    if architecture.labels and not config.task.labels:
        raise TrainingError(
            f"{config.model.name} can only classify. Set task.kind=classification and `task.labels`, "
            "or start from a GPT-2 or Llama model."
        )
    if config.task.labels and not architecture.labels:
        raise TrainingError("`task.kind: classification` needs a RoBERTa model, such as FacebookAI/roberta-base.")
    return architecture


def _check_fits(config: ModelConfig, architecture: Architecture) -> None:
    sizes = architecture.sizes._asdict() | {"vocabulary_size": architecture.vocab_size}
    if config.sequence_length > sizes["positions"]:
        raise TrainingError(
            f"`model.sequence_length` is {config.sequence_length}, but {config.name} allows at most "
            f"{sizes['positions']}. Lower it."
        )
    for key in _SHAPE_KEYS:
        if (stated := getattr(config, key)) not in (None, sizes[key]):
            raise TrainingError(
                f"`model.{key}` is {stated}, but {config.name} has {sizes[key]}. Remove it, or to start from scratch "
                "give `model.tokenizer` in place of `model.name`."
            )
