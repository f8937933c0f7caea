"""`inspect`: checks a dataset and describes it, holding the user table of one shard of each split at a time."""

import heapq
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from upath import UPath

from pipelines.dataset.ledger.ties import describe_ledger_place
from pipelines.dataset.manifest import SPLITS, ContentCounts, Manifest, Shard, read_manifest
from pipelines.dataset.mistakes import content_warnings, dataset_warnings
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.shard import USER_ROW
from pipelines.dataset.storage import check_files
from pipelines.partitioning.contents import count_stored_contents
from pipelines.partitioning.preview import check_preview_size, preview_examples

_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_log = logging.getLogger("usertune.prepare")


def inspect(path: PathLike, *, show: int = 0) -> dict[str, Any]:
    """Checks every byte of the dataset against its manifest, and returns its counts.

    With `show`, the result also has that many of the stored examples, under "shown". They are private text.
    """
    check_preview_size(show)
    folder = locate(path)
    manifest = read_manifest(folder)
    check_files(folder, manifest.files)
    if manifest.contents is None:
        manifest = manifest.model_copy(update={"contents": count_stored_contents(folder, manifest)})
    description = describe_dataset(folder, manifest)
    if show:
        description["shown"] = preview_examples(folder, manifest, show)
    return description


def describe_dataset(folder: UPath, manifest: Manifest) -> dict[str, Any]:
    """Returns the dataset's counts, as `inspect` does, without checking its files. It logs any warnings."""
    splits = {name: _count_split(manifest.splits[name]) for name in SPLITS}
    example_count = sum(split["examples"] for split in splits.values())
    users_by_size: Counter[int] = Counter()
    if not manifest.example_level:
        users_by_size = _count_users_by_size(folder, manifest)
    elif example_count:
        # Not counted by hash: an example that its publisher put in two splits has one hash, and is still two privacy
        # units.
        users_by_size[1] = example_count
    contents = manifest.contents.model_dump() if manifest.contents else dict.fromkeys(ContentCounts.model_fields)
    warnings = [*dataset_warnings(folder, manifest), *content_warnings(manifest)]
    for warning in warnings:
        _log.warning("Warning: %s", warning)
    return {
        "path": str(folder),
        "source": manifest.job.source,
        "public": manifest.public,
        "level": _privacy_level(manifest),
        "unit": manifest.unit,
        "read": manifest.read,
        "kept": manifest.kept,
        "dropped": dict(manifest.dropped),
        "malformed": [bad_record.model_dump() for bad_record in manifest.malformed],
        "capped": dict(manifest.capped),
        "examples": example_count,
        "users": users_by_size.total(),
        "tool_calls": manifest.tool_calls,
        "examples_with_tools": manifest.examples_with_tools,
        **contents,
        "splits": splits,
        "examples_per_user": _summarise_user_sizes(users_by_size),
        "not_covered": list(manifest.not_covered),
        "fingerprint": manifest.fingerprint,
        "ledger": describe_ledger_place(folder, manifest),
        "warnings": warnings,
    }


def _count_split(shards: Sequence[Shard]) -> dict[str, int]:
    return {"users": sum(shard.users for shard in shards), "examples": sum(shard.examples for shard in shards)}


def _privacy_level(manifest: Manifest) -> str | None:
    """Returns what a guarantee on this data protects: "user", "example", or None for a public corpus."""
    if manifest.public:
        return None
    return "example" if manifest.example_level else "user"


def _count_users_by_size(folder: UPath, manifest: Manifest) -> Counter[int]:
    """Returns number of examples -> how many users have that many. A user who is in several splits counts once."""
    # Each split is in order of hash, so merging them brings the rows of one user together.
    rows = heapq.merge(*(_read_user_rows(folder, manifest.splits[name]) for name in SPLITS))
    rows_by_user = itertools.groupby(rows, key=lambda row: row[0])
    return Counter(sum(examples for _, examples in user_rows) for _, user_rows in rows_by_user)


def _read_user_rows(folder: UPath, shards: Sequence[Shard]) -> Iterator[tuple[bytes, int]]:
    """Yields each user's hash and number of examples, from the shards' indexes."""
    for shard in shards:
        if shard.users:
            index_path = (folder / shard.index.name).path
            user_table = folder.fs.cat_file(index_path, start=0, end=shard.users * USER_ROW.itemsize)
            yield from np.frombuffer(user_table, USER_ROW).tolist()


def _summarise_user_sizes(users_by_size: Counter[int]) -> dict[str, float] | None:
    """Returns the quantiles and the mean of the number of examples per user, or None if there are no users."""
    if not users_by_size:
        return None
    sizes, user_counts = np.array(sorted(users_by_size.items())).T
    quantiles = np.quantile(sizes, list(_QUANTILES.values()), method="inverted_cdf", weights=user_counts).tolist()
    mean = float(np.average(sizes, weights=user_counts))
    return dict(zip(_QUANTILES, quantiles, strict=True)) | {"mean": round(mean, 2)}
