"""The few pieces of the protobuf and TFRecord encodings that the format uses.

They are written by hand because protobuf does not promise the same bytes from one version to the next,
and because the index needs to know at which byte each example starts.
"""

import struct

import google_crc32c

RECORD_HEADER_BYTES = 12  # before a TFRecord's payload: its length, and the checksum of that length
_ONE_BYTE = [bytes([number]) for number in range(0x80)]
_LENGTH_DELIMITED = 2  # protobuf's wire type for strings, bytes and nested messages


def field_header(number: int, size: int) -> bytes:
    """Returns the bytes that precede a value of `size` bytes in the length-delimited protobuf field `number`.

    They are the field's tag, and then the size as a varint: seven bits in each byte, lowest first.
    """
    header = _ONE_BYTE[number << 3 | _LENGTH_DELIMITED]
    while size >= 0x80:
        header += bytes((size & 0x7F | 0x80,))
        size >>= 7
    return header + _ONE_BYTE[size]


def nested_header(field_numbers: tuple[int, ...], size: int) -> bytes:
    """Returns the bytes that precede a value of `size` bytes that is alone in nested fields, given outermost first."""
    header = b""
    for number in reversed(field_numbers):
        header = field_header(number, size + len(header)) + header
    return header


def field_span(data: bytes, position: int) -> tuple[int, int]:
    """Returns the start and end of the value of the length-delimited field whose one-byte tag is at `position`."""
    position += 1
    size = shift = 0
    while (byte := data[position]) >= 0x80:
        size |= (byte & 0x7F) << shift
        shift += 7
        position += 1
    start = position + 1
    return start, start + (size | byte << shift)


def masked_crc(data: bytes) -> bytes:
    """Returns the checksum that TFRecord stores: the CRC-32C, rotated and with a constant added."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def tfrecord(payload: bytes) -> bytes:
    """Returns the payload framed as one record of a TFRecord file."""
    length = struct.pack("<Q", len(payload))
    return b"".join((length, masked_crc(length), payload, masked_crc(payload)))
