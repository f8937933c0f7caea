"""Finds input files and opens them, plain or gzipped, local or remote."""

import codecs
import contextlib
import glob
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, cast

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import printable
from pipelines.dataset.paths import PathLike, check_name_is_text, locate
from pipelines.dataset.storage import is_local
from pipelines.formats.fields import is_unicode
from pipelines.records.record import MAX_RECORD_SIZE, too_large_error, truncated_error

_HIDDEN_PREFIXES = (".", "__MACOSX")
_LEFT_BY_TOOLS = re.compile(
    r"__MACOSX|\._.*|\.(DS_Store|git.*|hg|svn|cache|fetch|ipynb_checkpoints|unfinished-.*|~lock\..*|.*\.crc)"
)
_BUFFER_BYTES = 1 << 20
_log = logging.getLogger("usertune.prepare")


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

    An input is a file, a glob pattern, or a folder that is searched to any depth. A search skips those under `out`,
    and hidden ones other than a mailbox's folders. `description` says in messages which files are wanted.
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
            check_name_is_text(file)
            real_path = os.path.realpath(file.path) if is_local(file) else str(file)
            files_by_real_path.setdefault(real_path, file)
    return sorted(files_by_real_path.values(), key=str)


def _expand_folder_or_glob(path: UPath) -> Iterator[UPath]:
    if path.is_dir():
        return _walk_visible_files([*path.iterdir()])
    if not glob.has_magic(path.path):
        raise DataError(f"{path} does not exist. Check the path.")
    # The folders that exist are no part of the pattern, even if one is called `proj [old]`.
    folder = next((parent for parent in path.parents if parent.is_dir()), None)
    literal = folder.path if folder and path.path.startswith(folder.path) else ""
    pattern = glob.escape(literal) + path.path.removeprefix(literal)
    return _walk_visible_files([path.with_segments(match) for match in path.fs.glob(pattern)])


def _walk_visible_files(paths: list[UPath]) -> Iterator[UPath]:
    """Yields the files among and below the paths. It warns of hidden ones, unless they are a tool's own."""
    skipped = []
    while paths:
        path = paths.pop()
        if path.name.startswith(_HIDDEN_PREFIXES) and not _is_maildir_folder(path):
            if not _LEFT_BY_TOOLS.fullmatch(path.name):
                skipped.append(path)
        elif path.is_dir():
            paths += path.iterdir()
        else:
            yield path
    if skipped:
        others = f", nor are {len(skipped) - 1:,} others" if len(skipped) > 1 else ""
        first = printable(min(map(str, skipped)))
        _log.warning("Warning: %s is hidden, so it is not read%s. Name it as an input to read it.", first, others)


def _is_maildir_folder(path: UPath) -> bool:
    """Returns whether the path is a folder of a mailbox, which Maildir names as in `.Sent` and `.Archive.2024`."""
    return (path / "cur").is_dir() or (path / "new").is_dir()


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
        raise DataError(
            f"Cannot read {file}: {error.strerror or 'it was not found'}. Check the file and who may read it."
        ) from None


def read_lines(file: UPath, encoding: str, record_range: RecordRange | None = None) -> Iterator[str]:
    """Yields the lines of a file, or of a range of it. Each ends in a newline, except perhaps the last.

    Undecodable bytes come out as lone surrogates, so that the caller can drop just the row that holds them.
    """
    line_number = record_range.line if record_range else 1
    if line_number > 1 and codecs.lookup(encoding).name == "utf-8-sig":
        encoding = "utf-8"  # or else a range's first line would lose one more byte order mark than the others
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
