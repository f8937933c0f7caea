"""Fetches a dataset's bytes from a local disk or a remote store, and checks them against the manifest."""

import hashlib
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from upath import UPath

from pipelines.dataset.errors import altered_dataset_error
from pipelines.dataset.manifest import StoredFile

CONCURRENT_REQUESTS = 64
_CONCURRENT_FILES = 16
_HASH_CHUNK_BYTES = 1 << 22
# Spans at most this far apart share a request: fetching the bytes between them costs less than another request.
_MAX_LOCAL_GAP_BYTES = 1 << 12
_MAX_REMOTE_GAP_BYTES = 1 << 15

_RangeRequest = tuple[str, int, int]  # a file's name, a start and an end


def is_local(path: UPath) -> bool:
    """Returns whether the path is on this machine's file system."""
    return path.protocol in ("", "file", "local")


def check_sizes(folder: UPath, files: Sequence[StoredFile]) -> None:
    """Raises DataError if one of the files is missing or has the wrong size. It reads no file's content."""
    folder.fs.invalidate_cache(folder.path)
    listed_sizes = {os.path.basename(entry["name"]): entry["size"] for entry in folder.fs.ls(folder.path, True)}
    for file in files:
        if file.name not in listed_sizes:
            raise altered_dataset_error(folder / file.name, "is missing")
        if listed_sizes[file.name] == file.size:
            continue
        # A listing may give the size of a link, not that of its target.
        size = (folder / file.name).stat().st_size
        if size != file.size:
            raise altered_dataset_error(folder / file.name, f"has {size:,} bytes instead of {file.size:,}")


def check_hash(folder: UPath, file: StoredFile) -> None:
    """Reads the whole file, and raises DataError if it has the wrong SHA-256."""
    digest = hashlib.sha256()
    with (folder / file.name).open("rb") as stream:
        while chunk := stream.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
    if digest.hexdigest() != file.sha256:
        raise altered_dataset_error(folder / file.name, "does not match its hash")


def check_files(folder: UPath, files: Sequence[StoredFile]) -> None:
    """Raises DataError unless every file has the right size and hash."""
    check_sizes(folder, files)
    with ThreadPoolExecutor(_CONCURRENT_FILES) as pool:
        list(pool.map(lambda file: check_hash(folder, file), files))


def read_checked(folder: UPath, files: Sequence[StoredFile]) -> Iterator[bytes]:
    """Yields each file's bytes in turn, after checking its hash. Remote files are fetched a few at a time."""

    def read(file: StoredFile) -> bytes:
        data = (folder / file.name).read_bytes()
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise altered_dataset_error(folder / file.name, "does not match its hash")
        return data

    batch_size = 1 if is_local(folder) else _CONCURRENT_FILES
    with ThreadPoolExecutor(batch_size) as pool:
        for start in range(0, len(files), batch_size):
            yield from pool.map(read, files[start : start + batch_size])


def read_spans(
    folder: UPath, file_names: Sequence[str], file_numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> list[bytes]:
    """Reads spans of bytes: span i is `sizes[i]` bytes from `offsets[i]` in the file `file_names[file_numbers[i]]`.

    The spans must be sorted by file and offset. Those that lie close together are fetched in one request.
    """
    if not len(file_numbers):
        return []
    max_gap = _MAX_LOCAL_GAP_BYTES if is_local(folder) else _MAX_REMOTE_GAP_BYTES
    fetch = _fetch_local if is_local(folder) else _fetch_remote

    ends = offsets + sizes
    far_from_next = (file_numbers[1:] != file_numbers[:-1]) | (offsets[1:] - ends[:-1] > max_gap)
    starts_request = np.r_[True, far_from_next]
    ends_request = np.r_[far_from_next, True]
    request_files = [file_names[number] for number in file_numbers[starts_request].tolist()]
    request_starts = offsets[starts_request]
    requests = list(zip(request_files, request_starts.tolist(), ends[ends_request].tolist(), strict=True))
    try:
        responses = fetch(folder, requests)
    except FileNotFoundError:
        raise altered_dataset_error(folder, "has lost a shard since it was opened") from None

    # Cut each span out of the response to its request.
    request_numbers = np.cumsum(starts_request) - 1
    starts_in_response = offsets - request_starts[request_numbers]
    ends_in_response = starts_in_response + sizes
    spans = zip(request_numbers.tolist(), starts_in_response.tolist(), ends_in_response.tolist(), strict=True)
    return [responses[number][start:end] for number, start, end in spans]


class LocalCopy:
    """Remote files, checked and laid end to end in a temporary file that no crash can leave behind."""

    def __init__(self, folder: UPath, files: Sequence[StoredFile]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it stays open for as long as this object lives)
        weakref.finalize(self, self._file.close)
        self._starts = np.cumsum([0, *(file.size for file in files)])
        for content in read_checked(folder, files):
            self._file.write(content)
        self._file.flush()

    def read_spans(self, file_numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> list[bytes]:
        """Returns what the function `read_spans` returns for the originals."""
        starts = self._starts[file_numbers] + offsets
        spans = zip(starts.tolist(), sizes.tolist(), strict=True)
        return [os.pread(self._file.fileno(), size, start) for start, size in spans]


def _fetch_local(folder: UPath, requests: list[_RangeRequest]) -> list[bytes]:
    # One file is open at a time: a dataset may have more shards than a process may have file descriptors.
    root = folder.path
    responses = []
    for name, requests_in_file in itertools.groupby(requests, key=lambda request: request[0]):
        descriptor = os.open(f"{root}/{name}", os.O_RDONLY)
        try:
            responses += [os.pread(descriptor, end - start, start) for _, start, end in requests_in_file]
        finally:
            os.close(descriptor)
    return responses


def _fetch_remote(folder: UPath, requests: list[_RangeRequest]) -> list[bytes]:
    file_system = folder.fs
    root = folder.path.rstrip("/")

    def fetch(request: _RangeRequest) -> bytes:
        name, start, end = request
        return file_system.cat_file(f"{root}/{name}", start=start, end=end)

    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return list(pool.map(fetch, requests))
