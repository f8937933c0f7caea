"""Finds input files and opens them, plain, compressed or in a zip archive, local or remote."""

import codecs
import contextlib
import fnmatch
import glob
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.bucket import is_storage_failure
from pipelines.dataset.errors import printable
from pipelines.dataset.ledger.log import is_ledger_file
from pipelines.dataset.paths import PathLike, check_name_is_text, locate
from pipelines.dataset.storage import is_local
from pipelines.formats.containers.compression import COMPRESSION_BY_SUFFIX, DAMAGE_ERRORS, Compression
from pipelines.formats.containers.saved_datasets import sort_out_saved_datasets
from pipelines.formats.containers.sheets import SheetPath, sheet_path
from pipelines.formats.containers.zip_files import PathInZip, enter_zip, is_zip
from pipelines.formats.fields import is_unicode
from pipelines.records.record import MAX_RECORD_SIZE, too_large_error, truncated_error

_HIDDEN_PREFIXES = (".", "__MACOSX", "~$")
_LEFT_BY_TOOLS = re.compile(
    r"__MACOSX|\._.*|~\$.*|\.(DS_Store|git.*|hg|svn|cache|fetch|ipynb_checkpoints|unfinished-.*|~lock\..*|.*\.crc)"
)
_BUFFER_BYTES = 1 << 20
_MAX_FILES_NAMED = 20  # in a warning, of those with one extension
_log = logging.getLogger("usertune.prepare")


class RecordRange(NamedTuple):
    """A run of whole records in a file, which one worker can read by itself."""

    start: int  # in bytes, or in row groups for Parquet
    end: int  # exclusive
    line: int  # the number of its first line
    quoting: bool = True  # in a TSV file, whether quotes are syntax, which only the whole file can tell


def plain_name(file: UPath) -> str:
    """Returns the name that tells the file's format: in lower case, and without a suffix such as `.gz` or `.zst`.

    For a sheet, it is the name of its workbook.
    """
    name = (file.parent if isinstance(file, SheetPath) else file).name.lower()
    stem, suffix = os.path.splitext(name)
    return stem if suffix in COMPRESSION_BY_SUFFIX else name


def is_workbook(file: UPath) -> bool:
    """Returns whether the file is named as an Excel workbook, and is not one of its sheets."""
    return plain_name(file).endswith(".xlsx") and not isinstance(file, SheetPath)


def compression_of(file: UPath) -> Compression | None:
    """Returns the compression that the file's name ends in, if any."""
    return COMPRESSION_BY_SUFFIX.get(os.path.splitext(file.name.lower())[1])


def is_packed(file: UPath) -> bool:
    """Returns whether the file is compressed or in a zip archive, and so can be read only from its start."""
    return isinstance(file, PathInZip) or compression_of(file) is not None


def resolve_input(path: PathLike) -> UPath:
    """Returns the located path, which may lead into a zip archive or name a workbook's sheet. It need not exist."""
    located = enter_zip(locate(path))
    if is_workbook(located.parent) and located.parent.is_file():
        return sheet_path(located.parent, located.name)
    return located


def find_files(
    inputs: Sequence[PathLike], out: UPath, wanted: Callable[[UPath], bool], description: str
) -> list[UPath]:
    """Returns the wanted files that the inputs name, sorted and each once, and warns of those that it passes over.

    An input is a file, a glob pattern, or a folder or zip archive that is searched to any depth. A search skips the
    files under `out`, and hidden ones other than a mailbox's folders. `description` says in messages which are wanted.
    """
    if not inputs:
        raise DataError(f"No input was given. Name {description}.")
    files_by_real_path: dict[str, UPath] = {}
    passed_over: list[UPath] = []
    for path in map(resolve_input, inputs):
        if isinstance(path, SheetPath) or path.is_file():
            if _is_inner_zip(path):
                raise DataError(f"{path} is an archive inside another. Unpack the outer one, and give the result.")
            if not wanted(path):
                raise DataError(f"Cannot tell what {path} holds from its name. Give {description}.")
            files = [path]
        else:
            files, unwanted = _search(path, out, wanted)
            passed_over += unwanted
            if not files:
                warn_of_passed_over(unwanted)
                raise DataError(f"Found nothing to read in {path}. Give {description}.")
        for file in files:
            check_name_is_text(file)
            files_by_real_path.setdefault(_real_path(file), file)
    warn_of_passed_over([file for file in passed_over if _real_path(file) not in files_by_real_path])
    return sorted(files_by_real_path.values(), key=str)


def warn_of_passed_over(files: Sequence[UPath]) -> None:
    """Names files that are not read, with a warning for each extension, so that many images cannot hide one table."""
    names_by_suffix: dict[str, set[str]] = {}
    for file in files:
        names_by_suffix.setdefault(file.suffix.lower(), set()).add(printable(str(file)))
    for _, names in sorted(names_by_suffix.items()):
        _log.warning("Warning: passed over, as not among the files that this source reads: %s.", _list_names(names))


def _list_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    listed = ", ".join(ordered[:_MAX_FILES_NAMED])
    surplus = len(ordered) - _MAX_FILES_NAMED
    return f"{listed} and {surplus:,} more of the kind" if surplus > 0 else listed


def _real_path(file: UPath) -> str:
    return os.path.realpath(file.path) if is_local(file) else str(file)


def _is_inner_zip(file: UPath) -> bool:
    return isinstance(file, PathInZip) and is_zip(file)


def _search(path: UPath, out: UPath, wanted: Callable[[UPath], bool]) -> tuple[list[UPath], list[UPath]]:
    """Returns the files to read in a folder, an archive or a glob's matches, and the files to pass over."""
    found = list(_walk_visible_files(_expand_folder_or_glob(path), out))
    saved = sort_out_saved_datasets(found)
    files: list[UPath] = []
    unwanted: list[UPath] = []
    for file in found:
        if file not in saved.metadata:
            is_read = wanted(file) and file not in saved.leftovers and not _is_inner_zip(file)
            (files if is_read else unwanted).append(file)
    return files, unwanted


def _expand_folder_or_glob(path: UPath) -> list[UPath]:
    if path.is_dir():
        return [*path.iterdir()]
    if not glob.has_magic(path.path):
        raise DataError(f"{path} does not exist. Check the path.")
    if isinstance(path, PathInZip):
        return _match_in_zip(path)
    # The folders that exist are no part of the pattern, even if one is called `proj [old]`.
    folder = next((parent for parent in path.parents if parent.is_dir()), None)
    literal = folder.path if folder and path.path.startswith(folder.path) else ""
    pattern = glob.escape(literal) + path.path.removeprefix(literal)
    return [path.with_segments(match) for match in path.fs.glob(pattern)]


def _match_in_zip(pattern: UPath) -> list[UPath]:
    """Returns the paths that match a glob pattern inside a zip archive, as `export.zip/*/*.json` is."""
    if pattern.exists():
        return [pattern]
    children = (child for folder in _match_in_zip(pattern.parent) if folder.is_dir() for child in folder.iterdir())
    return [child for child in children if fnmatch.fnmatchcase(child.name, pattern.name)]


def _walk_visible_files(paths: list[UPath], out: UPath) -> Iterator[UPath]:
    """Yields the files among and below the paths, outside `out` and any ledger.

    It warns of hidden ones that are not a tool's own.
    """
    hidden = []
    while paths:
        path = paths.pop()
        if path.name.startswith(_HIDDEN_PREFIXES) and not _is_maildir_folder(path):
            if not _LEFT_BY_TOOLS.fullmatch(path.name):
                hidden.append(printable(str(path)))
        elif path.is_dir():
            paths += path.iterdir()
        elif not isinstance(path, PathInZip) and (path.is_relative_to(out) or is_ledger_file(path)):
            continue
        elif is_zip(path) and not _is_inner_zip(path) and path.is_file():
            paths += enter_zip(path).iterdir()
        else:
            yield path
    if hidden:
        first, *others = sorted(hidden)
        nor_others = f", nor are {_list_names(others)}" if others else ""
        _log.warning("Warning: %s is hidden, so it is not read%s. Name it as an input to read it.", first, nor_others)


def _is_maildir_folder(path: UPath) -> bool:
    """Returns whether the path is a folder of a mailbox, which Maildir names as in `.Sent` and `.Archive.2024`."""
    return (path / "cur").is_dir() or (path / "new").is_dir()


@contextlib.contextmanager
def open_bytes(file: UPath, current_line: Callable[[], int]) -> Iterator[IO[bytes]]:
    """Opens a file for reading bytes, decompressing it if its name ends in a suffix such as `.gz` or `.zst`.

    A file that is missing, forbidden or damaged in its compression raises DataError. `current_line` returns how far the
    caller has read, for that message.
    """
    compression = compression_of(file)
    kind = compression.name if compression else "zip"
    try:
        with _open_stored_bytes(file) as stream:
            if compression:
                with compression.open(stream) as decompressed:
                    yield decompressed
            else:
                yield stream
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise DataError(
            f"Cannot read {file}: {error.strerror or 'it was not found'}. Check the file and who may read it."
        ) from None
    except (EOFError, *DAMAGE_ERRORS) as error:
        if is_storage_failure(error) or not is_packed(file):
            raise
        if isinstance(error, EOFError):
            raise truncated_error(file, current_line(), f"the {kind} stream ends early") from None
        raise DataError(
            f"{file}, line {current_line()}: not valid {kind} data ({printable(str(error))}). "
            "Download it again, or fix its name."
        ) from None


def _open_stored_bytes(file: UPath) -> IO[bytes]:
    stream: Any = file.open("rb")
    # fsspec gives all the readers of a file in memory one stream, and so one position. `getvalue` makes no copy.
    return io.BytesIO(stream.getvalue()) if isinstance(stream, io.BytesIO) else stream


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
