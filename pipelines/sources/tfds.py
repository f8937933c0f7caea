"""The `tfds` source: the files of a prepared TensorFlow Datasets dataset. A feature names each text's user."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.inputs import find_files, open_bytes
from pipelines.formats.tfrecords import is_tfrecord, parse_example, parse_group, read_records
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record, malformed, too_large_error
from pipelines.sources.tf_examples import BadFeature, TfExampleSource

# The name of a shard in one of TFDS's formats other than TFRecord.
_OTHER_FORMAT_SHARD = re.compile(r".*(?:\.(array_record|parquet)-\d+-of-\d+|-\d+-of-\d+\.(array_record|parquet))")
_UNFINISHED_FOLDER = re.compile(r"^incomplete\.|\.incomplete")  # a folder that TFDS did not finish
_RECORDS_PER_BATCH = 1024


@dataclass(frozen=True, kw_only=True)
class TfdsSource(TfExampleSource):
    """Reads TFDS shards in the TFRecord, Parquet or ArrayRecord format. Each shard is one part."""

    def read(self, file: UPath) -> Iterator[Record | Dropped]:
        """Yields a result for each example in the shard."""
        feature_check = self.start_feature_check(file)
        split = self.split_of(file)
        for number, data in _read_shard(file):
            features = parse_example(data)
            if features is None:
                yield malformed(number, "not a tf.Example")
                continue
            if not features and parse_group(data) is not None:
                raise DataError(f"{file} holds groups of examples, as Dataset Grouper writes. Use the source grouper.")
            feature_check.observe(features)
            try:
                user = self.find_owner(file, number, features)
                yield self.to_record(file, number, user, features, split)
            except BadFeature as error:
                yield malformed(number, str(error))
        feature_check.finish()


def _read_shard(file: UPath) -> Iterator[tuple[int, bytes]]:
    """Yields each serialized example with its number, from 1. The file's name tells its format."""
    match = _OTHER_FORMAT_SHARD.fullmatch(file.name.lower())
    if match is None:
        yield from read_records(file)
        return
    examples = _read_parquet_shard(file) if "parquet" in match.groups() else _read_array_record_shard(file)
    for number, data in enumerate(examples, 1):
        if len(data) > MAX_RECORD_SIZE:
            raise too_large_error(file, number)
        yield number, data


def _read_parquet_shard(file: UPath) -> Iterator[bytes]:
    """Yields the serialized examples, which TFDS keeps in one binary column."""
    with open_bytes(file, lambda: 1) as stream:
        try:
            parquet = pq.ParquetFile(stream)
            if parquet.schema_arrow != pa.schema([("data", pa.binary())]):
                raise DataError(f"{file} is Parquet that TFDS did not write. Use the source table.")
            for batch in parquet.iter_batches(_RECORDS_PER_BATCH):
                yield from (data or b"" for data in batch.column(0).to_pylist())
        except pa.ArrowException:
            raise DataError(f"{file} is truncated, damaged or not Parquet. Download or write it again.") from None


def _read_array_record_shard(file: UPath) -> Iterator[bytes]:
    """Yields the serialized examples. It needs the optional package array-record."""
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        raise DataError(f"{file} is in the ArrayRecord format. Install array-record, on every worker too.") from None
    # The library reads local files only, so it gets a temporary copy.
    with tempfile.NamedTemporaryFile() as copy, open_bytes(file, lambda: 1) as stream:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        reader = ArrayRecordReader(copy.name)
        try:
            total = reader.num_records() if reader.ok() else 0
            for start in range(0, total, _RECORDS_PER_BATCH):
                yield from reader.read(list(range(start, min(start + _RECORDS_PER_BATCH, total))))
            reader.close()  # raises if the file could not be opened
        except RuntimeError:
            raise DataError(f"{file} is truncated, damaged or not ArrayRecord. Download or write it again.") from None


def _is_shard(file: UPath) -> bool:
    return is_tfrecord(file) or bool(_OTHER_FORMAT_SHARD.fullmatch(file.name.lower()))


def open_tfds(
    inputs: Sequence[PathLike],
    out: UPath,
    *,
    user_field: str | None = None,
    text_field: str = "text",
    date_field: str | None = None,
    date_order: str | None = None,
    url_field: str | None = None,
    by_domain: bool = False,
    keep_splits: bool = False,
    public: bool = False,
    unit: str | None = None,
) -> TfdsSource:
    """Returns the source for the TFDS shards among the inputs. The keywords are the flags of `prepare tfds`.

    Shards in a folder that TFDS did not finish are read only if there are no others.
    """
    if public and (user_field is not None or unit is not None or by_domain):
        raise DataError("A --public corpus has no users. Leave out --public, or --user-field, --by-domain and --unit.")
    if not public and user_field is None:
        user_field = "user"
    description = "the folder of a dataset that TFDS has prepared, or files such as NAME-train.tfrecord-00000-of-00001"
    files = find_files(inputs, out, _is_shard, description)
    finished_files = [file for file in files if not _UNFINISHED_FOLDER.search(file.parent.name)]
    if finished_files:
        files = finished_files
    options = {
        "user_field": user_field,
        "text_field": text_field,
        "date_field": date_field,
        "url_field": url_field,
        "by_domain": by_domain,
        "keep_splits": keep_splits,
        "public": public,
        "unit": unit,
        "date_order": date_order,
    }
    return TfdsSource.from_options(files, options, fallback_privacy_unit=None)
