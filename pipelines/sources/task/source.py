"""The `task` source: the files of GLUE, E2E and DART, as their publishers ship them.

They name no users, so each example is protected alone. Each file's name gives its split.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.cells import BadFile, BadRow, CellReader, CellValues, agreed_value
from pipelines.formats.delimited.rows import read_delimited
from pipelines.formats.delimited.tsv_quotes import QUOTES_ARE_TEXT, quotes_option
from pipelines.formats.fields import Field, Row
from pipelines.formats.inputs import find_files, plain_name
from pipelines.formats.json_lines import read_json_lines
from pipelines.formats.parquet import read_parquet
from pipelines.records.record import NO_LABEL, NO_REFERENCE, Dropped, Record, Source, make_record, malformed
from pipelines.sources.table.columns import with_metadata, with_pair
from pipelines.sources.table.example_level import EXAMPLES_NOT_COVERED, with_example_as_user
from pipelines.sources.task.glue import GLUE
from pipelines.sources.task.linearising import parse_dart_entries, parse_e2e_entries, table_to_text_record

# Matched whole, because GLUE's folders hold the same rows again, as in original/multinli_1.0_train.jsonl.
_FILE_NAME = re.compile(
    r"(?:dart-v[\d.]+-full-)?(?P<split>train|dev|validation|test)(?:set|set_w_refs|_matched|(?P<mismatched>_mismatched))?"
    r"(?:-\d+-of-\d+)?\.(?P<format>\w+)"
)
_WITHHELD_LABELS = ("", "-", "-1")  # how publishers write that there is no label

_BenchmarkRow = Sequence[tuple[Field, CellValues]]  # each wanted column, with its cells in one row


def _parse_file_name(file: UPath) -> dict[str, str]:
    """Returns the "split", "mismatched" and "format" in a publisher's file name, and nothing for any other name."""
    match = _FILE_NAME.fullmatch(plain_name(file))
    return match.groupdict() if match else {}


def _split_of(file: UPath) -> str:
    """Returns the split that the file's records go to.

    MNLI's test labels are secret, and results are reported on its two dev sets. So the matched one is the split
    validation, and the mismatched one stands in as the split test.
    """
    name = _parse_file_name(file)
    if name["split"] in ("train", "test"):
        return name["split"]
    return "test" if name["mismatched"] else "validation"


def _is_mismatched_dev_set(file: UPath) -> bool:
    name = _parse_file_name(file)
    return bool(name["mismatched"]) and name["split"] != "test"


@dataclass(frozen=True, kw_only=True)
class BenchmarkSource(Source):
    """The base of the benchmarks' sources. A subclass names the columns, and turns a row into records."""

    formats: ClassVar[tuple[str, ...]]  # the extensions of the files that it reads
    example_file_names: ClassVar[str]  # for the message when no file is found

    task: str
    cells: CellReader

    @abstractmethod
    def _column_names(self, file: UPath) -> Sequence[str]:
        """Returns the names of the input columns, and last that of the label or the references."""

    @abstractmethod
    def _convert_row(self, row: _BenchmarkRow, line: int) -> list[Record | Dropped]:
        """Returns the row's results, of which there is at least one. Raises BadRow or BadFile."""

    def read(self, file: UPath) -> Iterator[Record | Dropped]:
        """Yields a result for each example in the file, in the split that the file's name gives."""
        split = _split_of(file)
        is_test_file = _parse_file_name(file)["split"] == "test"
        test_split_is_taken = is_test_file and any(map(_is_mismatched_dev_set, self.files))
        remedy = f"Check that --task {self.task} is what this file holds, as its publisher ships it."
        fields = [Field(name, "--task", remedy=remedy) for name in self._column_names(file)]
        fields[-1] = fields[-1]._replace(optional=is_test_file)  # a test file may come without its answers
        for row in self._read_rows(file, fields):
            if isinstance(row, Dropped):
                yield row
                continue
            try:
                results = self._convert_row(list(zip(fields, row.values, strict=True)), row.line)
                if test_split_is_taken and isinstance(results[0], Record):
                    raise BadFile(
                        "this test file has labels, and the mismatched dev set is the split test. Give one of them."
                    )
            except BadRow as error:
                results = [malformed(row.line, str(error))]
            except BadFile as error:
                raise DataError(f"{file}, line {row.line}: {error}") from None
            for result in results:
                yield with_example_as_user(result._replace(split=split)) if isinstance(result, Record) else result

    def _read_rows(self, file: UPath, fields: Sequence[Field]) -> Iterator[Row | Dropped]:
        file_format = _parse_file_name(file)["format"]
        if file_format in ("csv", "tsv"):
            tsv_quotes = self.options.get("tsv_quotes", QUOTES_ARE_TEXT if file_format == "tsv" else None)
            return read_delimited(file, fields, self.cells.encoding, tsv_quotes=tsv_quotes)
        if file_format == "parquet":
            return read_parquet(file, fields, self.cells.encoding)
        return read_json_lines(file, fields, self.cells.encoding)


class GlueBenchmark(BenchmarkSource):
    """Reads a GLUE task, in which a row is a sentence or a pair of sentences, with a label."""

    formats = ("tsv", "parquet", "jsonl")
    example_file_names = "GLUE's train.tsv, dev.tsv and test.tsv, or Hugging Face's train-00000-of-00001.parquet"

    def _column_names(self, file: UPath) -> Sequence[str]:
        schema = GLUE[self.task]
        if _parse_file_name(file)["format"] == "tsv":
            return schema.tsv_columns
        return (*schema.features, "label")

    def _convert_row(self, row: _BenchmarkRow, line: int) -> list[Record | Dropped]:
        *sentence_columns, label_column = row
        spelling = self.cells.label(*label_column).lower()
        if spelling in _WITHHELD_LABELS:
            return [Dropped(NO_LABEL)]
        label = self._label_name(spelling)
        sentences = [self.cells.text(field, values) for field, values in sentence_columns]
        result = with_metadata(make_record(None, sentences[0]), {"label": label})
        if len(sentences) > 1:
            result = with_pair(result, sentences[1])
        return [result]

    def _label_name(self, spelling: str) -> str:
        """Returns the name of a label that is written as its name or its number. Raises BadRow for any other."""
        names = GLUE[self.task].labels
        names_by_number = {str(number): name for number, name in enumerate(names)}
        label = names_by_number.get(spelling, spelling)
        if label.startswith('"'):
            raise BadRow("the label is in quotes, which GLUE's files take as text; save the file without quoting")
        if label not in names:
            raise BadRow(f"the label is none of {self.task}'s: {', '.join(names)}, or their numbers from 0")
        return label


class E2eBenchmark(BenchmarkSource):
    """Reads E2E, in which a row is a table of a restaurant's attributes, with one reference text."""

    formats = ("csv",)
    example_file_names = "trainset.csv, devset.csv and testset_w_refs.csv"

    def _column_names(self, file: UPath) -> Sequence[str]:
        return "mr", "ref"

    def _convert_row(self, row: _BenchmarkRow, line: int) -> list[Record | Dropped]:
        meaning_representation, reference = (self.cells.text(field, values) for field, values in row)
        return [table_to_text_record(parse_e2e_entries(meaning_representation), reference)]


class DartBenchmark(BenchmarkSource):
    """Reads DART, in which a row is a set of triples with several reference texts.

    Each reference counts as one input record, as it does in E2E, where it has a row of its own.
    """

    formats = ("json", "jsonl")
    example_file_names = "dart-v1.1.1-full-train.json or train.json, and the same for dev and test"

    def _column_names(self, file: UPath) -> Sequence[str]:
        return "tripleset", "annotations"

    def _convert_row(self, row: _BenchmarkRow, line: int) -> list[Record | Dropped]:
        tripleset, annotations = (agreed_value(field, values) for field, values in row)
        if not isinstance(annotations, list | None):
            raise BadRow("'annotations' is not a list")
        if not annotations:
            return [Dropped(NO_REFERENCE)]
        return [self._convert_annotation(tripleset, annotation, line) for annotation in annotations]

    def _convert_annotation(self, tripleset: object, annotation: object, line: int) -> Record | Dropped:
        """Returns the record of one reference. A malformed one is dropped without the row's others."""
        texts = []
        if isinstance(annotation, tuple):  # a JSON object arrives as a tuple of (key, value) pairs
            texts = [value for key, value in annotation if key == "text"]
        if not texts:
            return malformed(line, "an annotation is not an object with a 'text'")
        try:
            entries = parse_dart_entries(tripleset)
            reference = self.cells.text(Field("text", "--task"), texts)
            return table_to_text_record(entries, reference)
        except BadRow as error:
            return malformed(line, str(error))


_SOURCE_BY_TASK: dict[str, type[GlueBenchmark | E2eBenchmark | DartBenchmark]] = {
    **dict.fromkeys(GLUE, GlueBenchmark),
    "e2e": E2eBenchmark,
    "dart": DartBenchmark,
}


def open_task(
    inputs: Sequence[PathLike],
    out: UPath,
    *,
    task: str | None = None,
    encoding: str = "utf-8",
    tsv_quotes: str | None = None,
) -> BenchmarkSource:
    """Returns the source for one benchmark's files. The keywords are the flags of `prepare task`."""
    name = (task or "").lower().replace("-", "")  # GLUE's folder is SST-2
    if name not in _SOURCE_BY_TASK:
        problem = "The source task needs --task" if task is None else f"There is no --task {task!r}"
        raise DataError(f"{problem}. Choose one of {', '.join(_SOURCE_BY_TASK)}.")
    source_class = _SOURCE_BY_TASK[name]
    cells = CellReader(encoding, None)
    description = (
        f"the files of {name} under their publisher's names, such as {source_class.example_file_names}, "
        "plain or with .gz added"
    )
    files = find_files(
        inputs, out, lambda file: _parse_file_name(file).get("format") in source_class.formats, description
    )
    return source_class(
        task=name,
        cells=cells,
        files=files,
        options={"task": name, "encoding": encoding, **quotes_option(tsv_quotes)},
        unit=EXAMPLE_UNIT,
        not_covered=EXAMPLES_NOT_COVERED,
        comes_split=True,
    )
