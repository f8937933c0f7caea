"""Reads tool calls, their results and tool definitions, in the forms that the common APIs and exports write.

Each becomes the form that transformers' chat templates take. What cannot be read raises BadRow, so that it is counted.

That includes a call or a definition without a name, arguments that are not a JSON object, and a call by anyone but the
assistant. A result is kept even if it is empty. NaN and Infinity become null.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pipelines.dataset import Message, ToolCall
from pipelines.formats.cells import BadRow, CellValues
from pipelines.formats.fields import Field, name_key
from pipelines.formats.nested import object_fields, parse_nested, to_json_value

TOOL = "tool"
# Keys and types are compared as `name_key` spells them. They are OpenAI's, Anthropic's and Gemini's, in this order.
_ARGUMENTS_KEYS = ("arguments", "input", "args", "parameters")
_SCHEMA_KEYS = ("parameters", "inputschema", "parametersjsonschema")
_MEDIA_TYPES = ("image", "imageurl", "inputimage", "inputaudio", "file", "document")
_NAMES_A_TOOL = re.compile("tool|function")
_OPENS_OBJECTS = re.compile(r"\s*(\[\s*)?\{")
_NO_TOOLS = re.compile(r"\s*(\[\s*\]|null|none|nan|n/?a|\\N|\d*)\s*", re.IGNORECASE)  # an empty cell, or a count

Fields = dict[str, Any]  # an object's values, by normalised key


def calls_in_turn(turn: Fields) -> list[ToolCall]:
    """Returns the calls under a turn's `tool_calls`, or under the older `function_call`."""
    return [call for key in ("toolcalls", "functioncall") for call in read_calls(turn.get(key))]


def read_calls(value: object) -> list[ToolCall]:
    """Returns the calls in a list of them, or in a single one. Either may be written out as text."""
    return [_read_call(object_fields(item, "a tool call")) for item in _as_list(value, "the tool calls")]


def _read_call(call: Fields) -> ToolCall:
    function = object_fields(call["function"], "a tool call's function") if call.get("function") else call
    name = _identifier(function.get("name"))
    if not name:
        raise BadRow("a tool call names no function")
    arguments = next((function[key] for key in _ARGUMENTS_KEYS if function.get(key)), None)
    if isinstance(arguments, str):
        arguments = parse_nested(arguments, "a tool call's arguments")
    arguments = to_json_value(arguments, "a tool call's arguments")
    if arguments is not None and not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments are not an object")
    return ToolCall(name, arguments or {}, _identifier(call.get("callid") or call.get("id")))


def tool_use_in_parts(content: object, strict: bool = True) -> Iterator[ToolCall | Message]:
    """Yields the calls and the results among the parts of a turn's content.

    If `strict`, a part that speaks of tools in an unknown form raises BadRow.
    """
    for item in content if isinstance(content, list) else [content]:
        if not isinstance(item, dict | tuple):
            continue
        part = {key: value for key, value in object_fields(item, "a turn").items() if value is not None}
        kind = _type_of(part)
        if kind == "tooluse":
            yield _read_call(part)
        elif kind == "toolresult":
            yield result_turn(part, part.get("content"))
        elif "functioncall" in part:
            yield from read_calls(part["functioncall"])
        elif "functionresponse" in part:
            result = object_fields(part["functionresponse"], "a tool's result")
            yield result_turn(result | {"toolcallid": result.get("id")}, result.get("response"))
        elif strict and "text" not in part and _NAMES_A_TOOL.search(" ".join([kind, *part])):
            raise BadRow("a turn has a tool call or a result in an unknown form; write it as OpenAI's API does")


def result_turn(result: Fields, content: object) -> Message:
    """Returns the turn for a tool's result. Content that is data, and not text, is written as JSON."""
    call_id = _identifier(result.get("toolcallid") or result.get("tooluseid"))
    return Message(TOOL, _result_text(content), tool_call_id=call_id, name=_identifier(result.get("name")))


def _result_text(content: object) -> str:
    if content is None or isinstance(content, str):
        return str(content or "")
    value = to_json_value(content, "a tool's result")
    parts = value if isinstance(value, list) else [value]
    if parts and all(map(_is_content_part, parts)):
        texts = [part if isinstance(part, str) else _text_in(part) for part in parts]
        return "\n".join(str(text) for text in texts if text is not None)
    return json.dumps(value, ensure_ascii=False)


def _is_content_part(value: object) -> bool:
    """Returns whether this is a piece of text or an attachment, as opposed to data that a tool returned."""
    if not isinstance(value, dict):
        return isinstance(value, str)
    if _type_of(value) == "text":
        return value.keys() <= {"type", "text"} or _text_in(value) is not None
    return _type_of(value) in _MEDIA_TYPES or value.keys() == {"text"}


def _text_in(part: Fields) -> object:
    keys = ("text", "value", "content") if _type_of(part) == "text" else ("text",)
    return next((part[key] for key in keys if part.get(key) is not None), None)


def holds_objects(value: object) -> bool:
    """Returns whether a cell is an object or a list of them, or opens like one that is written out as text."""
    if isinstance(value, str):
        return bool(_OPENS_OBJECTS.match(value))
    return any(map(holds_objects, value)) if isinstance(value, list) else isinstance(value, dict | tuple)


def cells_with_definitions(field: Field, values: CellValues, turns: Sequence[Message]) -> CellValues:
    """Returns those of a row's cells that are to be read as tool definitions.

    A field that no option named may be about something else, such as "hammer, saw", unless the chat has calls.
    """
    if not field.optional:
        return values
    others = [value for value in values if value and not holds_objects(value)]
    if any(not _NO_TOOLS.fullmatch(str(value)) for value in others) and any(turn.tool_calls for turn in turns):
        raise BadRow(f"the tool definitions in {field.name!r} are not JSON objects; write them so, or rename the field")
    return list(filter(holds_objects, values))


def read_definitions(value: object) -> list[dict[str, Any]]:
    """Returns a row's tools, each as {"type": "function", "function": {"name", "description", "parameters"}}."""
    definitions: list[dict[str, Any]] = []
    for item in _as_list(value, "the tool definitions"):
        tool = object_fields(item, "a tool definition")
        functions = tool.get("functiondeclarations") or tool.get("function") or item
        definitions += map(_read_definition, _as_list(functions, "the tool definitions"))
    return definitions


def _read_definition(item: object) -> dict[str, Any]:
    written = to_json_value(item, "a tool definition")
    if not isinstance(written, dict):
        raise BadRow("a tool definition is not an object")
    function: dict[str, Any] = {}
    for key, value in written.items():
        if name_key(key) in _SCHEMA_KEYS and value is not None:
            function["parameters"] = _read_schema(value)
        elif value is not None and (key, value) != ("type", "function"):
            function[key] = value
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BadRow("a tool definition names no function")
    usual_keys = {key: function[key] for key in ("name", "description", "parameters") if key in function}
    return {"type": "function", "function": usual_keys | function}


def _read_schema(value: object) -> object:
    """Returns a tool's parameters. Parquet files often hold them as text, since each tool's differ."""
    what = "a tool's parameters"
    if isinstance(value, str):
        return to_json_value(parse_nested(value, what), what) or {}
    return value


def read_documents(value: object) -> list[dict[str, Any]]:
    """Returns a row's documents, which are objects such as {"title", "text"}."""
    documents = [to_json_value(item, "a document") for item in _as_list(value, "the documents")]
    if not all(isinstance(document, dict) for document in documents):
        raise BadRow("a document is not an object")
    return documents


def _as_list(value: object, what: str) -> list[Any]:
    """Returns a list's items, a lone object as one item, and none for a null. Text is parsed, at either level."""
    if isinstance(value, str):
        value = parse_nested(value, what)
    items = value if isinstance(value, list) else [value]
    return [parse_nested(item, what) if isinstance(item, str) else item for item in items if item is not None]


def _type_of(part: Fields) -> str:
    kind = part.get("type")
    return name_key(kind) if isinstance(kind, str) else ""


def _identifier(value: object) -> str | None:
    """Returns a name or an id as text, or None if there is none."""
    if value is None:
        return None
    if not isinstance(value, str | int):
        raise BadRow("a tool's name, or a call's id, is not text")
    return to_json_value(str(value).strip(), "a tool's name, or a call's id,") or None
