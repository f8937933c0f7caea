"""Data travels between Beam steps in compressed blocks.

Beam pays a fixed cost for each element, and the local runner holds every shuffle in memory.
"""

import pickle
from typing import Any

import pyarrow as pa

BLOCK_BYTES = 4 << 20


def pack(entries: list[Any]) -> bytes:
    data = pickle.dumps(entries)
    return len(data).to_bytes(8, "little") + pa.compress(data, "zstd", asbytes=True)


def unpack(block: bytes) -> list[Any]:
    return pickle.loads(pa.decompress(memoryview(block)[8:], int.from_bytes(block[:8], "little"), "zstd"))
