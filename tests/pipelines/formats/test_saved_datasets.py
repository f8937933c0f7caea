"""Arrow streams, and the folders that Hugging Face's `save_to_disk` writes."""

import contextlib
import io
import json
import random
import shutil
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import DataError


def arrow_stream(table, batch_rows=1):
    with pa.ipc.new_stream(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, batch_rows)
    return buffer.getvalue()


def rows_of(*users):
    return pa.table({"user": users, "text": [f"from {user}" for user in users]})


def users(results):
    return [result.user for result in results]


@pytest.fixture
def save_to_disk(save):
    """Writes a folder as `datasets` does, with a file for each table."""

    def write(folder, *tables):
        names = [f"data-{number:05}-of-{len(tables):05}.arrow" for number in range(len(tables))]
        for name, table in zip(names, tables, strict=True):
            save(f"{folder}/{name}", arrow_stream(table))
        save(f"{folder}/dataset_info.json", json.dumps({"citation": "", "features": {}}, indent=2))
        state = {"_data_files": [{"filename": name} for name in names], "_fingerprint": "0f3a", "_split": None}
        return save(f"{folder}/state.json", json.dumps(state, indent=2)).parent

    return write


def test_a_saved_dataset_is_its_listed_files_and_the_others_are_named(read, save, save_to_disk, caplog):
    folder = save_to_disk("saved", rows_of("ann", "bob"), rows_of("cy"))
    assert users(read("table", folder)) == ["ann", "bob", "cy"]
    assert not caplog.text
    save("saved/cache-5e1f.arrow", arrow_stream(rows_of("mapped")))
    save("saved/data-00000-of-00001.arrow", arrow_stream(rows_of("erased before the last save")))
    assert users(read("table", folder)) == ["ann", "bob", "cy"]
    assert "cache-5e1f.arrow" in caplog.text and "data-00000-of-00001.arrow" in caplog.text


def test_the_splits_of_a_dataset_dict_are_all_read_with_a_warning(read, save, save_to_disk, tmp_path, caplog):
    train = save_to_disk("saved/train", rows_of("ann", "bob"))
    test = save_to_disk("saved/test", rows_of("cy"))
    save("saved/dataset_dict.json", '{"splits": ["train", "test"]}')
    assert users(read("table", train)) == ["ann", "bob"]
    assert not caplog.text
    assert users(read("table", train.parent)) == ["cy", "ann", "bob"]
    assert "(train, test) are read together" in caplog.text
    assert users(read("table", shutil.make_archive(tmp_path / "saved", "zip", train.parent))) == ["cy", "ann", "bob"]
    shutil.rmtree(test)
    with pytest.raises(DataError, match="saved/test is missing"):
        read("table", train.parent)


def test_a_folder_that_was_copied_in_part_is_refused(read, save, save_to_disk):
    folder = save_to_disk("saved", rows_of("ann"), rows_of("bob"))
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"data-00001-of-00002\.arrow is missing"):
        read("table", folder)
    save("saved/state.json", '{"_data_files": [')
    with pytest.raises(DataError, match=r"state\.json is damaged"):
        read("table", folder)


def test_news_reads_a_saved_dataset(read, save_to_disk):
    folder = save_to_disk("cc_news", pa.table({"url": ["https://news.bbc.co.uk/1"], "text": ["One."]}))
    assert users(read("news", folder)) == ["bbc.co.uk"]


def test_columns_are_read_as_those_of_parquet_are(read, save, tmp_path):
    table = pa.table(
        {
            "author": [{"id": 2**60 + 1, "name": "Ann"}, {"id": 2**60 + 2, "name": None}],
            "messages": [[{"role": "user", "content": "é"}], [{"role": "human", "content": "two"}]],
            "sent": pa.array([datetime(2024, 1, 2, tzinfo=UTC), None], pa.timestamp("ns", "Asia/Tokyo")),
            "label": pa.array([True, False]).dictionary_encode(),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    options = {"user_field": "author.id", "date_field": "sent", "label_field": "label"}
    results = read("table", save("a.arrow", arrow_stream(table)), **options)
    assert results == read("table", tmp_path / "a.parquet", **options)
    assert [(result.user, result.label) for result in results] == [(str(2**60 + 1), "true"), (str(2**60 + 2), "false")]


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet"])
def test_values_that_datasets_stores_as_json_are_read_as_json_lines_are(read, save, tmp_path, name):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {"order": 7}}}]}
    rows = [
        {"user": 17, "label": 'say "é"', "messages": [{"role": "user", "content": "Where?"}, call]},
        {"user": "ann", "label": 2, "messages": [{"role": "user", "content": "Hello"}]},
    ]
    turns = pa.array([json.dumps(turn) for row in rows for turn in row["messages"]], pa.json_())
    columns = {key: pa.array([json.dumps(row[key]) for row in rows], pa.json_()) for key in ("user", "label")}
    table = pa.table(columns | {"messages": pa.ListArray.from_arrays([0, 2, 3], turns)})
    save("a.arrow", arrow_stream(table))
    pq.write_table(table, tmp_path / "a.parquet")
    expected = read("table", save("a.jsonl", "\n".join(map(json.dumps, rows))), label_field="label")
    assert users(expected) == ["17", "ann"]
    assert read("table", tmp_path / name, label_field="label") == expected


def test_a_rounded_id_is_refused_as_a_category_too(read, save):
    table = pa.table({"user": pa.array([123456789], pa.float64()).cast("float32").dictionary_encode(), "text": ["one"]})
    with pytest.raises(DataError, match="may have lost digits"):
        read("table", save("a.arrow", arrow_stream(table)))


def test_any_cut_is_an_error_even_between_two_batches(read, save):
    whole = arrow_stream(rows_of("ann", "bob"))
    for content in [*(whole[:at] for at in range(0, len(whole), 4)), whole + whole]:
        with pytest.raises(DataError, match=r"a\.arrow, row \d: the file is truncated"):
            read("table", save("a.arrow", content))


def test_random_damage_gives_storable_text_or_a_message_and_never_a_crash(read, save):
    whole, rng = arrow_stream(rows_of("ann", "bob")), random.Random(0)
    for _ in range(200):
        changed = bytearray(whole)
        changed[rng.randrange(len(changed))] = rng.randrange(256)
        with contextlib.suppress(DataError):
            assert str(read("table", save("a.arrow", bytes(changed)))).encode()
