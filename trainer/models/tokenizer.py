"""Text to tokens and back, without importing transformers."""

import copy
import functools
import json
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tokenizers
from upath import UPath

from trainer.errors import TrainingError
from trainer.files import read_json

_GPT2_BOUNDARY = "<|endoftext|>"
# RoBERTa and GPT-2 leave theirs undeclared. RoBERTa's come first, since its vocabulary holds GPT-2's too.
_USUAL_MARKERS = (
    {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    {"eos_token": _GPT2_BOUNDARY},
)
# What the vocabulary's corpus took from private data, which every model that uses it must disclose.
_NOT_COVERED = "usertune_not_covered"
_PROBE = "Tokenizers  differ:\tCASE, café, ﬁ, 你好, 12345, they're\r\n unbelievably_joinedWords!?"


class Tokenizer:
    def __init__(self, folder: UPath) -> None:
        self._backend = _backend(folder)
        self._backend.no_padding()
        self._backend.no_truncation()
        declared = _declarations(folder)
        self.markers = _special_tokens(folder, declared, self._backend)
        self.chat_template = _chat_template(folder, declared)
        self.not_covered = [str(sentence) for sentence in declared.get(_NOT_COVERED, ())]
        self._definition = self._backend.to_str()
        # A user who types a marker has written text, not the marker.
        self._backend.encode_special_tokens = True
        ids: dict[str, int] = self._backend.get_vocab()
        self.begin, self.end = ids[self.markers["bos_token"]], ids[self.markers["eos_token"]]
        self.size = max(ids.values()) + 1
        self.marker_ids = {
            number for number, token in self._backend.get_added_tokens_decoder().items() if token.special
        }

    def with_chat_template(self, template: str) -> Self:
        twin = copy.copy(self)
        twin.chat_template = template
        return twin

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's tokens between the begin and end markers."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array([self.begin, *encoding.ids, self.end], np.int32) for encoding in encodings]

    def encode_with_markers(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        """For a template's text, in which a marker is one. It adds none."""
        return self._reader_of_markers.encode_batch(list(texts), add_special_tokens=False)

    @functools.cached_property
    def _reader_of_markers(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._definition)
        backend.post_processor = None  # It would trim the offsets.
        return backend

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens))

    def behaviour(self) -> list[Any]:
        """Tells tokenizers apart, whatever the spelling of their files."""
        return [sorted(self._backend.get_vocab().items()), self.encode([_PROBE])[0].tolist(), self.chat_template]

    def files(self) -> dict[str, bytes]:
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **self.markers}
        config |= {"model_input_names": ["input_ids", "attention_mask"]}
        config |= {"chat_template": self.chat_template} if self.chat_template else {}
        config |= {_NOT_COVERED: self.not_covered} if self.not_covered else {}
        return {
            "tokenizer.json": self._definition.encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        }


def _backend(folder: UPath) -> tokenizers.Tokenizer:
    whole, vocabulary, merges = (folder / name for name in ("tokenizer.json", "vocab.json", "merges.txt"))
    if not whole.is_file() and not (vocabulary.is_file() and merges.is_file()):
        raise TrainingError(f"{folder} has no tokenizer.json. Save the model's tokenizer there too.")
    try:
        if whole.is_file():
            return tokenizers.Tokenizer.from_buffer(whole.read_bytes())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(vocabulary.path, merges.path))
    except Exception as error:  # The library raises the base class.
        raise TrainingError(f"{folder}: the tokenizer cannot be read ({error}). Save it again.") from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_GPT2_BOUNDARY])
    return backend


def _declarations(folder: UPath) -> dict[str, Any]:
    declared: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            declared |= read_json(folder / name)
    return declared


def _chat_template(folder: UPath, declared: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text("utf-8")
    if isinstance(template := declared.get("chat_template"), list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _special_tokens(folder: UPath, declared: dict[str, Any], backend: tokenizers.Tokenizer) -> dict[str, Any]:
    special = {
        role: token["content"] if isinstance(token, dict) else token
        for role in ("bos_token", "eos_token", "unk_token", "pad_token")
        if (token := declared.get(role))
    }
    if "eos_token" not in special:
        known = (usual for usual in _USUAL_MARKERS if backend.token_to_id(usual["eos_token"]) is not None)
        usual = next(known, _USUAL_MARKERS[-1])
        special = {role: one for role, one in usual.items() if backend.token_to_id(one) is not None} | special
        special.setdefault("eos_token", usual["eos_token"])
    special.setdefault("bos_token", special["eos_token"])
    for role in ("bos_token", "eos_token"):
        if backend.token_to_id(special[role]) is None:
            raise TrainingError(f"{folder}/tokenizer_config.json must name a `{role}` in the vocabulary.")
    return special
