"""`prepare` of tables that are given in Python, and reading a dataset back."""

import enum
import json
import re
import sys
import tempfile
import types
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from upath import UPath

import usertune
from pipelines.dataset import DataError
from pipelines.dataset.writer import write_corpus, write_dataset
from pipelines.formats.inputs import open_bytes
from pipelines.formats.typed.python_rows import paths_or_rows
from pipelines.records.record import Dropped

ROWS = [
    {"user": 2**60 + 1, "text": "é\none", "sent": datetime(2024, 1, 2, 3, 4, tzinfo=UTC), "label": True, "score": 0.5},
    {"user": 2**60 + 2, "text": "two", "sent": None, "label": False, "score": 1.5},
    {"user": 2**60 + 1, "text": None, "sent": None, "label": True, "score": None},
]
OPTIONS = {"date_field": "sent", "label_field": "label", "keep_field": "score"}


class Dataset:
    """What `prepare` uses of the class of this name in Hugging Face's `datasets`."""

    def __init__(self, table, format_type=None):
        self._table = table
        self.format = {"type": format_type}

    def with_format(self, format_type):
        return {"arrow": self._table}[format_type]


@pytest.fixture(autouse=True)
def datasets(monkeypatch):
    module = types.SimpleNamespace(Dataset=Dataset, DatasetDict=type("DatasetDict", (dict,), {}))
    monkeypatch.setitem(sys.modules, "datasets", module)
    return module


@pytest.fixture
def read_rows(read):
    def results(table, **options):
        with paths_or_rows(table).as_file() as file:
            return read("table", file, **options)

    return results


def pairs(results):
    return [result.reason if isinstance(result, Dropped) else (result.user, result.text) for result in results]


TABLES = {
    "list": lambda: ROWS,
    "generator": lambda: iter(ROWS),
    "frame": lambda: pd.DataFrame(ROWS),
    "indexed frame": lambda: pd.DataFrame(ROWS).set_index("user"),
    "nullable frame": lambda: pd.DataFrame(ROWS).convert_dtypes(),
    "arrow frame": lambda: pd.DataFrame(ROWS).convert_dtypes(dtype_backend="pyarrow"),
    "categorical frame": lambda: pd.DataFrame(ROWS).astype("category"),
    "arrow": lambda: pa.Table.from_pylist(ROWS),
    "batches": lambda: pa.Table.from_pylist(ROWS).to_reader(1),
    "dataset": lambda: Dataset(pa.Table.from_pylist(ROWS)),
}


@pytest.fixture
def rows_file(save):
    return save("rows.jsonl", "".join(json.dumps(row, default=str) + "\n" for row in ROWS))


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_records_of_the_same_rows_in_a_file(read, read_rows, rows_file, kind):
    results = read_rows(TABLES[kind](), **OPTIONS)
    assert pairs(results) == [(str(2**60 + 1), "é\none"), (str(2**60 + 2), "two"), "empty"]
    assert results == read("table", rows_file, **OPTIONS)


@pytest.mark.parametrize("kind", ["frame", "arrow"])
def test_a_table_gives_the_files_dataset_and_leaves_no_copy(rows_file, tmp_path, monkeypatch, kind):
    expected = usertune.prepare("table", rows_file, tmp_path / "file", **OPTIONS)
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    memory = UPath("memory://").fs
    files_before = set(memory.store)
    result = usertune.prepare(source="table", inputs=TABLES[kind](), out=tmp_path / "out", **OPTIONS)
    places = {"path": "", "ledger": "", "warnings": []}
    assert result | places == expected | places
    with pytest.raises(DataError, match="has no field 'author'"):
        usertune.prepare("table", TABLES[kind](), tmp_path / "failed", user_field="author")
    assert set(memory.store) == files_before and not list(temporary.iterdir())
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in (tmp_path / "file").iterdir()}


def test_a_repeated_call_knows_the_same_rows_from_others_of_their_size_and_rebuild_says_so(tmp_path):
    table = pa.table({"user": ["ann", "bob", "cy"], "text": ["one", "two", "six"]})
    out = tmp_path / "out"
    first = usertune.prepare("table", table, out)
    written = (out / "manifest.json").stat().st_mtime_ns
    assert usertune.prepare("table", pa.concat_tables([table[:1], table[1:]]), out) == first
    with pytest.raises(DataError, match="other inputs or settings"):
        usertune.prepare("table", table.set_column(1, "text", [["one", "two", "ten"]]), out)
    assert (out / "manifest.json").stat().st_mtime_ns == written
    with pytest.raises(DataError, match=r"given in Python.*call `prepare` again"):
        usertune.rebuild(out)


class Plan(enum.Enum):
    GOLD = 17


MIXED = [
    ({"user": 17, "text": 42}, ("17", "42")),
    ({"user": "017", "text": 4.5}, ("17", "4.5")),
    ({"user": 17.0, "text": b"caf\xc3\xa9", "unused": object()}, ("17", "café")),
    ({"user": np.int64(2**60 + 1), "text": np.str_("a")}, (str(2**60 + 1), "a")),
    ({"user": Decimal(2**70), "text": "a\u2028b"}, (str(2**70), "a\u2028b")),
    ({"user": uuid.UUID(int=2**127), "text": "a"}, (str(8 * 10**31), "a")),
    ({"user": Plan.GOLD, "text": "a"}, ("17", "a")),
    *(
        ({"user": nobody, "text": "a"}, "no_owner")
        for nobody in (None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "s"))
    ),
    ({"user": object(), "text": "a"}, "malformed"),
    ({"user": "ann", "text": ["a"]}, "malformed"),
    ({"user": "ann", "text": "\ud800"}, "malformed"),
    ({"user": "ann", "text": b"\xff"}, "malformed"),
]


@pytest.mark.parametrize("as_table", [list, lambda rows: pd.DataFrame(rows, dtype=object)], ids=["list", "frame"])
def test_each_row_is_read_as_it_would_be_alone_whatever_types_the_others_have(read_rows, as_table, caplog):
    rows, expected = zip(*MIXED, strict=True)
    assert pairs(read_rows(as_table(rows))) == list(expected)
    assert "'unused' holds a value of the type object, first in row 3" in caplog.text
    for row, result in MIXED:
        assert pairs(read_rows(as_table([row]))) == [result]


def test_an_item_that_is_no_dict_is_one_malformed_row(read_rows):
    assert pairs(read_rows([["ann", "one"], None, {"user": "bob", "text": "two"}])) == [
        *["malformed"] * 2,
        ("bob", "two"),
    ]


def test_one_users_tool_call_does_not_change_anothers(read_rows):
    def chat(user, arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": arguments}}]}
        return {"user": user, "messages": np.array([{"role": "user", "content": "Where?"}, call])}

    ann, _ = read_rows(pd.DataFrame([chat("ann", {"order": 7}), chat("bob", {"order": 0.5, "town": "Ely"})]))
    assert json.dumps(ann.messages[1].tool_calls[0].arguments) == '{"order": 7}'


@pytest.mark.parametrize(
    ("dtype", "user"), [("float64", 2**60), *((dtype, 123456789) for dtype in ("float32", "Float32", "float[pyarrow]"))]
)
def test_an_id_that_a_frame_has_rounded_stops_the_job(read_rows, dtype, user):
    frame = pd.DataFrame({"user": [float(user), None], "text": "one"}).astype({"user": dtype})
    with pytest.raises(DataError, match=r"line 1: .*may have lost digits"):
        read_rows(frame)


def test_two_columns_of_one_name_must_agree(read_rows):
    with pytest.raises(DataError, match="2 fields are named 'user'"):
        read_rows(pd.DataFrame([["ann", "bob", "one"]], columns=["user", "user", "text"]))


def test_what_is_no_table_is_refused_with_a_remedy(datasets, tmp_path):
    loop = {"user": "ann"}
    loop["text"] = loop
    for inputs, message in [
        ({"user": ["ann"], "text": ["one"]}, "of the type dict. Give paths, a pandas DataFrame"),
        (None, "of the type NoneType"),
        ([pd.DataFrame(ROWS)] * 2, "items of the type DataFrame"),
        (["a.csv", ROWS[0]], "items of the type dict and str"),
        (datasets.DatasetDict(train=None), r'as in dataset\["train"\]'),
        (Dataset(pa.Table.from_pylist(ROWS), "custom"), "has a transform"),
        ([loop], "Row 1 holds itself"),
        ([], "No input was given"),
    ]:
        with pytest.raises(DataError, match=message):
            usertune.prepare("table", inputs, tmp_path / "out")
    with pytest.raises(DataError, match="'email' reads files"):
        usertune.prepare("email", ROWS, tmp_path / "out")
    with pytest.raises(DataError, match="`encoding` applies to files"):
        usertune.prepare("table", ROWS, tmp_path / "out", encoding="cp1252")


def test_a_column_of_paths_is_still_paths():
    assert paths_or_rows(pd.Series(["a.csv", "b.csv"])) == ["a.csv", "b.csv"]


def test_two_readers_of_the_rows_do_not_share_a_position():
    with paths_or_rows(ROWS).as_file() as file, open_bytes(file, int) as first, open_bytes(file, int) as second:
        assert first.read() == second.read() != b""


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch, capsys):
    reference = (Path(__file__).parents[2] / "docs/reference/python.md").read_text()
    page = reference.partition("## Preparing a table in memory")[2]
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert capsys.readouterr().out.startswith("2 3\n")
    assert sorted(names["texts"]) == sorted(row["text"] for row in names["rows"])


def test_a_dataset_is_read_back_by_user_and_by_example(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.dataset.split._ITERATED_EXAMPLES", 2)
    texts = {"ann": ["a", "b", "c"], "bob": ["d"], "cy": ["e", "f", "g"]}
    write_dataset(tmp_path / "users", {"train": texts}, "person")
    dataset = usertune.open_dataset(tmp_path / "users")
    train = dataset.split("train")
    by_user = list(train.by_user())
    assert [[example.text for example in user.examples] for user in by_user] == list(texts.values())
    assert [user.user_id for user in by_user] == [train.user_id(number) for number in range(3)]
    assert [example.text for example in train] == list("abcdefg")
    assert list(dataset.split("test").by_user()) == []


def test_a_public_corpus_is_read_back_by_example_only(tmp_path):
    write_corpus(tmp_path / "corpus", {"train": ["a", "b"]})
    train = usertune.open_dataset(tmp_path / "corpus").split("train")
    assert [example.text for example in train] == ["a", "b"]
    with pytest.raises(DataError, match="has no users"):
        list(train.by_user())
