"""Models with random weights, and users with random text. Both take the same time as real ones of their size."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from upath import UPath

from pipelines.dataset.writer import write_dataset
from trainer.models.encoded import EncodedExample
from trainer.models.families.gpt2 import Gpt2Architecture
from trainer.models.families.llama import LlamaArchitecture
from trainer.models.family import Architecture
from trainer.models.network import Network
from trainer.models.storage import Model
from trainer.models.tokenizer import Tokenizer

_WORDS = [f"w{number}" for number in range(60)]
_END_OF_TEXT = "<|endoftext|>"
_MEDIAN_SHARE_OF_A_ROW = 0.4
_SPREAD_OF_LOG_LENGTHS = 0.8


class Scale(NamedTuple):
    """How large everything is."""

    architectures: dict[str, Architecture]
    sequence_length: int
    examples_per_step: int
    # The side of the square matrices whose product measures the device's peak.
    matrix_side: int


def _llama(vocabulary: int, width: int, layers: int, heads: int) -> Architecture:
    return LlamaArchitecture.model_validate(
        {
            "vocab_size": vocabulary,
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 4,
            "tie_word_embeddings": True,
        }
    )


# GPT-2 has 124 million weights. The Llama has the shape of Llama 3.2 1B, and 1.2 billion.
REAL = Scale(
    {"gpt2": Gpt2Architecture(), "llama": _llama(vocabulary=128_256, width=2048, layers=16, heads=32)},
    sequence_length=128,
    examples_per_step=1024,
    matrix_side=8192,
)
TINY = Scale(
    {
        "gpt2": Gpt2Architecture(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2),
        "llama": _llama(vocabulary=64, width=32, layers=1, heads=4),
    },
    sequence_length=8,
    examples_per_step=16,
    matrix_side=64,
)


def word_tokenizer(folder: Path) -> Tokenizer:
    """Writes a tokenizer of the generated users' words to `folder`, and returns it."""
    vocabulary = {word: number for number, word in enumerate([*_WORDS, _END_OF_TEXT])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _END_OF_TEXT))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir(parents=True, exist_ok=True)
    words.save(str(folder / "tokenizer.json"))
    return Tokenizer(UPath(folder))


def random_model(architecture: Architecture, folder: Path) -> Model:
    """Returns a model with the weights that pretraining would start from. Only its tokenizer is written to `folder`."""
    network = Network(architecture)
    return Model(architecture, word_tokenizer(folder), network.initial_weights(network.base_names, seed=0))


def random_examples(count: int, length: int, vocabulary: int, mixed: bool = False) -> list[EncodedExample]:
    """Returns examples that each fill a row of `length` tokens.

    `mixed` lengths are log-normal instead, as those of posts and messages are, and the longest are cut to the row.
    """
    rng = np.random.default_rng(0)
    rows = rng.integers(vocabulary, size=(count, length + 1), dtype=np.int32)
    lengths = np.full(count, length)
    if mixed:
        drawn = rng.lognormal(np.log(_MEDIAN_SHARE_OF_A_ROW * length), _SPREAD_OF_LOG_LENGTHS, count)
        lengths = np.clip(drawn.round().astype(int), 1, length)
    return [EncodedExample.all_in_loss(tokens[: inputs + 1]) for tokens, inputs in zip(rows, lengths, strict=True)]


def write_users(folder: Path, users: int, most_words: int) -> None:
    """Writes a dataset whose users have one to three texts each, of any length up to `most_words`."""
    rng = np.random.default_rng(0)

    def text() -> str:
        return " ".join(rng.choice(_WORDS, size=rng.integers(4, most_words + 1)))

    texts_by_user = {f"user{number}": [text() for _ in range(1 + number % 3)] for number in range(users)}
    write_dataset(folder, {"train": texts_by_user}, unit="generated user")
