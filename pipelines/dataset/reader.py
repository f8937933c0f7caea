"""Opens a dataset, and refuses one that is missing, unfinished or altered."""

from upath import UPath

from pipelines.dataset.errors import DataError
from pipelines.dataset.manifest import SPLITS, Manifest, read_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.split import Split
from pipelines.dataset.storage import check_hash, check_sizes, is_local

# Opening a local dataset hashes its TFRecord files if they total at most this.
MAX_FULL_CHECK_BYTES = 2 << 30


class Dataset:
    """A prepared dataset: text grouped by user, example-level data, or a public corpus.

    `unit` is the privacy unit: what one user is, such as "registered domain". In example-level data each example is
    stored as its own user, and a public corpus has no users and no privacy unit. `not_covered` holds the sentences
    that a release must disclose because of how the data was made.
    """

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
        """Returns the split "train", "validation" or "test". It may be empty."""
        if name not in self._splits:
            raise DataError(f"There is no split {name!r}. Choose one of {', '.join(SPLITS)}.")
        return self._splits[name]


def open_dataset(path: PathLike, *, check_all: bool = False) -> Dataset:
    """Opens a dataset, after checking its manifest, every file's size, and the hashes of its schema and indexes.

    The TFRecord files are hashed too if they are local and not very large, or if `check_all` is set. Either way, each
    example is checked against the index when it is read.
    """
    folder = locate(path)
    manifest = read_manifest(folder)
    check_sizes(folder, manifest.files)
    check_hash(folder, manifest.features)
    tfrecord_files = [shard.records for shard in manifest.shards]
    quick_to_hash = is_local(folder) and sum(file.size for file in tfrecord_files) <= MAX_FULL_CHECK_BYTES
    if check_all or quick_to_hash:
        for file in tfrecord_files:
            check_hash(folder, file)
    return Dataset(folder, manifest)
