"""Our own datasets are TFRecord too, and reading one into another does not undo what it must disclose."""

from collections.abc import Iterable, Iterator

from upath import UPath

from pipelines.dataset.manifest import Manifest, read_manifest


def manifests_beside(files: Iterable[UPath]) -> Iterator[tuple[UPath, Manifest]]:
    """The folder and manifest of each of our datasets that these files are shards of."""
    for folder in sorted({file.parent for file in files}, key=str):
        if any(folder.glob("*.index-*-of-*")):
            yield folder, read_manifest(folder)


def inherited(manifests: Iterable[Manifest]) -> tuple[str, ...]:
    return tuple(sorted({sentence for manifest in manifests for sentence in manifest.not_covered}))
