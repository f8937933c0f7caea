"""Carries a dataset's disclosures over to the datasets that are made from it.

A manifest's `not_covered` lists what the privacy guarantee does not cover. A prepared dataset's shards are TFRecord
files, so they can be another job's input, and those sentences then hold for its output too.
"""

import fnmatch
from collections.abc import Iterable, Iterator

from upath import UPath

from pipelines.dataset.disclosures import inheritable_disclosures
from pipelines.dataset.manifest import Manifest, read_manifest


def manifests_beside(files: Iterable[UPath]) -> Iterator[tuple[UPath, Manifest]]:
    """Yields the folder and manifest of each prepared dataset, known by its index, that holds any of the files."""
    for folder in sorted({file.parent for file in files}, key=str):
        if any(fnmatch.fnmatch(entry.name, "*.index-*-of-*") for entry in folder.iterdir()):
            yield folder, read_manifest(folder)


def collect_not_covered(manifests: Iterable[Manifest]) -> tuple[str, ...]:
    """Returns the `not_covered` sentences of all the manifests, sorted and each once."""
    sentences: set[str] = set()
    for manifest in manifests:
        sentences.update(inheritable_disclosures(manifest))
    return tuple(sorted(sentences))
