"""One example, and its stored form: a serialized `tf.Example` whose features each hold one UTF-8 string."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol, Self

from pipelines.dataset.extras import TupleWithExtras
from pipelines.dataset.wire import field_header, field_span, nested_header

FEATURES_FILE = "features.json"
PAIR_FIELD = "text_pair"  # the key in an example's `fields` that holds the second text of a pair
FEATURE_NAMES = ("text", "messages", "tools", "documents", "label", "fields", "date", "url")  # in the order stored
ASSISTANT_ROLE = "assistant"
KNOWN_ROLES = ("system", "user", ASSISTANT_ROLE, "tool")
# A `tf.Example` is a map from names to features. A key is a name as it is encoded in that map.
_KEY_BY_NAME = {name: field_header(1, len(name)) + name.encode() for name in FEATURE_NAMES}
_NAME_BY_KEY = {key: name for name, key in _KEY_BY_NAME.items()}
_MAX_HEADER_BYTES = 40  # a bound on what precedes the text in an example that has no other feature
_TFDS_FEATURES_PACKAGE = "tensorflow_datasets.core.features"
_to_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


JsonObjects = tuple[Mapping[str, Any], ...]


class ToolCall(NamedTuple):
    """The assistant's request to run one tool."""

    name: str
    arguments: Mapping[str, Any]  # JSON values, by the parameter's name
    id: str | None = None  # what its result gives as `tool_call_id`

    def to_json(self) -> dict[str, Any]:
        """Returns the call as a chat template expects it."""
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return call | {"id": self.id} if self.id else call


class _RoleAndContent(NamedTuple):
    role: str
    content: str


class Message(TupleWithExtras, _RoleAndContent):
    """One turn of a chat. It unpacks to (role, content), and has the rest as attributes."""

    tool_calls: tuple[ToolCall, ...] = ()  # in an assistant's turn, whose content may then be empty
    tool_call_id: str | None = None  # in a tool's turn: the call that it answers
    name: str | None = None  # in a tool's turn: the tool's name

    def __new__(
        cls,
        role: str,
        content: str,
        *,
        tool_calls: Sequence[ToolCall] = (),
        tool_call_id: str | None = None,
        name: str | None = None,
    ) -> Self:
        message = tuple.__new__(cls, (role, content))
        if tool_calls or tool_call_id or name:
            message._set_extras(tool_calls=tuple(tool_calls), tool_call_id=tool_call_id, name=name)
        return message

    def to_json(self) -> dict[str, Any]:
        """Returns the turn as it is stored, and as `apply_chat_template` takes it."""
        turn = {"role": self.role, "content": self.content, **vars(self)}
        if self.tool_calls:
            turn["tool_calls"] = [call.to_json() for call in self.tool_calls]
        return turn

    @classmethod
    def from_json(cls, turn: Mapping[str, Any]) -> Self:
        """Returns the turn that `to_json` gave this for."""
        calls = [
            ToolCall(call["function"]["name"], call["function"]["arguments"], call.get("id"))
            for call in turn.get("tool_calls", ())
        ]
        return cls(
            turn["role"],
            turn["content"],
            tool_calls=calls,
            tool_call_id=turn.get("tool_call_id"),
            name=turn.get("name"),
        )


class _ExampleItems(NamedTuple):
    text: str
    date: datetime | None = None  # in UTC
    url: str | None = None
    messages: tuple[Message, ...] | None = None  # the turns of a chat, of which `text` is a plain rendering
    label: str | None = None
    fields: Mapping[str, str] | None = None  # other fields of the input, by name


class Example(TupleWithExtras, _ExampleItems):
    """One text of a dataset, with whatever else is known about it.

    It unpacks to (text, date, url, messages, label, fields), and has the rest as attributes.
    """

    tools: JsonObjects | None = None  # the definitions of the tools that a chat's assistant may call
    documents: JsonObjects | None = None  # the documents that it may draw on

    def __new__(
        cls,
        text: str,
        date: datetime | None = None,
        url: str | None = None,
        messages: tuple[Message, ...] | None = None,
        label: str | None = None,
        fields: Mapping[str, str] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
    ) -> Self:
        example = tuple.__new__(cls, (text, date, url, messages, label, fields))
        if tools or documents:
            example._set_extras(tools=tuple(tools or ()), documents=tuple(documents or ()))
        return example


class _Structured(Protocol):
    """An example, or a record that is to become one."""

    @property
    def messages(self) -> Sequence[Message] | None: ...
    @property
    def label(self) -> str | None: ...
    @property
    def fields(self) -> Mapping[str, str] | None: ...
    @property
    def tools(self) -> JsonObjects | None: ...
    @property
    def documents(self) -> JsonObjects | None: ...


@functools.lru_cache(maxsize=1 << 14)
def _feature_header(name: str, size: int) -> bytes:
    """Returns the bytes that precede a value of `size` bytes in the feature `name`."""
    entry = _KEY_BY_NAME[name] + nested_header((2, 1, 1), size)  # entry.value.bytes_list.value
    return field_header(1, len(entry) + size) + entry  # Features.feature


@functools.lru_cache(maxsize=1 << 14)
def _example_header(size: int) -> bytes:
    """Returns the bytes that precede `size` bytes of encoded features in an example."""
    return field_header(1, size)  # Example.features


def encode_feature(name: str, value: str) -> bytes:
    """Returns one encoded feature. Encoded features can be concatenated, and then given to `wrap_features`."""
    data = value.encode()
    return _feature_header(name, len(data)) + data


def wrap_features(features: bytes) -> bytes:
    """Returns the serialized `tf.Example` that holds these concatenated, encoded features."""
    return _example_header(len(features)) + features


def features_after_text(features: bytes) -> dict[str, str]:
    """Returns name -> value for these encoded features, except for the text, which must come first."""
    _, text_end = field_span(features, 0)
    if text_end >= len(features):
        return {}
    return _decode_features(features, text_end, len(features))


def _decode_features(data: bytes, position: int, end: int) -> dict[str, str]:
    """Returns name -> value for each known feature in `data[position:end]`."""
    values = {}
    for name, start in _find_features(data, position, end):
        for _ in range(3):  # step into entry.value.bytes_list.value
            start, value_end = field_span(data, start)
        values[name] = data[start:value_end].decode()
    return values


def _find_features(data: bytes, position: int, end: int) -> Iterator[tuple[str, int]]:
    """Yields the name of each known feature in `data[position:end]`, and where the field with its value starts."""
    while position < end:
        entry_start, position = field_span(data, position)
        _, key_end = field_span(data, entry_start)
        if name := _NAME_BY_KEY.get(data[entry_start:key_end]):
            yield name, key_end


def format_date(date: datetime) -> str:
    """Returns the date as it is stored, as in 2024-01-31T09:30:00Z.

    The length is fixed, so sorting these strings sorts the dates.
    """
    return date.astimezone(UTC).isoformat(timespec="seconds")[:19] + "Z"


def encode_structure(example: _Structured) -> bytes:
    """Returns the encoded features that follow the text, leaving out the empty ones.

    These and the text decide whether two examples are duplicates. The date and the URL do not.
    """
    features = b""
    if example.messages:
        # A program may give a turn as a plain (role, content) pair.
        turns = [turn if isinstance(turn, Message) else Message(*turn) for turn in example.messages]
        features += encode_feature("messages", _to_compact_json([turn.to_json() for turn in turns]))
    if example.tools:
        features += encode_feature("tools", _to_compact_json(example.tools))
    if example.documents:
        features += encode_feature("documents", _to_compact_json(example.documents))
    if example.label:
        features += encode_feature("label", example.label)
    if example.fields:
        features += encode_feature("fields", _to_compact_json(dict(sorted(example.fields.items()))))
    return features


def encode_example(example: Example | str) -> bytes:
    """Returns the example as a serialized `tf.Example`. A string stands for an example with only a text."""
    if isinstance(example, str):
        return wrap_features(encode_feature("text", example))
    features = encode_feature("text", example.text) + encode_structure(example)
    if example.date:
        features += encode_feature("date", format_date(example.date))
    if example.url:
        features += encode_feature("url", example.url)
    return wrap_features(features)


@functools.lru_cache(maxsize=1 << 14)
def _text_only_header(example_size: int) -> bytes | None:
    """Returns the bytes before the text in a text-only example of this size, or None if none has this size."""
    for text_size in range(example_size, max(example_size - _MAX_HEADER_BYTES, -1), -1):
        feature_header = _feature_header("text", text_size)
        header = field_header(1, len(feature_header) + text_size) + feature_header
        if len(header) + text_size == example_size:
            return header
    return None


def decode_example(data: bytes) -> Example:
    """Decodes a serialized `tf.Example`. Unknown features are skipped, so the format can gain new ones."""
    # The fast path: an example that has only a text needs no parsing.
    header = _text_only_header(len(data))
    if header and data.startswith(header):
        return Example(data[len(header) :].decode())

    values = _decode_features(data, *field_span(data, 0))
    turns = json.loads(values["messages"]) if "messages" in values else ()
    messages = tuple(map(Message.from_json, turns)) if turns else None
    return Example(
        values["text"],
        datetime.fromisoformat(values["date"]) if "date" in values else None,
        values.get("url"),
        messages,
        values.get("label"),
        json.loads(values["fields"]) if "fields" in values else None,
        tools=json.loads(values["tools"]) if "tools" in values else None,
        documents=json.loads(values["documents"]) if "documents" in values else None,
    )


def encode_schema(optional_features: Iterable[str] = ()) -> bytes:
    """Returns the content of features.json: the examples' schema, as TensorFlow Datasets reads it.

    That library requires each listed feature in every example, so pass only features that all examples have.
    """
    text_feature = {"pythonClassName": f"{_TFDS_FEATURES_PACKAGE}.text_feature.Text", "text": {}}
    names = sorted(["text", *optional_features])
    schema = {
        "featuresDict": {"features": dict.fromkeys(names, text_feature)},
        "pythonClassName": f"{_TFDS_FEATURES_PACKAGE}.features_dict.FeaturesDict",
    }
    return (json.dumps(schema, indent=2) + "\n").encode()


def feature_names_in_schema(schema: bytes) -> list[str]:
    """Returns the names of the features in a schema that `encode_schema` made."""
    return list(json.loads(schema)["featuresDict"]["features"])
