"""Decompresses a stream as it is read. The file's last extension alone names the compression."""

import _compression
import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from backports import zstd

COMPRESSED_FORMS = "plain, in a .zip, or with .gz, .zst, .bz2 or .xz added"  # for messages
# What the libraries raise for bad data. bz2 raises a bare OSError, so the caller must rule out a storage failure.
DAMAGE_ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, OSError)
_ZSTD_WINDOW_BITS = 31  # Reddit's dumps have a window of 2 GiB, and by default zstd allows 128 MiB


class Compression(NamedTuple):
    """A way to compress one file."""

    name: str
    open: Callable[[IO[bytes]], Any]  # returns a stream of the decompressed bytes


def _open_every_stream(compressed: Any, decompressor: Any) -> IO[bytes]:
    """Opens bzip2 or xz data, which may be several streams end to end, as parallel compressors write it.

    This is the reader inside `bz2.open` and `lzma.open`. Those take a later stream with a damaged start for the end of
    the file, and so would lose all the rest without a word.
    """
    return io.BufferedReader(_compression.DecompressReader(compressed, decompressor))


def _open_zstd(compressed: IO[bytes]) -> Any:
    return zstd.open(compressed, options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS})


COMPRESSION_BY_SUFFIX = {
    ".gz": Compression("gzip", gzip.open),
    ".zst": Compression("Zstandard", _open_zstd),
    ".bz2": Compression("bzip2", lambda compressed: _open_every_stream(compressed, bz2.BZ2Decompressor)),
    ".xz": Compression("xz", lambda compressed: _open_every_stream(compressed, lzma.LZMADecompressor)),
    ".lzma": Compression("LZMA", lzma.open),
}
