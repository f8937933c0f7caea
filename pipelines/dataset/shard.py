"""Writes one shard: its TFRecord file, and the index that locates each example in it."""

import functools
import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence

import google_crc32c
import numpy as np
from upath import UPath

from pipelines.dataset.manifest import Shard, StoredFile
from pipelines.dataset.wire import RECORD_HEADER_BYTES, field_header, nested_header, tfrecord

USER_ID_BYTES = 16
# An index is a table of users followed by a table of examples. NumPy reads their rows, and `struct` writes them.
USER_ROW = np.dtype([("id", f"V{USER_ID_BYTES}"), ("examples", "<u8")])
EXAMPLE_ROW = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32c", "<u4")])
_pack_user_row = struct.Struct(f"<{USER_ID_BYTES}sQ").pack
_pack_example_row = struct.Struct("<QII").pack
# The encoded name of the feature list in which Dataset Grouper looks for a user's examples.
_FEATURE_LIST_KEY = field_header(1, 16) + b"serialized_bytes"

UserExamples = tuple[bytes, Sequence[bytes]]  # a user's hash and their serialized examples


def hash_user(key: str) -> bytes:
    """Returns the hash that a dataset stores in place of a user's id."""
    return hashlib.sha256(key.encode()).digest()[:USER_ID_BYTES]


@functools.lru_cache(maxsize=1 << 14)
def _list_item_header(size: int) -> bytes:
    """Returns the bytes that precede an example of `size` bytes in a feature list."""
    return nested_header((1, 1, 1), size)  # FeatureList.feature.bytes_list.value


def _encode_sequence_example(examples: Sequence[bytes]) -> tuple[bytes, list[int]]:
    """Returns one user's serialized `SequenceExample`, and where each example starts in it."""
    chunks = []
    starts = []
    list_size = 0
    for example in examples:
        item_header = _list_item_header(len(example))
        chunks += [item_header, example]
        starts.append(list_size + len(item_header))
        list_size += len(item_header) + len(example)
    entry = _FEATURE_LIST_KEY + field_header(2, list_size)
    header = nested_header((2, 1), len(entry) + list_size) + entry  # SequenceExample.feature_lists.feature_list
    return b"".join([header, *chunks]), [len(header) + start for start in starts]


def store_file(path: UPath, chunks: Iterable[bytes]) -> StoredFile:
    """Writes the chunks to a file, and returns its entry for the manifest.

    The file is written in one piece, so that a failed or repeated attempt cannot leave a truncated one in a bucket.
    """
    data = b"".join(chunks)
    path.fs.pipe_file(path.path, data)
    return StoredFile(name=path.name, size=len(data), sha256=hashlib.sha256(data).hexdigest())


def shard_suffix(shard_number: int, shard_count: int) -> str:
    """Returns how the names of a shard's files end, as in `00002-of-00010`."""
    return f"{shard_number:05d}-of-{shard_count:05d}"


def write_shard(
    folder: UPath, split: str, shard_number: int, shard_count: int, users: Iterable[UserExamples], *, public: bool
) -> Shard:
    """Writes one shard of a split, and returns its entry for the manifest.

    The TFRecord file has a record for each user. In a public corpus it has a record for each example, and the index
    lists no users.
    """
    user_table = bytearray()
    example_table = bytearray()

    def encode_and_index() -> Iterator[bytes]:
        """Yields each TFRecord record, and adds its rows to the two tables."""
        offset = 0
        for user_hash, examples in users:
            if not public:
                user_table.extend(_pack_user_row(user_hash, len(examples)))
            examples_by_payload = [[example] for example in examples] if public else [examples]
            for in_payload in examples_by_payload:
                if public:
                    payload, starts = in_payload[0], [0]
                else:
                    payload, starts = _encode_sequence_example(in_payload)
                for example, start in zip(in_payload, starts, strict=True):
                    start_in_file = offset + RECORD_HEADER_BYTES + start
                    example_table.extend(_pack_example_row(start_in_file, len(example), google_crc32c.value(example)))
                framed = tfrecord(payload)
                offset += len(framed)
                yield framed

    suffix = shard_suffix(shard_number, shard_count)
    tfrecord_file = store_file(folder / f"{split}.tfrecord-{suffix}", encode_and_index())
    index_file = store_file(folder / f"{split}.index-{suffix}", [bytes(user_table), bytes(example_table)])
    return Shard(
        records=tfrecord_file,
        index=index_file,
        users=len(user_table) // USER_ROW.itemsize,
        examples=len(example_table) // EXAMPLE_ROW.itemsize,
    )
