"""Turns text into tokens and back, from a model's files and without importing transformers."""

import copy
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from upath import UPath

from trainer.errors import TrainingError
from trainer.files import read_json

_SPECIAL_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "cls_token", "sep_token", "mask_token")
# BERT, RoBERTa and GPT-2 do not declare their special tokens in their files.
_BERT_SPECIAL_TOKENS = {"bos_token": "[CLS]", "eos_token": "[SEP]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
_ROBERTA_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_GPT2_SPECIAL_TOKENS = {"eos_token": "<|endoftext|>"}
# Our key in tokenizer_config.json. Its sentences say what the vocabulary's corpus took from private data, which the
# guarantee does not cover, and which every model that uses the vocabulary must disclose.
_NOT_COVERED_KEY = "usertune_not_covered"
# The settings in tokenizer_config.json that other tools read, with the values that are copied. None can be a path.
_COPIED_SETTINGS = {
    "add_bos_token": (True, False),
    "add_eos_token": (True, False),
    "add_prefix_space": (True, False),
    "clean_up_tokenization_spaces": (True, False),
    "padding_side": ("left", "right"),
}
_ADDED_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
SENTENCEPIECE_FILE = "tokenizer.model"
# Tokenizers with one vocabulary but other rules for spaces, case or Unicode encode this text differently.
_TELLTALE_TEXT = "Tokenizers  differ:\tCASE, café, ﬁ, 你好, 12345, they're\r\n unbelievably_joinedWords!?"


class PairLayout(NamedTuple):
    """How two texts become one input of an encoder."""

    # The number of end tokens between the two.
    separators: int
    # The token type of the second text and its end token. All other tokens have type 0.
    second_token_type: int


class Tokenizer:
    """A model's tokenizer, with its special tokens and its chat template, if it has one.

    `begin` and `end` are the ids of the special tokens that go around a text, and `size` is one more than the largest
    id. `special_tokens` spells the special tokens by role, such as "eos_token", and `special_token_ids` has all that
    the backend knows as special. Some models have a `tool_template` too, which transformers takes in place of
    `chat_template` for a conversation that defines tools. `padding`, `max_length` and the bytes of the `sentencepiece`
    file may be None, and are kept only for other tools.
    """

    def __init__(self, folder: UPath) -> None:
        self._backend = _read_backend(folder)
        self._backend.no_padding()
        self._backend.no_truncation()
        config = _read_config(folder)
        self.special_tokens = _find_special_tokens(folder, config, self._backend)
        self.chat_template = _read_chat_template(folder, config, "default")
        self.tool_template = _read_chat_template(folder, config, "tool_use")
        self.not_covered = [str(sentence) for sentence in config.get(_NOT_COVERED_KEY, ())]
        self._backend_json = self._backend.to_str()
        # A user who types "<|endoftext|>" has written text, so it is encoded as text and not as the special token.
        self._backend.encode_special_tokens = True
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.begin = vocabulary[self.special_tokens["bos_token"]]
        self.end = vocabulary[self.special_tokens["eos_token"]]
        self.size = max(vocabulary.values()) + 1
        added_tokens = self._backend.get_added_tokens_decoder()
        self.special_ids_by_spelling = {
            token.content: number for number, token in added_tokens.items() if token.special
        }
        self.special_token_ids = set(self.special_ids_by_spelling.values())
        self._letters_of_special = self._spell_special_pieces(vocabulary)
        self.padding = vocabulary.get(self.special_tokens.get("pad_token", ""))
        self.max_length = length if isinstance(length := config.get("model_max_length"), int) else None
        sentencepiece_file = folder / SENTENCEPIECE_FILE
        self.sentencepiece = sentencepiece_file.read_bytes() if sentencepiece_file.is_file() else None
        self._copied = {key: config[key] for key, values in _COPIED_SETTINGS.items() if config.get(key) in values}

    def with_disclosures_in(self, folder: UPath) -> Self:
        """Returns a copy that also discloses whatever the tokenizer in another folder does."""
        tokenizer = copy.copy(self)
        sentences = map(str, _read_config(folder).get(_NOT_COVERED_KEY, ()))
        tokenizer.not_covered = list(dict.fromkeys([*self.not_covered, *sentences]))
        return tokenizer

    def with_chat_template(self, template: str, tool_template: str | None = None) -> Self:
        """Returns a copy that has these templates, and no others."""
        tokenizer = copy.copy(self)
        tokenizer.chat_template = template
        tokenizer.tool_template = tool_template
        return tokenizer

    @functools.cached_property
    def pair_layout(self) -> PairLayout:
        """How an encoder reads a pair of texts: as BERT does if the tokenizer's files say so, or else as RoBERTa."""
        empty_pair = self._backend.encode("", "")
        if empty_pair.ids == [self.begin, self.end, self.end]:
            return PairLayout(separators=1, second_token_type=empty_pair.type_ids[-1])
        return PairLayout(separators=2, second_token_type=0)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns each text's tokens, between `begin` and `end`. A special token's spelling counts as plain text."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array([self.begin, *self._as_text(encoding.ids), self.end], np.int32) for encoding in encodings]

    def _spell_special_pieces(self, vocabulary: Mapping[str, int]) -> dict[int, list[int]]:
        """Returns the characters of each special token that is an ordinary piece too, as in a Unigram vocabulary."""
        if not isinstance(self._backend.model, tokenizers.models.Unigram):
            return {}
        return {
            token_id: [vocabulary[character] for character in spelling if character in vocabulary]
            for spelling, token_id in self.special_ids_by_spelling.items()
            if spelling != self.special_tokens.get("unk_token")
        }

    def _as_text(self, tokens: list[int]) -> list[int]:
        if not self._letters_of_special:
            return tokens
        return [part for token in tokens for part in self._letters_of_special.get(token, (token,))]

    def encode_with_special_tokens(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        """Encodes a chat template's output, in which a special token's spelling is that token. It adds no tokens."""
        return self._template_backend.encode_batch(list(texts), add_special_tokens=False)

    @functools.cached_property
    def _template_backend(self) -> tokenizers.Tokenizer:
        """A second copy of the backend, which recognises special tokens in the text."""
        backend = tokenizers.Tokenizer.from_str(self._backend_json)
        backend.post_processor = None  # It would trim the spaces off the tokens' character offsets.
        return backend

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of the tokens, leaving out the special ones."""
        return self._backend.decode(list(tokens))

    def fingerprint(self) -> list[Any]:
        """Returns JSON data that tells tokenizers apart by what they do, however their files are written."""
        vocabulary = sorted(self._backend.get_vocab().items())
        (telltale_tokens,) = self.encode([_TELLTALE_TEXT])
        return [vocabulary, telltale_tokens.tolist(), self.chat_template]

    def files(self, more_settings: Mapping[str, object] | None = None) -> dict[str, bytes]:
        """Returns the contents, by file name, of the files from which we and transformers can load this tokenizer."""
        token_types = ["token_type_ids"] if self.pair_layout.second_token_type else []
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.special_tokens,
            "model_input_names": ["input_ids", *token_types, "attention_mask"],
            **self._copied,
            **(more_settings or {}),
        }
        if self.sentencepiece:
            # That file lacks the tokens that were added later, and llama.cpp's converter looks for them here.
            config["added_tokens_decoder"] = {
                token_id: {field: getattr(token, field) for field in _ADDED_TOKEN_FIELDS}
                for token_id, token in sorted(self._backend.get_added_tokens_decoder().items())
            }
        if self.tool_template:
            templates = {"default": self.chat_template, "tool_use": self.tool_template}
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
        elif self.chat_template:
            config["chat_template"] = self.chat_template
        if self.not_covered:
            config[_NOT_COVERED_KEY] = self.not_covered
        return {
            "tokenizer.json": self._backend_json.encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        }


def has_tokenizer(folder: UPath) -> bool:
    """Returns whether a folder has a tokenizer's vocabulary, in a form that we read."""
    return (folder / "tokenizer.json").is_file() or all(
        (folder / name).is_file() for name in ("vocab.json", "merges.txt")
    )


def _read_backend(folder: UPath) -> tokenizers.Tokenizer:
    """Reads tokenizer.json, or else the older pair of files in which GPT-2's tokenizer was published."""
    tokenizer_file = folder / "tokenizer.json"
    vocabulary_file = folder / "vocab.json"
    merges_file = folder / "merges.txt"
    if not has_tokenizer(folder):
        raise TrainingError(f"{folder} has no tokenizer.json. Save the model's tokenizer there too.")
    try:
        if tokenizer_file.is_file():
            return tokenizers.Tokenizer.from_buffer(tokenizer_file.read_bytes())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(vocabulary_file.path, merges_file.path))
    except Exception as error:  # The library raises nothing more specific.
        raise TrainingError(f"{folder}: the tokenizer cannot be read ({error}). Save it again.") from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_GPT2_SPECIAL_TOKENS["eos_token"]])
    return backend


def _read_config(folder: UPath) -> dict[str, Any]:
    """Merges the two files in which transformers keeps a tokenizer's settings. The second one wins."""
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            config |= read_json(folder / name)
    return config


def _read_chat_template(folder: UPath, config: dict[str, Any], name: str) -> str | None:
    """Returns the template of this name. As in transformers, one in a file replaces all those in the config."""
    default_file = folder / "chat_template.jinja"
    template_file = default_file if name == "default" else folder / "additional_chat_templates" / f"{name}.jinja"
    if template_file.is_file():
        return template_file.read_text("utf-8")
    if default_file.is_file():
        return None
    templates = config.get("chat_template")
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}.get(name)
    return templates if name == "default" else None


def _find_special_tokens(folder: UPath, config: dict[str, Any], backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Returns the special tokens by role. Without a begin token of its own, a text begins with the end token."""
    special_tokens = {}
    for role in _SPECIAL_TOKEN_ROLES:
        if token := config.get(role):
            special_tokens[role] = token["content"] if isinstance(token, dict) else token
    if "eos_token" not in special_tokens:
        special_tokens = _guess_special_tokens(backend) | special_tokens
    special_tokens.setdefault("bos_token", special_tokens["eos_token"])
    for role in ("bos_token", "eos_token"):
        if backend.token_to_id(special_tokens[role]) is None:
            raise TrainingError(f"{folder}/tokenizer_config.json must name a `{role}` in the vocabulary.")
    return special_tokens


def _guess_special_tokens(backend: tokenizers.Tokenizer) -> dict[str, str]:
    """Returns BERT's special tokens if the tokenizer puts those around a text, or else RoBERTa's, or else GPT-2's.

    GPT-2's come last, since the vocabularies of RoBERTa and ModernBERT hold them too.
    """
    if backend.encode("").tokens == [_BERT_SPECIAL_TOKENS["bos_token"], _BERT_SPECIAL_TOKENS["eos_token"]]:
        guess = _BERT_SPECIAL_TOKENS
    elif backend.token_to_id(_ROBERTA_SPECIAL_TOKENS["eos_token"]) is not None:
        guess = _ROBERTA_SPECIAL_TOKENS
    else:
        return _GPT2_SPECIAL_TOKENS
    return {role: token for role, token in guess.items() if backend.token_to_id(token) is not None}
