"""Reads a published file's size, hash and bytes through huggingface_hub's HTTP client.

The client makes the connections, retries failed requests and waits out the hub's rate limits. Its download functions
do not fit: `hf_hub_download` writes only to a disk, checks no hash and cannot resume in a later process, and `http_get`
drops up to 10 MiB when a connection breaks and unpacks a `.gz` file that is served as gzip-encoded. The calls made
here add no hub token, so none reaches a mirror.

The client reads HTTPS_PROXY, HTTP_PROXY and NO_PROXY, and trusts SSL_CERT_FILE or SSL_CERT_DIR in place of the system's
authorities. With HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE on, it makes no request, even to a mirror.
"""

import base64
import contextlib
import dataclasses
import netrc
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Literal

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import http_stream_backoff, httpx

from pipelines.dataset import DataError
from pipelines.dataset.errors import printable
from pipelines.fetching.publications import file_name

MAX_RESUMES = 8  # in a row, with no new bytes between them
BACKOFF_SECONDS = 1.0
MAX_RETRIES = 3  # of one request; few, so that a server that never answers is reported soon
_MAX_REDIRECTS = 30
_TIMEOUT = httpx.Timeout(60, connect=10)
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
# Not ConnectError: before retrying that, the library closes the client that the other threads are using.
_TRANSIENT_ERRORS = (httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError, httpx.WriteError)
_RUN_AGAIN = "Run the same command again: it resumes."

_Method = Literal["HEAD", "GET"]


@dataclasses.dataclass(frozen=True)
class RemoteFile:
    """A file as its server describes it. A receipt stores these fields."""

    url: str
    size: int
    algorithm: str | None  # "sha256", "md5" or "crc32c"; None if the server gives no hash
    digest: str | None
    etag: str | None

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return file_name(self.url)


def describe(url: str) -> RemoteFile:
    """Returns what the server says about the file at `url`, without downloading it."""
    try:
        with _request("HEAD", url, {}) as response:
            response.read()  # frees the connection for the next file
    except httpx.HTTPError as error:
        raise _transport_error(url, error) from None
    headers = response.headers
    size = headers.get("X-Linked-Size") or headers.get("Content-Length", "")
    is_web_page = "X-Linked-Size" not in headers and "text/html" in headers.get("Content-Type", "")
    if is_web_page or not size.isdecimal():
        raise DataError(f"{url} answers with a page, not with the file. Check the --mirror, and any proxy or login.")
    algorithm, digest = _published_hash(headers)
    return RemoteFile(url, int(size), algorithm, digest, headers.get("ETag"))


def _published_hash(headers: Mapping[str, str]) -> tuple[str, str] | tuple[None, None]:
    """Returns the algorithm and the hexadecimal digest that the hub or Google Cloud Storage gives."""
    if sha256 := re.search(r"\b[0-9a-f]{64}\b", headers.get("X-Linked-ETag", "")):
        return "sha256", sha256[0]
    for algorithm in ("md5", "crc32c"):  # Google Cloud Storage has no MD5 of a file that was uploaded in parts
        if encoded := re.search(rf"{algorithm}=([\w+/]+==)", headers.get("X-Goog-Hash", "")):
            return algorithm, base64.b64decode(encoded[1]).hex()
    return None, None


def read(file: RemoteFile, offset: int, stop: threading.Event) -> Iterator[bytes]:
    """Yields the file's bytes from `offset` on. A broken connection is resumed where it broke, unless `stop` is set."""
    resumes = 0
    while offset < file.size:
        cause: Exception = EOFError()
        try:
            for chunk in _read_once(file, offset):
                offset += len(chunk)
                resumes = 0
                yield chunk
        except httpx.HTTPError as error:
            cause = error
        if offset < file.size:
            if resumes == MAX_RESUMES or stop.wait(BACKOFF_SECONDS * 2**resumes):
                raise _transport_error(file.url, cause)
            resumes += 1


def _read_once(file: RemoteFile, offset: int) -> Iterator[bytes]:
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    # With no hash to check, only this keeps the halves of two versions from being joined.
    if not file.digest and file.etag and not file.etag.startswith("W/"):
        headers["If-Match"] = file.etag
    with _request("GET", file.url, headers) as response:
        # A server may ignore the range and send the whole file.
        to_skip = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else offset
        for chunk in response.iter_raw():
            if len(chunk) > to_skip:
                yield chunk[to_skip:]
            to_skip = max(0, to_skip - len(chunk))


@contextlib.contextmanager
def _request(method: _Method, url: str, headers: Mapping[str, str]) -> Iterator[httpx.Response]:
    """Opens a successful response. HEAD stops at the hub's redirect, which gives the file's size and hash."""
    location = url
    for _ in range(_MAX_REDIRECTS):
        with contextlib.ExitStack() as stack:
            try:
                response = stack.enter_context(_send(method, location, headers))
            except httpx.HTTPError:  # the caller may try again
                raise
            except (httpx.InvalidURL, ImportError, OSError, ValueError) as error:  # the client refuses to send it
                reason = printable(str(error)).rstrip(".")
                raise DataError(f"Cannot download {url}: {reason}. Check the --mirror, and any proxy.") from None
            if response.is_error:
                raise _status_error(url, response.status_code)
            if not response.next_request or (method == "HEAD" and "X-Linked-Size" in response.headers):
                yield response
                return
            location = str(response.next_request.url)
    raise DataError(f"{url} redirects without end. Check the --mirror, and any proxy or login.")


def _send(method: _Method, url: str, headers: Mapping[str, str]) -> contextlib.AbstractContextManager[httpx.Response]:
    return http_stream_backoff(
        method,
        url,
        headers={"Accept-Encoding": "identity", **headers},  # sizes, offsets and hashes are those of the stored bytes
        auth=_netrc_logins(),
        follow_redirects=False,
        timeout=_TIMEOUT,
        max_retries=MAX_RETRIES,
        base_wait_time=BACKOFF_SECONDS,
        retry_on_exceptions=_TRANSIENT_ERRORS,
        retry_on_status_codes=_TRANSIENT_STATUSES,
    )


def _netrc_logins() -> httpx.Auth | None:
    """Returns the logins in ~/.netrc, each of which goes only to its own host, or None if it cannot be read."""
    try:
        return httpx.NetRCAuth(os.path.expanduser(os.environ.get("NETRC", "~/.netrc")))
    except (OSError, netrc.NetrcParseError):
        return None


def _transport_error(url: str, cause: Exception) -> DataError:
    if isinstance(cause, HfHubHTTPError):  # a transient status that outlasted the retries
        return _status_error(url, cause.response.status_code)
    return DataError(f"Cannot download {url} ({type(cause).__name__}). Check the connection. {_RUN_AGAIN}")


def _status_error(url: str, status: int) -> DataError:
    if status == httpx.codes.PRECONDITION_FAILED:
        return DataError(f"{url} changed during the download. Run the same command again to fetch the new file.")
    remedy = _RUN_AGAIN if status in _TRANSIENT_STATUSES else "If the file has moved, name a --mirror."
    return DataError(f"{url} answers with HTTP status {status}. {remedy}")
