"""Packs lists into compressed blocks, the form in which data travels between Beam steps.

Blocks save time because Beam pays a fixed cost for each element. They are compressed because a local job holds
every shuffle in memory or on its disk.
"""

import pickle
from typing import Any

import pyarrow as pa

BLOCK_BYTES = 4 << 20  # roughly how much text goes into a block, before compression


def pack(items: list[Any]) -> bytes:
    """Returns a block: the size of the pickled list in 8 bytes, and then that pickle, compressed."""
    data = pickle.dumps(items)
    return len(data).to_bytes(8, "little") + pa.compress(data, "zstd", asbytes=True)


def unpack(block: bytes) -> list[Any]:
    """Returns the list that `pack` put into the block."""
    size = int.from_bytes(block[:8], "little")
    return pickle.loads(pa.decompress(memoryview(block)[8:], size, "zstd"))
