"""The `task` source: the benchmarks' files as their publishers ship them. They name no users."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.cells import BadFile, BadRow, Cells, Values, agreed
from pipelines.formats.delimited import read_delimited
from pipelines.formats.fields import Field, Row
from pipelines.formats.inputs import find_files, plain_name
from pipelines.formats.json_lines import read_json_lines
from pipelines.formats.parquet import read_parquet
from pipelines.records.record import NO_LABEL, NO_REFERENCE, Dropped, Record, Source, malformed, record
from pipelines.sources.table.columns import with_notes, with_pair
from pipelines.sources.table.example_level import EXAMPLES_NOT_COVERED, own_unit
from pipelines.sources.task.glue import GLUE
from pipelines.sources.task.linearising import dart_entries, described, e2e_entries

# Matched whole, because GLUE's folders hold the same rows again, as in original/multinli_1.0_train.jsonl.
_FILE_NAME = re.compile(
    r"(?:dart-v[\d.]+-full-)?(?P<split>train|dev|validation|test)(?:set|set_w_refs|_matched|(?P<mismatched>_mismatched))?"
    r"(?:-\d+-of-\d+)?\.(?P<format>\w+)"
)
_WITHHELD = ("", "-", "-1")  # how publishers write that there is no label

_Cells = Sequence[tuple[Field, Values]]


def _name(file: UPath) -> dict[str, str]:
    """The parts of a publisher's file name, or none for any other."""
    return match.groupdict() if (match := _FILE_NAME.fullmatch(plain_name(file))) else {}


def _split(file: UPath) -> str:
    """MNLI's test labels are secret and results are given on its two dev sets, so the second one stands in."""
    name = _name(file)
    if name["split"] in ("train", "test"):
        return name["split"]
    return "test" if name["mismatched"] else "validation"


@dataclass(frozen=True, kw_only=True)
class Benchmark(Source):
    formats: ClassVar[tuple[str, ...]]
    file_names: ClassVar[str]

    task: str
    cells: Cells

    @abstractmethod
    def _columns(self, file: UPath) -> Sequence[str]:
        """The inputs, and last the label or the references."""

    @abstractmethod
    def _results(self, row: _Cells, line: int) -> list[Record | Dropped]:
        """Raises BadRow or BadFile."""

    def read(self, file: UPath) -> Iterator[Record | Dropped]:
        split, is_test_file = _split(file), _name(file)["split"] == "test"
        taken = is_test_file and any(
            _name(other)["mismatched"] and _name(other)["split"] != "test" for other in self.files
        )
        remedy = f"Check that --task {self.task} is what this file holds, as its publisher ships it."
        fields = [Field(name, "--task", remedy=remedy) for name in self._columns(file)]
        fields[-1] = fields[-1]._replace(optional=is_test_file)
        for row in self._rows(file, fields):
            if isinstance(row, Dropped):
                yield row
                continue
            try:
                results = self._results(list(zip(fields, row.values, strict=True)), row.line)
                if taken and isinstance(results[0], Record):
                    raise BadFile(
                        "this test file has labels, and the mismatched dev set is the split test. Give one of them."
                    )
            except BadRow as error:
                results = [malformed(row.line, str(error))]
            except BadFile as error:
                raise DataError(f"{file}, line {row.line}: {error}") from None
            for result in results:
                yield own_unit(result._replace(split=split)) if isinstance(result, Record) else result

    def _rows(self, file: UPath, fields: Sequence[Field]) -> Iterator[Row | Dropped]:
        format, encoding = _name(file)["format"], self.cells.encoding
        if format in ("csv", "tsv"):
            return read_delimited(file, fields, encoding, bare_tabs=format == "tsv")
        return (read_parquet if format == "parquet" else read_json_lines)(file, fields, encoding)


class Classification(Benchmark):
    formats = ("tsv", "parquet", "jsonl")
    file_names = "GLUE's train.tsv, dev.tsv and test.tsv, or Hugging Face's train-00000-of-00001.parquet"

    def _columns(self, file: UPath) -> Sequence[str]:
        glue = GLUE[self.task]
        return glue.tsv_columns if _name(file)["format"] == "tsv" else (*glue.features, "label")

    def _results(self, row: _Cells, line: int) -> list[Record | Dropped]:
        names, given = GLUE[self.task].labels, self.cells.label(*row[-1]).lower()
        if given in _WITHHELD:
            return [Dropped(NO_LABEL)]
        label = {str(number): name for number, name in enumerate(names)}.get(given, given)
        if label.startswith('"'):
            raise BadRow("the label is in quotes, which GLUE's files take as text; save the file without quoting")
        if label not in names:
            raise BadRow(f"the label is none of {self.task}'s: {', '.join(names)}, or their numbers from 0")
        first, *second = (self.cells.text(*cell) for cell in row[:-1])
        return [with_pair(with_notes(record(None, first), {"label": label}), "".join(second))]


class E2e(Benchmark):
    formats = ("csv",)
    file_names = "trainset.csv, devset.csv and testset_w_refs.csv"

    def _columns(self, file: UPath) -> Sequence[str]:
        return "mr", "ref"

    def _results(self, row: _Cells, line: int) -> list[Record | Dropped]:
        meaning, reference = (self.cells.text(*cell) for cell in row)
        return [described(e2e_entries(meaning), reference)]


class Dart(Benchmark):
    """Each reference counts as a record, as it is a row in E2E."""

    formats = ("json", "jsonl")
    file_names = "dart-v1.1.1-full-train.json or train.json, and the same for dev and test"

    def _columns(self, file: UPath) -> Sequence[str]:
        return "tripleset", "annotations"

    def _results(self, row: _Cells, line: int) -> list[Record | Dropped]:
        tripleset, annotations = (agreed(*cell) for cell in row)
        if not isinstance(annotations, list | None):
            raise BadRow("'annotations' is not a list")
        results = [self._result(tripleset, annotation, line) for annotation in annotations or ()]
        return results or [Dropped(NO_REFERENCE)]

    def _result(self, tripleset: object, annotation: object, line: int) -> Record | Dropped:
        texts = [value for key, value in annotation if key == "text"] if isinstance(annotation, tuple) else []
        try:
            if not texts:
                raise BadRow("an annotation is not an object with a 'text'")
            return described(dart_entries(tripleset), self.cells.text(Field("text", "--task"), texts))
        except BadRow as error:
            return malformed(line, str(error))


_TASKS: dict[str, type[Classification | E2e | Dart]] = {**dict.fromkeys(GLUE, Classification), "e2e": E2e, "dart": Dart}


def open_task(inputs: Sequence[PathLike], out: UPath, *, task: str | None = None, encoding: str = "utf-8") -> Benchmark:
    name = (task or "").lower().replace("-", "")  # GLUE's folder is SST-2
    if name not in _TASKS:
        problem = "The source task needs --task" if task is None else f"There is no --task {task!r}"
        raise DataError(f"{problem}. Choose one of {', '.join(_TASKS)}.")
    kind, cells = _TASKS[name], Cells(encoding, None)
    description = (
        f"the files of {name} under their publisher's names, such as {kind.file_names}, plain or with .gz added"
    )
    return kind(
        task=name,
        cells=cells,
        files=find_files(inputs, out, lambda file: _name(file).get("format") in kind.formats, description),
        options={"task": name, "encoding": encoding},
        unit=EXAMPLE_UNIT,
        not_covered=EXAMPLES_NOT_COVERED,
        comes_split=True,
    )
