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
from pipelines.dataset.wire import RECORD_HEADER_BYTES, masked_crc
from pipelines.formats.inputs import open_bytes, plain_name
from pipelines.records.record import MAX_RECORD_SIZE

MAX_GROUP_SIZE = 2**31 - 1  # the most that one protobuf message can hold

FeatureValues = list[bytes] | list[int] | list[float]  # what one feature of a `tf.Example` holds

_FILE_NAME = re.compile(r".*\.tfrecords?(?:-\d+(?:-of-\d+)?)?")
_ProtoField = descriptor_pb2.FieldDescriptorProto
# TensorFlow's example.proto and feature.proto, as they lie on the wire: a map is a list of entries.
# A message's fields are numbered from 1, and each is (name, type, whether it repeats).
_MESSAGES: dict[str, list[tuple[str, Any, bool]]] = {
    "BytesList": [("value", _ProtoField.TYPE_BYTES, True)],
    "FloatList": [("value", _ProtoField.TYPE_FLOAT, True)],
    "Int64List": [("value", _ProtoField.TYPE_INT64, True)],
    "Feature": [("bytes", "BytesList", False), ("floats", "FloatList", False), ("ints", "Int64List", False)],
    "FeatureEntry": [("key", _ProtoField.TYPE_STRING, False), ("value", "Feature", False)],
    "Features": [("entries", "FeatureEntry", True)],
    "Example": [("features", "Features", False)],
    "FeatureList": [("features", "Feature", True)],
    "ListEntry": [("key", _ProtoField.TYPE_STRING, False), ("value", "FeatureList", False)],
    "FeatureLists": [("entries", "ListEntry", True)],
    "SequenceExample": [("context", "Features", False), ("lists", "FeatureLists", False)],
}


def is_tfrecord(file: UPath) -> bool:
    """Returns whether the file is named as a TFRecord file is, as in `c4-train.tfrecord-00000-of-01024`."""
    return _FILE_NAME.fullmatch(plain_name(file)) is not None


def read_records(file: UPath, limit: int = MAX_RECORD_SIZE) -> Iterator[tuple[int, bytes]]:
    """Yields the bytes of each record with its number, counted from 1.

    Raises DataError if the file is damaged, or a record is over `limit` bytes.
    """
    number = 1

    def record_error(problem: str, remedy: str = "Download or write it again") -> DataError:
        return DataError(f"{file}, record {number}: {problem}. {remedy}.")

    with open_bytes(file, lambda: number) as stream:
        while header := stream.read(RECORD_HEADER_BYTES):
            if len(header) < RECORD_HEADER_BYTES:
                raise record_error("the file is truncated")
            size_bytes, size_checksum = header[:8], header[8:]
            if masked_crc(size_bytes) != size_checksum:
                raise record_error("the file is damaged or is not TFRecord", "If it is gzipped, add .gz to its name")
            (size,) = struct.unpack("<Q", size_bytes)
            if size > limit:
                raise record_error(f"it is over the limit of {limit / 2**20:,.0f} MiB", "Cut it into several records")
            payload = stream.read(size)
            checksum = stream.read(4)
            if len(checksum) < 4:
                raise record_error("the file is truncated")
            if masked_crc(payload) != checksum:
                raise record_error("the file is damaged (a checksum is wrong)")
            yield number, payload
            number += 1


def parse_example(data: bytes) -> dict[str, FeatureValues] | None:
    """Returns every feature of a serialized `tf.Example`, or None if `data` is not one."""
    try:
        entries = _message_classes()["Example"].FromString(data).features.entries
    except DecodeError:
        return None
    return {entry.key: _feature_values(entry.value) for entry in entries}


def parse_group(data: bytes) -> list[bytes] | None:
    """Returns the serialized examples in one of Dataset Grouper's records, or None if `data` is not one."""
    try:
        entries = _message_classes()["SequenceExample"].FromString(data).lists.entries
    except DecodeError:
        return None
    for entry in entries:
        if entry.key == "serialized_bytes":
            examples: list[bytes] = []
            for feature in entry.value.features:
                examples.extend(feature.bytes.value)
            return examples
    return None


def _feature_values(feature: Any) -> FeatureValues:
    """Returns whichever of the feature's three lists is filled, or an empty list."""
    if byte_strings := feature.bytes.value[:]:
        return byte_strings
    if integers := feature.ints.value[:]:
        return integers
    return feature.floats.value[:]


@functools.cache
def _message_classes() -> Mapping[str, Any]:
    """Returns the protobuf class of each of _MESSAGES, by name.

    They live in a pool of their own, so they cannot clash with TensorFlow's in a process that has both.
    """
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=message_name)
        for number, (field_name, field_type, repeats) in enumerate(fields, 1):
            label = _ProtoField.LABEL_REPEATED if repeats else _ProtoField.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if isinstance(field_type, str):
                field.type = _ProtoField.TYPE_MESSAGE
                field.type_name = f".{field_type}"
            else:
                field.type = field_type
    return message_factory.GetMessages([schema])
