"""An id of any Arrow type is read one way: in a column or deep in a list, and from a file or from Python."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import DataError
from pipelines.formats.typed.python_rows import PythonRows
from pipelines.records.record import Record

ID = uuid.UUID("3f2a9c1e-77b0-4d5e-9a41-c2d8e6f01b37")
EXACT_IDS = {
    "binary(16)": (pa.array([ID.bytes], pa.binary(16)), ID.hex),
    "categories of binary(16)": (pa.array([ID.bytes], pa.binary(16)).dictionary_encode(), ID.hex),
    "uuid": (pa.array([ID.bytes], pa.uuid()), ID.hex),
    "binary": (pa.array([b"Ann"]), "ann"),
    "categories of binary": (pa.array([b"Ann"]).dictionary_encode(), "ann"),
    "float32": (pa.array([2**24 - 1.0], pa.float32()), "16777215"),
    "float16": (pa.array(np.float16([2047])), "2047"),
}
ROUNDED_IDS = {
    "float32": pa.array([2**24 + 1.0], pa.float32()),
    "float16": pa.array(np.float16([2049])),
    "float64": pa.array([2**53 + 1.0]),
}


def list_of(**members):
    return pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays(list(members.values()), list(members)))


@pytest.fixture(params=["parquet", "arrow", "pandas"])
def read_columns(request, read, tmp_path):
    def results(columns, **options):
        table = pa.table(columns)
        if request.param == "parquet":
            pq.write_table(table, tmp_path / "a.parquet")
            return read("table", tmp_path / "a.parquet", **options)
        rows = table if request.param == "arrow" else table.to_pandas(types_mapper=pd.ArrowDtype)
        with PythonRows(rows).as_file() as file:
            return read("table", file, **options)

    return results


@pytest.fixture(params=["column", "record", "record's author"])
def read_with_ids(request, read_columns):
    def results(ids):
        text = pa.array(["hi"])
        if request.param == "column":
            return read_columns({"user": ids, "text": text})
        if request.param == "record":
            return read_columns({"posts": list_of(user=ids, text=text)}, records_field="posts")
        posts = list_of(author=pa.StructArray.from_arrays([ids], ["id"]), text=text)
        return read_columns({"posts": posts}, records_field="posts", user_field="author.id")

    return results


@pytest.mark.parametrize("kind", EXACT_IDS)
def test_an_id_is_the_user_that_its_text_names(read_with_ids, kind):
    ids, user = EXACT_IDS[kind]
    assert read_with_ids(ids) == [Record(user, "hi")]


@pytest.mark.parametrize("kind", ROUNDED_IDS)
def test_an_id_that_was_rounded_stops_the_job(read_with_ids, kind):
    with pytest.raises(DataError, match=r"lost digits.*as text"):
        read_with_ids(ROUNDED_IDS[kind])


@pytest.mark.parametrize("kind", EXACT_IDS)
def test_a_turns_author_is_known_as_the_rows_user(read_columns, kind):
    ids, user = EXACT_IDS[kind]
    (chat,) = read_columns({"user": [user], "messages": list_of(author_id=ids, text=pa.array(["hi"]))})
    assert chat.messages == (("user", "hi"),)


def test_a_turns_rounded_author_does_not_pass_for_the_rows_user(read_columns):
    turns = list_of(author_id=ROUNDED_IDS["float32"], text=pa.array(["by 16777217"]))
    with pytest.raises(DataError, match="lost digits"):
        read_columns({"user": [2**24], "messages": turns})


def test_a_large_float32_in_a_tool_call_stays_a_number(read, tmp_path):
    call = pa.struct({"name": pa.string(), "arguments": pa.struct({"size": pa.float32()})})
    turns = pa.list_(pa.struct({"role": pa.string(), "function_call": call}))
    chat = [{"role": "assistant", "function_call": {"name": "grow", "arguments": {"size": 2.0**30}}}]
    pq.write_table(pa.table({"user": [1], "messages": pa.array([chat], turns)}), tmp_path / "a.parquet")
    (record,) = read("table", tmp_path / "a.parquet")
    assert record.text == 'assistant: grow({"size": 1073741824})'


@pytest.mark.parametrize("dtype", ["float16", pd.SparseDtype("float32")])
def test_a_dataframes_rounded_ids_stop_the_job(read, dtype):
    ids = pd.Series([2049.0 if dtype == "float16" else 2**24 + 1.0]).astype(dtype)
    rows = PythonRows(pd.DataFrame({"user": ids, "text": "hi"}))
    with rows.as_file() as file, pytest.raises(DataError, match="lost digits"):
        read("table", file)


@pytest.mark.parametrize("days", [pa.array([0, 10**7], pa.date32()), pa.array([0, 10**15], pa.timestamp("ms"))])
def test_a_date_beyond_the_year_9999_is_one_message(read, tmp_path, days):
    pq.write_table(pa.table({"user": [1, 2], "text": ["a", "b"], "day": days}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a.parquet: 'day' holds a date outside the years"):
        read("table", tmp_path / "a.parquet", date_field="day")
