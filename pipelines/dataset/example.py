"""One example, and its stored form: a serialized `tf.Example`."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from pipelines.dataset.wire import field_header, field_span, nested_header

FEATURES_FILE = "features.json"
PAIR_FIELD = "text_pair"  # among an example's `fields`, the second text of a pair
_FEATURES = ("text", "messages", "label", "fields", "date", "url")  # in the order stored
_KEYS = {name: field_header(1, len(name)) + name.encode() for name in _FEATURES}
_NAMES = {key: name for name, key in _KEYS.items()}
_TFDS = "tensorflow_datasets.core.features"
_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Message(NamedTuple):
    role: str
    content: str


class Example(NamedTuple):
    text: str
    date: datetime | None = None  # in UTC
    url: str | None = None
    messages: tuple[Message, ...] | None = None  # the turns of a chat, of which `text` is a plain rendering
    label: str | None = None
    fields: Mapping[str, str] | None = None  # other fields of the input, by name


@functools.lru_cache(maxsize=1 << 14)
def _feature_header(name: str, size: int) -> bytes:
    entry = _KEYS[name] + nested_header((2, 1, 1), size)  # entry.value.bytes_list.value
    return field_header(1, len(entry) + size) + entry  # Features.feature


@functools.lru_cache(maxsize=1 << 14)
def _example_header(size: int) -> bytes:
    return field_header(1, size)  # Example.features


def encode_feature(name: str, value: str) -> bytes:
    data = value.encode()
    return _feature_header(name, len(data)) + data


def wrap_features(features: bytes) -> bytes:
    """The example that holds these encoded features, laid end to end."""
    return _example_header(len(features)) + features


def names_after_text(features: bytes) -> list[str]:
    """The other features among these encoded ones, of which the text comes first."""
    at = field_span(features, 0)[1]
    return [name for name, _ in _entries(features, at, len(features))] if at < len(features) else []


def _entries(data: bytes, at: int, end: int) -> Iterator[tuple[str, int]]:
    """The name of each known feature, and where its value's field starts."""
    while at < end:
        entry, at = field_span(data, at)
        _, start = field_span(data, entry)
        if name := _NAMES.get(data[entry:start]):
            yield name, start


def date_text(date: datetime) -> str:
    """Of one length, so that dates sort as their texts do."""
    return date.astimezone(UTC).isoformat(timespec="seconds")[:19] + "Z"


def encode_structure(messages: Sequence[Message] | None, label: str | None, fields: Mapping[str, str] | None) -> bytes:
    """The features that follow the text and, with it, tell one example from another."""
    features = b""
    if messages:
        features += encode_feature("messages", _json([{"role": role, "content": said} for role, said in messages]))
    if label:
        features += encode_feature("label", label)
    if fields:
        features += encode_feature("fields", _json(dict(sorted(fields.items()))))
    return features


def encode_example(example: Example | str) -> bytes:
    if isinstance(example, str):
        return wrap_features(encode_feature("text", example))
    features = encode_feature("text", example.text) + encode_structure(example.messages, example.label, example.fields)
    if example.date:
        features += encode_feature("date", date_text(example.date))
    if example.url:
        features += encode_feature("url", example.url)
    return wrap_features(features)


@functools.lru_cache(maxsize=1 << 14)
def _header_if_only_text(total: int) -> bytes | None:
    for size in range(total, max(total - 40, -1), -1):
        feature = _feature_header("text", size)
        if len(header := field_header(1, len(feature) + size) + feature) + size == total:
            return header
    return None


def decode_example(data: bytes) -> Example:
    """Passes over features it does not know, so a dataset may hold more."""
    if (header := _header_if_only_text(len(data))) and data.startswith(header):
        return Example(data[len(header) :].decode())
    values = {}
    for name, start in _entries(data, *field_span(data, 0)):
        for _ in range(3):  # entry.value.bytes_list.value
            start, stop = field_span(data, start)
        values[name] = data[start:stop].decode()
    turns = json.loads(values["messages"]) if "messages" in values else ()
    return Example(
        values["text"],
        datetime.fromisoformat(values["date"]) if "date" in values else None,
        values.get("url"),
        tuple(Message(turn["role"], turn["content"]) for turn in turns) or None,
        values.get("label"),
        json.loads(values["fields"]) if "fields" in values else None,
    )


def features_json(others: Iterable[str] = ()) -> bytes:
    """The examples' schema, as TensorFlow Datasets reads it. It demands each listed feature of every example."""
    text = {"pythonClassName": f"{_TFDS}.text_feature.Text", "text": {}}
    schema = {
        "featuresDict": {"features": dict.fromkeys(sorted(["text", *others]), text)},
        "pythonClassName": f"{_TFDS}.features_dict.FeaturesDict",
    }
    return (json.dumps(schema, indent=2) + "\n").encode()


def listed_features(schema: bytes) -> list[str]:
    """The names in what `features_json` wrote."""
    return list(json.loads(schema)["featuresDict"]["features"])
