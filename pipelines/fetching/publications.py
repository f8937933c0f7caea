"""Lists where each dataset is published, and under what licence.

C4's commit is the one that Hugging Face's `c4` loader names. CC-News's is the one at which its repository replaced its
loader with Parquet files. Stack Overflow's address, and its counts in `presets`, are from TensorFlow Federated's
`simulation/datasets/stackoverflow.py`.
"""

import dataclasses
import re
from urllib.parse import urlsplit

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted

_HUB = "https://huggingface.co"


@dataclasses.dataclass(frozen=True)
class Publication:
    """A public dataset: its title, its licence, and the paths of its files on the publisher's host."""

    title: str
    licence: str
    host: str
    paths: tuple[str, ...]

    def urls(self, mirror: str | None, files: int | None) -> list[str]:
        """Returns the URLs of the first `files` files, or of all, on the `mirror` if there is one."""
        if files is not None and files < 1:
            raise DataError(f"--files is {files}. Ask for at least 1.")
        host = self.host
        if mirror is not None:
            _check_mirror(mirror)
            host = mirror.rstrip("/")
        return [f"{host}/{path}" for path in self.paths[:files]]


def _check_mirror(mirror: str) -> None:
    if "@" in mirror:  # a file's URL is stored in its receipt, and shown in messages
        raise DataError("--mirror holds a login. Leave it out of the address, and put it in ~/.netrc.")
    if not re.fullmatch(r"https?://[^/\s?#][^\s?#]*", mirror):
        raise DataError(f"--mirror is {quoted(mirror)}. Give an address that starts with https:// or http://.")
    try:
        _ = urlsplit(mirror).port  # the HTTP client does not check that a port is in range
    except ValueError:
        raise DataError(f"--mirror is {quoted(mirror)}. Correct its host or its port.") from None


def file_name(url: str) -> str:
    """Returns the last part of a URL, which is the name that the downloaded file gets."""
    return url.rpartition("/")[2]


# The hub's addresses name a commit, so their bytes cannot change.
PUBLICATIONS = {
    "c4": Publication(
        title="C4 (English, training split), from the Allen Institute for AI",
        licence="ODC-BY 1.0. The pages' content is also subject to Common Crawl's terms of use.",
        host=_HUB,
        paths=tuple(
            f"datasets/allenai/c4/resolve/1ddc917116b730e1859edef32896ec5c16be51d0/en/c4-train.{n:05d}-of-01024.json.gz"
            for n in range(1024)
        ),
    ),
    "stackoverflow": Publication(
        title="Stack Overflow, from TensorFlow Federated",
        licence="CC BY-SA 3.0, by the posts' authors.",
        host="https://storage.googleapis.com",
        paths=("tff-datasets-public/stackoverflow.sqlite.lzma",),
    ),
    "ccnews": Publication(
        title="CC-News (English), from vblagoje/cc_news on the Hugging Face Hub",
        licence="Unknown, says its dataset card. The articles are their publishers' copyright.",
        host=_HUB,
        paths=tuple(
            "datasets/vblagoje/cc_news/resolve/81eb2ce0d2a9dad6ad16b68ef750ec290880fa36/"
            f"plain_text/train-{n:05d}-of-00005.parquet"
            for n in range(5)
        ),
    ),
}


def find_publication(name: str) -> Publication:
    """Returns the publication of "c4", "stackoverflow" or "ccnews", and refuses any other name."""
    if name not in PUBLICATIONS:
        raise DataError(f"There is no dataset called {quoted(name)}. Choose one of: {', '.join(PUBLICATIONS)}.")
    return PUBLICATIONS[name]
