"""A streamed JSON array or run of indented objects reads as `json.loads` reads it whole."""

import json
import random

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import json_values
from pipelines.formats.json_values import read_objects

# As JSON text, since the spelling of a number must survive.
NUMBERS = ["17", "-0", "17.000", "12e45", "1e+05", "0.0000001", "123456789012345678901234567890"]
CONSTANTS = ["NaN", "-Infinity", "null", "true"]
STRINGS = ['""', '"é"', r'"}, {\"\\"', r'"a\nb"', '"raw\ttab"', r'"\ud83d\ude00"', r'"lone \ud83d"', r'"\ud83d\u0041"']
KEYS = ['"user"', '"text"', '"]"']  # few, so that they repeat


def random_value(rng, depth):
    kind = rng.choice(["scalar", "scalar", "array", "object"]) if depth < 3 else "scalar"
    if kind == "scalar":
        return rng.choice(NUMBERS + CONSTANTS + STRINGS)
    if kind == "array":
        return "[" + ",".join(random_value(rng, depth + 1) for _ in range(rng.randrange(3))) + "]"
    return random_object(rng, depth + 1)


def random_object(rng, depth=0):
    pairs = [f"{rng.choice(KEYS)}: {random_value(rng, depth)}" for _ in range(rng.randrange(4))]
    return "{" + rng.choice([",", ",\n  ", " ,\r\n"]).join(pairs) + "}"


def random_array(rng):
    return "[" + ",\n".join(random_object(rng) for _ in range(3)) + "]"


def loads(text):
    return json.loads(
        text, parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=tuple, strict=False
    )


@pytest.fixture
def stream(save, monkeypatch):
    def objects(content, chunk_chars, encoding="utf-8"):
        monkeypatch.setattr(json_values, "_CHUNK_CHARS", chunk_chars)
        return list(read_objects(UPath(save("a.json", content)), encoding))

    return objects


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("opening", "separator", "closing"), [("[", ",", "]"), ("[\n", ",\n", "\n]\n"), ("", "\n", "")]
)
def test_objects_and_their_lines_do_not_depend_on_where_chunks_end(stream, encoding, opening, separator, closing):
    rng = random.Random(0)
    for _ in range(20):
        text, expected = opening, []
        for index in range(rng.randrange(6)):
            text += separator if index else ""
            object_text = random_object(rng)
            expected.append((1 + text.count("\n"), loads(object_text)))
            text += object_text
        assert stream((text + closing).encode(encoding), rng.randint(1, 100), encoding) == expected


def test_an_array_cut_short_anywhere_is_refused(stream):
    rng = random.Random(0)
    for _ in range(3):
        text = random_array(rng)
        for length in range(1, len(text)):
            with pytest.raises(DataError, match="truncated"):
                stream(text[:length], rng.randint(1, 100))


def test_a_damaged_array_never_crashes_and_reads_right_if_it_is_still_json(stream):
    rng, still_valid = random.Random(0), 0
    for _ in range(300):
        data = bytearray(random_array(rng).encode())
        position = rng.randrange(1, len(data))
        data[position : position + rng.randint(0, 1)] = [rng.choice(b'\0\n",[]{}\\ 0e\xff')]
        try:
            objects = [json_object for _, json_object in stream(bytes(data), rng.randint(1, 100))]
        except DataError:
            objects = None
        try:
            expected = loads(data.decode(errors="surrogateescape").replace("\r\n", "\n").replace("\r", "\n"))
        except json.JSONDecodeError:
            continue
        assert objects == expected
        still_valid += 1
    assert still_valid > 50
