"""The `tfds` source: the files of a prepared TensorFlow Datasets dataset, keyed by a feature."""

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
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record, malformed, too_large
from pipelines.sources.tf_examples import BadFeature, ExampleSource

_OTHER_FORMAT = re.compile(r".*(?:\.(array_record|parquet)-\d+-of-\d+|-\d+-of-\d+\.(array_record|parquet))")
_FAILED_TRY = re.compile(r"^incomplete\.|\.incomplete")  # a folder that TFDS did not finish
_BATCH_RECORDS = 1024


@dataclass(frozen=True, kw_only=True)
class Tfds(ExampleSource):
    def read(self, file: UPath) -> Iterator[Record | Dropped]:
        lookup, split = self.lookup(file), self.split_of(file)
        for number, data in _records(file):
            if (features := parse_example(data)) is None:
                yield malformed(number, "not a tf.Example")
                continue
            if not features and parse_group(data) is not None:
                raise DataError(f"{file} holds groups of examples, as Dataset Grouper writes. Use the source grouper.")
            lookup.see(features)
            try:
                yield self.result(file, number, self.owner(file, number, features), features, split)
            except BadFeature as error:
                yield malformed(number, str(error))
        lookup.finish()


def _records(file: UPath) -> Iterator[tuple[int, bytes]]:
    match = _OTHER_FORMAT.fullmatch(file.name.lower())
    if match is None:
        yield from read_records(file)
        return
    for number, data in enumerate(_parquet(file) if "parquet" in match.groups() else _array_record(file), 1):
        if len(data) > MAX_RECORD_SIZE:
            raise too_large(file, number)
        yield number, data


def _parquet(file: UPath) -> Iterator[bytes]:
    """TFDS keeps the serialized examples in one column."""
    with open_bytes(file, lambda: 1) as stream:
        try:
            parquet = pq.ParquetFile(stream)
            if parquet.schema_arrow != pa.schema([("data", pa.binary())]):
                raise DataError(f"{file} is Parquet that TFDS did not write. Use the source table.")
            for batch in parquet.iter_batches(_BATCH_RECORDS):
                yield from (data or b"" for data in batch.column(0).to_pylist())
        except pa.ArrowException:
            raise DataError(f"{file} is truncated, damaged or not Parquet. Download or write it again.") from None


def _array_record(file: UPath) -> Iterator[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        raise DataError(f"{file} is in the ArrayRecord format. Install array-record, on every worker too.") from None
    # The library reads local files only.
    with tempfile.NamedTemporaryFile() as copy, open_bytes(file, lambda: 1) as stream:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        reader = ArrayRecordReader(copy.name)
        try:
            total = reader.num_records() if reader.ok() else 0
            for start in range(0, total, _BATCH_RECORDS):
                yield from reader.read(list(range(start, min(start + _BATCH_RECORDS, total))))
            reader.close()  # raises if the file could not be opened
        except RuntimeError:
            raise DataError(f"{file} is truncated, damaged or not ArrayRecord. Download or write it again.") from None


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
) -> Tfds:
    if public and (user_field is not None or unit is not None or by_domain):
        raise DataError("A --public corpus has no users. Leave out --public, or --user-field, --by-domain and --unit.")
    if not public and user_field is None:
        user_field = "user"
    description = "the folder of a dataset that TFDS has prepared, or files such as NAME-train.tfrecord-00000-of-00001"
    files = find_files(
        inputs, out, lambda file: is_tfrecord(file) or bool(_OTHER_FORMAT.fullmatch(file.name.lower())), description
    )
    files = [file for file in files if not _FAILED_TRY.search(file.parent.name)] or files
    options = {"user_field": user_field, "text_field": text_field, "date_field": date_field, "url_field": url_field}
    flags = {"by_domain": by_domain, "keep_splits": keep_splits, "public": public}
    return Tfds.from_options(files, options | flags | {"unit": unit, "date_order": date_order}, None)
