"""`inspect`: checks a dataset and describes it, holding one shard's index at a time."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from upath import UPath

from pipelines.dataset.manifest import SPLITS, Manifest, Shard, read_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.shard import USER_ROW
from pipelines.dataset.storage import check_files


def inspect(path: PathLike) -> dict[str, Any]:
    """Checks every byte of the dataset against its manifest, and returns its counts."""
    folder = locate(path)
    manifest = read_manifest(folder)
    check_files(folder, manifest.files)
    return describe(folder, manifest)


def describe(folder: UPath, manifest: Manifest) -> dict[str, Any]:
    splits = {
        name: {count: sum(getattr(shard, count) for shard in manifest.splits[name]) for count in ("users", "examples")}
        for name in SPLITS
    }
    examples = sum(split["examples"] for split in splits.values())
    # An example that its publisher put in two splits has one id, and is still two units.
    sizes = +Counter({1: examples}) if manifest.example_level else _user_sizes(folder, manifest)
    return {
        "path": str(folder),
        "source": manifest.job.source,
        "public": manifest.public,
        "level": None if manifest.public else "example" if manifest.example_level else "user",
        "unit": manifest.unit,
        "read": manifest.read,
        "kept": manifest.kept,
        "dropped": dict(manifest.dropped),
        "malformed": [row.model_dump() for row in manifest.malformed],
        "capped": dict(manifest.capped),
        "examples": examples,
        "users": sizes.total(),
        "splits": splits,
        "examples_per_user": _spread(sizes),
        "not_covered": list(manifest.not_covered),
        "fingerprint": manifest.fingerprint,
    }


def _user_sizes(folder: UPath, manifest: Manifest) -> Counter[int]:
    """How many users have each number of examples. A user who is in several splits counts once."""
    by_hash = heapq.merge(*(_users(folder, manifest.splits[name]) for name in SPLITS))
    return Counter(sum(count for _, count in rows) for _, rows in itertools.groupby(by_hash, key=lambda row: row[0]))


def _users(folder: UPath, shards: Sequence[Shard]) -> Iterator[tuple[bytes, int]]:
    for shard in shards:
        if shard.users:
            table = folder.fs.cat_file((folder / shard.index.name).path, start=0, end=shard.users * USER_ROW.itemsize)
            yield from np.frombuffer(table, USER_ROW).tolist()


def _spread(sizes: Counter[int]) -> dict[str, float] | None:
    if not sizes:
        return None
    shares = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    counts, users = np.array(sorted(sizes.items())).T
    values = np.quantile(counts, list(shares.values()), method="inverted_cdf", weights=users).tolist()
    return dict(zip(shares, values, strict=True)) | {"mean": round(float(np.average(counts, weights=users)), 2)}
