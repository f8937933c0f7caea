"""Picks the stored examples that `inspect --show` prints."""

from typing import Any

from upath import UPath

from pipelines.dataset import DataError, Example, Split
from pipelines.dataset.example import format_date
from pipelines.dataset.manifest import SPLITS, Manifest

MAX_SHOWN = 1000


def check_preview_size(count: int) -> None:
    """Raises DataError unless so many examples can be shown."""
    if not isinstance(count, int) or not 0 <= count <= MAX_SHOWN:
        raise DataError(f"--show is {count!r}. Give a number of examples from 0 to {MAX_SHOWN:,}.")


def preview_examples(folder: UPath, manifest: Manifest, count: int) -> list[dict[str, Any]]:
    """Returns `count` examples as JSON objects, or all if there are fewer.

    They are evenly spaced through the dataset, since its first examples would all be one user's.
    """
    total = sum(shard.examples for shard in manifest.shards)
    count = min(count, total)
    numbers = [step * total // count for step in range(count)]
    shown = []
    start = 0  # the number of the shard's first example
    for split in SPLITS:
        for shard in manifest.splits[split]:
            if in_shard := [number - start for number in numbers if start <= number < start + shard.examples]:
                shown += [_to_json(example, split) for example in Split(folder, [shard]).read_flat(in_shard)]
            start += shard.examples
    return shown


def _to_json(example: Example, split: str) -> dict[str, Any]:
    return {
        "split": split,
        "text": example.text,
        "messages": [turn.to_json() for turn in example.messages] if example.messages else None,
        "tools": list(example.tools) if example.tools else None,
        "documents": list(example.documents) if example.documents else None,
        "label": example.label,
        "fields": example.fields,
        "date": format_date(example.date) if example.date else None,
        "url": example.url,
    }
