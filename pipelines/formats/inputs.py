"""Finds input files and opens them, plain or gzipped, local or remote."""

import contextlib
import glob
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, cast

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import is_local
from pipelines.records.record import MAX_RECORD_SIZE, too_large, truncated

_HIDDEN = (".", "__MACOSX")
_BUFFER_BYTES = 1 << 20


class RecordRange(NamedTuple):
    """Some whole records of a file."""

    start: int  # in bytes, or in Parquet's row groups
    end: int
    line: int  # the number of its first line
    quoting: bool = True  # in a TSV file, whether quotes are syntax; only the whole file tells


def plain_name(file: UPath) -> str:
    return file.name.lower().removesuffix(".gz")


def find_files(
    inputs: Sequence[PathLike], out: UPath, wanted: Callable[[UPath], bool], description: str
) -> list[UPath]:
    """Each wanted file that the inputs name, once. Folders are searched to any depth."""
    if not inputs:
        raise DataError(f"No input was given. Name {description}.")
    found: dict[str, UPath] = {}
    for given in map(locate, inputs):
        if given.is_file():
            if not wanted(given):
                raise DataError(f"Cannot tell what {given} holds from its name. Give {description}.")
            files = [given]
        else:
            files = [file for file in _expand(given) if wanted(file) and not file.is_relative_to(out)]
            if not files:
                raise DataError(f"Found nothing to read in {given}. Give {description}.")
        for file in files:
            found.setdefault(os.path.realpath(file.path) if is_local(file) else str(file), file)
    return sorted(found.values(), key=str)


def _expand(given: UPath) -> Iterator[UPath]:
    if given.is_dir():
        roots = [given]
    elif glob.has_magic(given.path):
        matches = map(given.with_segments, given.fs.glob(given.path))
        roots = [path for path in matches if not path.name.startswith(_HIDDEN)]
    else:
        raise DataError(f"{given} does not exist. Check the path.")
    for root in roots:
        yield from _walk(root)


def _walk(path: UPath) -> Iterator[UPath]:
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        if not child.name.startswith(_HIDDEN):
            yield from _walk(child)


@contextlib.contextmanager
def open_bytes(file: UPath, line: Callable[[], int]) -> Iterator[IO[bytes]]:
    """`line` tells how far reading has come, for the message if the file turns out damaged."""
    try:
        with file.open("rb") as stream:
            if file.name.lower().endswith(".gz"):
                with gzip.open(stream) as unzipped:
                    yield cast(IO[bytes], unzipped)
            else:
                yield stream
    except EOFError:
        raise truncated(file, line(), "the gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(
            f"{file}, line {line()}: not valid gzip data ({error}). Download it again, or fix its name."
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check the file and who may read it.") from None


def read_lines(file: UPath, encoding: str, span: RecordRange | None = None) -> Iterator[str]:
    """Lines that end in a newline, but for the last. Undecodable bytes come out as lone surrogates."""
    number = span.line if span else 1
    with open_bytes(file, lambda: number) as stream:
        source = io.BufferedReader(_Window(stream, span), _BUFFER_BYTES) if span else stream
        text = io.TextIOWrapper(source, encoding, errors="surrogateescape")
        try:
            while line := text.readline(MAX_RECORD_SIZE + 1):
                if len(line) > MAX_RECORD_SIZE:
                    raise too_large(file, number)
                yield line.removeprefix("\ufeff")  # on any line, since files get concatenated
                number += 1
        except UnicodeError:
            raise not_text(file, number, encoding) from None


def not_text(file: UPath, line: int, encoding: str) -> DataError:
    return DataError(f"{file}, line {line}: not {encoding} text. Check --encoding.")


class _Window(io.RawIOBase):
    def __init__(self, stream: IO[bytes], span: RecordRange) -> None:
        stream.seek(span.start)
        self._stream, self._left = stream, span.end - span.start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)
