"""Writes a dataset from text in memory, without Beam, for tests and benchmarks.

Users and examples keep the order given, and nothing is cleaned or dropped.
"""

from collections.abc import Mapping, Sequence

from pipelines.dataset.errors import DataError
from pipelines.dataset.example import FEATURES_FILE, Example, encode_example, features_json
from pipelines.dataset.manifest import SPLITS, Job, Manifest, write_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.shard import hash_user, store, write_shard


def write_dataset(
    path: PathLike, splits: Mapping[str, Mapping[str, Sequence[str | Example]]], unit: str, *, shards: int = 1
) -> None:
    """`splits` maps a split's name to its users, and each user's id to their texts or examples."""
    _write(path, {name: list(users.items()) for name, users in splits.items()}, unit, shards)


def write_corpus(path: PathLike, splits: Mapping[str, Sequence[str]], *, shards: int = 1) -> None:
    """`splits` maps a split's name to its texts."""
    _write(path, {name: [("", [text]) for text in texts] for name, texts in splits.items()}, None, shards)


def _write(
    path: PathLike, splits: Mapping[str, Sequence[tuple[str, Sequence[str | Example]]]], unit: str | None, shards: int
) -> None:
    if unknown := sorted(set(splits) - set(SPLITS)):
        raise DataError(f"There is no split {unknown[0]!r}. Choose from {', '.join(SPLITS)}.")
    for user, texts in (group for groups in splits.values() for group in groups):
        if isinstance(texts, str) or not texts:
            raise DataError(f"User {user!r} needs a list of one or more texts.")
    folder = locate(path)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DataError(f"{folder} already holds something. Choose a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)

    written = {}
    for name in SPLITS:
        users = splits.get(name, ())
        count = min(shards, len(users))
        in_split = []
        for number in range(count):
            share = users[len(users) * number // count : len(users) * (number + 1) // count]
            groups = ((hash_user(user), [encode_example(text) for text in texts]) for user, texts in share)
            in_split.append(write_shard(folder, name, number, count, groups, public=unit is None))
        written[name] = tuple(in_split)
    examples = sum(shard.examples for in_split in written.values() for shard in in_split)
    everything = [text for groups in splits.values() for _, texts in groups for text in texts]
    in_all = [name for name in Example._fields[1:] if everything and all(getattr(e, name, None) for e in everything)]
    features = store(folder / FEATURES_FILE, [features_json(in_all)])
    job = Job(source="memory")
    write_manifest(
        folder, Manifest(unit=unit, features=features, splits=written, read=examples, kept=examples, job=job)
    )
