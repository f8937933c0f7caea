"""Opens a dataset, and refuses one that is missing, unfinished or altered."""

from upath import UPath

from pipelines.dataset.errors import DataError
from pipelines.dataset.manifest import SPLITS, Manifest, read_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.split import Split
from pipelines.dataset.storage import check_hash, check_sizes, is_local

FULL_CHECK_BYTES = 2 << 30


class Dataset:
    """A prepared dataset: text grouped by user, examples that are each their own unit, or a public corpus."""

    def __init__(self, folder: UPath, manifest: Manifest) -> None:
        self.path: str = str(folder)
        self.manifest: Manifest = manifest
        self.public: bool = manifest.public
        self.example_level: bool = manifest.example_level
        self.unit: str | None = manifest.unit
        self.fingerprint: str = manifest.fingerprint
        self.not_covered: tuple[str, ...] = manifest.not_covered
        self._splits = {name: Split(folder, manifest.splits[name]) for name in SPLITS}

    def split(self, name: str) -> Split:
        if name not in self._splits:
            raise DataError(f"There is no split {name!r}. Choose one of {', '.join(SPLITS)}.")
        return self._splits[name]


def open_dataset(path: PathLike, *, check_all: bool = False) -> Dataset:
    """Checks the manifest, every file's size and every index's hash.

    Shards are hashed too, unless they are remote or very large. Either way, each example is checked
    against the index when it is read.
    """
    folder = locate(path)
    manifest = read_manifest(folder)
    check_sizes(folder, manifest.files)
    check_hash(folder, manifest.features)
    records = [shard.records for shard in manifest.shards]
    if check_all or (is_local(folder) and sum(file.size for file in records) <= FULL_CHECK_BYTES):
        for file in records:
            check_hash(folder, file)
    return Dataset(folder, manifest)
