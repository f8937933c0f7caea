"""Writes a dataset from text in memory, without Beam, for tests and benchmarks.

Users and examples keep the order given, and nothing is cleaned or dropped.
"""

from collections.abc import Mapping, Sequence

from upath import UPath

from pipelines.dataset.errors import DataError
from pipelines.dataset.example import FEATURE_NAMES, FEATURES_FILE, Example, encode_example, encode_schema
from pipelines.dataset.file_operations import make_folder
from pipelines.dataset.manifest import READERS_VERSION, SPLITS, JobSpec, Manifest, Shard, write_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.shard import hash_user, store_file, write_shard

_UserTexts = tuple[str, Sequence[str | Example]]  # a user's id, and their texts or examples


def write_dataset(
    path: PathLike, splits: Mapping[str, Mapping[str, Sequence[str | Example]]], unit: str, *, shards: int = 1
) -> None:
    """Writes a dataset of users into a new or empty folder.

    `splits` maps a split's name to its users, and each user's id to their texts or examples. `unit` is the privacy
    unit: what one user is, such as "customer". Each split gets at most `shards` shards.
    """
    users_by_split = {name: list(users.items()) for name, users in splits.items()}
    _write(path, users_by_split, unit, shards)


def write_corpus(path: PathLike, splits: Mapping[str, Sequence[str]], *, shards: int = 1) -> None:
    """Writes a public corpus into a new or empty folder. `splits` maps a split's name to its texts."""
    # Each text poses as a user without an id, so that the shards can be cut between any two texts.
    users_by_split = {name: [("", [text]) for text in texts] for name, texts in splits.items()}
    _write(path, users_by_split, None, shards)


def _write(
    path: PathLike, splits: Mapping[str, Sequence[_UserTexts]], privacy_unit: str | None, max_shards: int
) -> None:
    """Writes the shards, the schema and last the manifest. Without a privacy unit, the dataset is a public corpus."""
    _check_splits(splits)
    folder = locate(path)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DataError(f"{folder} already holds something. Choose a new or empty folder.")
    make_folder(folder)

    shards_by_split = {}
    example_count = 0
    for name in SPLITS:
        shards = _write_split(folder, name, splits.get(name, ()), max_shards, public=privacy_unit is None)
        shards_by_split[name] = shards
        example_count += sum(shard.examples for shard in shards)
    examples = _list_examples(splits)
    features = store_file(folder / FEATURES_FILE, [encode_schema(_features_in_every_example(examples))])
    manifest = Manifest(
        readers_version=READERS_VERSION,
        unit=privacy_unit,
        features=features,
        splits=shards_by_split,
        read=example_count,
        kept=example_count,
        job=JobSpec(source="memory"),
        tool_calls=sum(len(getattr(turn, "tool_calls", ())) for example in examples for turn in example.messages or ()),
        examples_with_tools=sum(bool(example.tools) for example in examples),
        examples_with_documents=sum(bool(example.documents) for example in examples),
    )
    write_manifest(folder, manifest)


def _check_splits(splits: Mapping[str, Sequence[_UserTexts]]) -> None:
    """Raises DataError for an unknown split, or for a user who has no list of texts."""
    if unknown := sorted(set(splits) - set(SPLITS)):
        raise DataError(f"There is no split {unknown[0]!r}. Choose from {', '.join(SPLITS)}.")
    for users in splits.values():
        for user, texts in users:
            if isinstance(texts, str) or not texts:
                raise DataError(f"User {user!r} needs a list of one or more texts.")


def _write_split(
    folder: UPath, split: str, users: Sequence[_UserTexts], max_shards: int, *, public: bool
) -> tuple[Shard, ...]:
    """Writes the split's shards, with about as many users in each."""
    shard_count = min(max_shards, len(users))
    shards = []
    for number in range(shard_count):
        start = len(users) * number // shard_count
        end = len(users) * (number + 1) // shard_count
        encoded = ((hash_user(user), [encode_example(text) for text in texts]) for user, texts in users[start:end])
        shards.append(write_shard(folder, split, number, shard_count, encoded, public=public))
    return tuple(shards)


def _list_examples(splits: Mapping[str, Sequence[_UserTexts]]) -> list[Example]:
    texts = (text for users in splits.values() for _, user_texts in users for text in user_texts)
    return [Example(text) if isinstance(text, str) else text for text in texts]


def _features_in_every_example(examples: Sequence[Example]) -> list[str]:
    """Returns the names of the features, besides the text, that every example has."""
    if not examples:
        return []
    return [name for name in FEATURE_NAMES[1:] if all(getattr(example, name) for example in examples)]
