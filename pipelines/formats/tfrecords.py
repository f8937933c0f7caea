"""Reads TFRecord files of `tf.Example`s and of Dataset Grouper's groups, without TensorFlow."""

import functools
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.wire import RECORD_HEADER_BYTES
from pipelines.dataset.wire import masked_crc as masked_crc
from pipelines.formats.inputs import open_bytes, plain_name
from pipelines.records.record import MAX_RECORD_SIZE

MAX_GROUP_SIZE = 2**31 - 1  # the most that one protobuf message can hold

Values = list[bytes] | list[int] | list[float]

_FILE_NAME = re.compile(r".*\.tfrecords?(?:-\d+(?:-of-\d+)?)?")
_Field = descriptor_pb2.FieldDescriptorProto
# TensorFlow's example.proto and feature.proto, as they lie on the wire: a map is a list of entries.
# A message's fields are numbered from 1, and each is (name, type, whether it repeats).
_MESSAGES: dict[str, list[tuple[str, Any, bool]]] = {
    "BytesList": [("value", _Field.TYPE_BYTES, True)],
    "FloatList": [("value", _Field.TYPE_FLOAT, True)],
    "Int64List": [("value", _Field.TYPE_INT64, True)],
    "Feature": [("bytes", "BytesList", False), ("floats", "FloatList", False), ("ints", "Int64List", False)],
    "FeatureEntry": [("key", _Field.TYPE_STRING, False), ("value", "Feature", False)],
    "Features": [("entries", "FeatureEntry", True)],
    "Example": [("features", "Features", False)],
    "FeatureList": [("features", "Feature", True)],
    "ListEntry": [("key", _Field.TYPE_STRING, False), ("value", "FeatureList", False)],
    "FeatureLists": [("entries", "ListEntry", True)],
    "SequenceExample": [("context", "Features", False), ("lists", "FeatureLists", False)],
}


def is_tfrecord(file: UPath) -> bool:
    """By its name, as in `c4-train.tfrecord-00000-of-01024`."""
    return _FILE_NAME.fullmatch(plain_name(file)) is not None


def read_records(file: UPath, limit: int = MAX_RECORD_SIZE) -> Iterator[tuple[int, bytes]]:
    """Each record with its number, from 1. Raises DataError if the file is damaged, or a record is over `limit`."""
    number = 1

    def refusal(problem: str, remedy: str = "Download or write it again") -> DataError:
        return DataError(f"{file}, record {number}: {problem}. {remedy}.")

    with open_bytes(file, lambda: number) as stream:
        while header := stream.read(RECORD_HEADER_BYTES):
            if len(header) < RECORD_HEADER_BYTES:
                raise refusal("the file is truncated")
            if masked_crc(header[:8]) != header[8:]:
                raise refusal("the file is damaged or is not TFRecord", "If it is gzipped, add .gz to its name")
            (size,) = struct.unpack_from("<Q", header)
            if size > limit:
                raise refusal(f"it is over the limit of {limit / 2**20:,.0f} MiB", "Cut it into several records")
            payload, checksum = stream.read(size), stream.read(4)
            if len(checksum) < 4:
                raise refusal("the file is truncated")
            if masked_crc(payload) != checksum:
                raise refusal("the file is damaged (a checksum is wrong)")
            yield number, payload
            number += 1


def parse_example(data: bytes) -> dict[str, Values] | None:
    """Every feature of a serialized `tf.Example`, or None if `data` is not one."""
    try:
        entries = _classes()["Example"].FromString(data).features.entries
    except DecodeError:
        return None
    return {entry.key: _values(entry.value) for entry in entries}


def parse_group(data: bytes) -> list[bytes] | None:
    """The serialized examples in one of Dataset Grouper's records, or None if `data` is not one."""
    try:
        entries = _classes()["SequenceExample"].FromString(data).lists.entries
    except DecodeError:
        return None
    for entry in entries:
        if entry.key == "serialized_bytes":
            return [example for feature in entry.value.features for example in feature.bytes.value]
    return None


def _values(feature: Any) -> Values:
    return feature.bytes.value[:] or feature.ints.value[:] or feature.floats.value[:]


@functools.cache
def _classes() -> Mapping[str, Any]:
    """In a pool of their own, so they cannot clash with TensorFlow's in a process that has both."""
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=name)
        for number, (field, kind, repeats) in enumerate(fields, 1):
            typed = {"type": _Field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            label = _Field.LABEL_REPEATED if repeats else _Field.LABEL_OPTIONAL
            message.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([schema])
