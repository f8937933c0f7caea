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
from pipelines.formats.fields import is_unicode
from pipelines.records.record import MAX_RECORD_SIZE, too_large_error, truncated_error

_HIDDEN_PREFIXES = (".", "__MACOSX")
_BUFFER_BYTES = 1 << 20


class RecordRange(NamedTuple):
    """A run of whole records in a file, which one worker can read by itself."""

    start: int  # in bytes, or in row groups for Parquet
    end: int  # exclusive
    line: int  # the number of its first line
    quoting: bool = True  # in a TSV file, whether quotes are syntax, which only the whole file can tell


def plain_name(file: UPath) -> str:
    """Returns the file's name in lower case and without `.gz`, for telling its format."""
    return file.name.lower().removesuffix(".gz")


def find_files(
    inputs: Sequence[PathLike], out: UPath, wanted: Callable[[UPath], bool], description: str
) -> list[UPath]:
    """Returns the wanted files that the inputs name, sorted and each once.

    An input is a file, a glob pattern, or a folder that is searched to any depth. A search skips hidden files and
    those under `out`. `description` says in messages which files are wanted.
    """
    if not inputs:
        raise DataError(f"No input was given. Name {description}.")
    files_by_real_path: dict[str, UPath] = {}
    for path in map(locate, inputs):
        if path.is_file():
            if not wanted(path):
                raise DataError(f"Cannot tell what {path} holds from its name. Give {description}.")
            files = [path]
        else:
            files = [file for file in _expand_folder_or_glob(path) if wanted(file) and not file.is_relative_to(out)]
            if not files:
                raise DataError(f"Found nothing to read in {path}. Give {description}.")
        for file in files:
            real_path = os.path.realpath(file.path) if is_local(file) else str(file)
            files_by_real_path.setdefault(real_path, file)
    return sorted(files_by_real_path.values(), key=str)


def _expand_folder_or_glob(path: UPath) -> Iterator[UPath]:
    if path.is_dir():
        roots = [path]
    elif glob.has_magic(path.path):
        matches = map(path.with_segments, path.fs.glob(path.path))
        roots = [match for match in matches if not match.name.startswith(_HIDDEN_PREFIXES)]
    else:
        raise DataError(f"{path} does not exist. Check the path.")
    for root in roots:
        yield from _walk_visible_files(root)


def _walk_visible_files(path: UPath) -> Iterator[UPath]:
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        if not child.name.startswith(_HIDDEN_PREFIXES):
            yield from _walk_visible_files(child)


@contextlib.contextmanager
def open_bytes(file: UPath, current_line: Callable[[], int]) -> Iterator[IO[bytes]]:
    """Opens a file for reading bytes, decompressing it if its name ends in `.gz`.

    A file that is missing, forbidden or damaged gzip raises DataError. `current_line` returns how far the caller
    has read, for that message.
    """
    try:
        with file.open("rb") as stream:
            if file.name.lower().endswith(".gz"):
                with gzip.open(stream) as unzipped:
                    yield cast(IO[bytes], unzipped)
            else:
                yield stream
    except EOFError:
        raise truncated_error(file, current_line(), "the gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(
            f"{file}, line {current_line()}: not valid gzip data ({error}). Download it again, or fix its name."
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check the file and who may read it.") from None


def read_lines(file: UPath, encoding: str, record_range: RecordRange | None = None) -> Iterator[str]:
    """Yields the lines of a file, or of a range of it. Each ends in a newline, except perhaps the last.

    Undecodable bytes come out as lone surrogates, so that the caller can drop just the row that holds them.
    """
    line_number = record_range.line if record_range else 1
    with open_bytes(file, lambda: line_number) as stream:
        byte_stream = io.BufferedReader(_RangeReader(stream, record_range), _BUFFER_BYTES) if record_range else stream
        text_stream = io.TextIOWrapper(byte_stream, encoding, errors="surrogateescape")
        try:
            while line := text_stream.readline(MAX_RECORD_SIZE + 1):
                if len(line) > MAX_RECORD_SIZE:
                    raise too_large_error(file, line_number)
                yield line.removeprefix("\ufeff")  # any line may have a byte order mark, since files get concatenated
                line_number += 1
        except UnicodeError:
            raise wrong_encoding_error(file, line_number, encoding) from None


def read_list_lines(file: UPath) -> Iterator[tuple[int, str]]:
    """Yields each line of a hand-written list, such as that of --exclude-users, with its number.

    The list must be UTF-8. A line in another encoding would match no user, and nothing would show the mistake.
    """
    for line_number, padded_line in enumerate(read_lines(file, "utf-8"), 1):
        line = padded_line.rstrip("\0")
        if "\0" in line or not is_unicode(line):
            raise DataError(f"{file}, line {line_number}: not readable text. Save the list as UTF-8.")
        yield line_number, line


def wrong_encoding_error(file: UPath, line: int, encoding: str) -> DataError:
    """Returns the error for a file that cannot be decoded with `encoding`."""
    return DataError(f"{file}, line {line}: not {encoding} text. Check --encoding.")


class _RangeReader(io.RawIOBase):
    """A stream of only those bytes of another stream that lie in a range."""

    def __init__(self, stream: IO[bytes], record_range: RecordRange) -> None:
        stream.seek(record_range.start)
        self._stream = stream
        self._bytes_left = record_range.end - record_range.start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), self._bytes_left))
        buffer[: len(data)] = data
        self._bytes_left -= len(data)
        return len(data)
