"""Data without users, and pairs of texts."""

import json
import random

import pytest

from pipelines.dataset import EXAMPLE_UNIT, DataError, Message, open_dataset
from pipelines.dataset.manifest import SPLITS
from pipelines.prepare import prepare
from pipelines.rebuild import rebuild

ROWS = [f"text {n % 100},second {n % 150},{n % 2}\n" for n in range(300)]
OPTIONS = {"example_level": True, "pair_field": "other", "label_field": "class", "test_share": 0.3}


@pytest.fixture
def make(save, tmp_path):
    def run(name, rows, header="text,other,class\n", **options):
        result = prepare("table", save(f"{name}.csv", header + "".join(rows)), tmp_path / name, **OPTIONS | options)
        return result, open_dataset(tmp_path / name)

    return run


def placed(dataset):
    """Each example with its split and its id."""
    return {
        (name, split.user_id(number), example.text, example.fields["text_pair"], example.label)
        for name in SPLITS
        for split in [dataset.split(name)]
        for number, example in enumerate(split.read_flat(range(split.examples)))
    }


def test_each_record_is_a_unit_that_neither_the_order_nor_other_records_affect(make):
    rows = [*ROWS, "text 0,second 0,1\n"]  # the first row, with another label
    result, dataset = make("all", [*rows, ROWS[7]])
    assert (result["read"], result["kept"], result["dropped"], result["users"]) == (302, 301, {"duplicate": 1}, 301)
    assert (dataset.example_level, dataset.public, dataset.unit) == (True, False, EXAMPLE_UNIT)
    assert {size for name in SPLITS for size in dataset.split(name).examples_per_user} == {1}
    assert {",".join(row[2:]) + "\n" for row in placed(dataset)} == set(rows)
    assert 60 < dataset.split("test").examples < 120

    assert make("shuffled", random.Random(0).sample(rows, len(rows)))[1].fingerprint == dataset.fingerprint
    fewer = placed(make("fewer", rows[50:])[1])
    assert len(fewer) == 251
    assert fewer < placed(dataset)
    assert rebuild(dataset.path)["identical"]


def test_copies_that_differ_only_in_their_date_or_url_are_one_example(make):
    rows = ["a,b,0,2024-01-01,x.org\n", "a,b,0,2024-06-01,y.org\n"]
    header = "text,other,class,day,url\n"
    result, _ = make("dated", rows, header, date_field="day", test_from="2024-03-01", test_share=None)
    assert (result["dropped"], result["examples"], result["splits"]["train"]["examples"]) == ({"duplicate": 1}, 1, 1)


def test_a_conversation_is_one_unit_in_any_layout(save, tmp_path):
    pairs = [{"prompt": "Hello", "response": f"Answer {n}"} for n in range(5)]
    turns = "".join(f"{n},1,user,Hello\n{n},2,assistant,Answer {n}\n" for n in range(5))
    options = {"example_level": True, "validation_share": 0, "test_share": 0}
    first = prepare("table", save("pairs.json", json.dumps(pairs)), tmp_path / "a", **options)
    by_turn = save("turns.csv", "chat,order,role,text\n" + turns)
    second = prepare("table", by_turn, tmp_path / "b", conversation_field="chat", **options)
    assert first["fingerprint"] == second["fingerprint"]
    assert {example.messages for example in open_dataset(tmp_path / "b").split("train").read_flat(range(5))} == {
        (Message("user", "Hello"), Message("assistant", f"Answer {n}")) for n in range(5)
    }
    assert not any("customer" in sentence for sentence in second["not_covered"])


def test_a_pair_is_stored_as_written_beside_kept_fields(read, save):
    file = save("a.csv", 'user,text,other,n\n1,a,True,1.0\n1,b," two\r\nlines ",2\n1,c,,3\n')
    assert [result.fields for result in read("table", file, pair_field="other", keep_field="n")] == [
        {"text_pair": "True", "n": "1"},
        {"text_pair": "two\nlines", "n": "2"},
        {"n": "3"},
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_level": True, "user_field": "user"}, "--user-field does not go with it"),
        ({"example_level": True, "unit": "review"}, "--unit does not go with it"),
        ({"example_level": True, "public": True}, "--public does not go with it"),
        ({"example_level": True, "piece_chars": 100}, "--piece-chars does not go with it"),
        ({"example_level": True, "exclude_users": "erased.txt"}, "Leave out --exclude-users"),
        ({"example_level": True, "split_by": "example"}, "Use --split-by user"),
        ({"unit": " One  Example"}, "kept for data without users"),
        ({"pair_field": "text"}, "name the same field"),
        ({"pair_field": "user"}, "name the same field"),
        ({"pair_field": "absent"}, "no field 'absent'.*Name one with --pair-field"),
        ({"pair_field": "other", "piece_chars": 100}, "a pair of texts stays whole"),
        ({"pair_field": "other", "keep_field": "text_pair"}, "Leave out --keep-field"),
        ({"pair_field": "other", "prompt_field": "text", "response_field": "text_pair"}, "does not go with a chat"),
    ],
)
def test_options_that_do_not_fit_are_refused(save, tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        prepare("table", save("a.csv", "user,text,other,text_pair\n1,a,b,c\n"), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
