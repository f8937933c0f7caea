import random
from collections import Counter
from datetime import date

import pytest

from pipelines.dataset import DataError
from pipelines.dataset.shard import hash_user
from pipelines.partitioning.layout import ALL_SPLITS, assign_splits
from pipelines.prepare import prepare
from pipelines.rebuild import rebuild
from pipelines.records.settings import Settings


def test_a_split_by_date_equals_a_plain_comparison(save, tmp_path, contents):
    rng = random.Random(0)
    rows = [
        (f"u{rng.randrange(30)}", f"text {n}", date(2024, rng.randint(1, 6), rng.choice([1, 28]))) for n in range(300)
    ]
    copies = [(user, text, date(2025, 1, 1)) for user, text, _ in rows[:20]]  # the earliest copy decides
    lines = [f"{user},{text},{day:%d.%m.%Y}\n" for user, text, day in copies + rows]
    path = save("a.csv", "user,text,day\n" + "".join(lines) + "u1,undated,\n")
    options = {"date_field": "day", "validation_from": "2024-04-01", "test_from": date(2024, 6, 1), "shard_bytes": 2000}
    result = prepare("table", path, tmp_path / "out", **options)
    splits = contents(tmp_path / "out")
    found = {(name, user, text) for name in splits for user, texts in splits[name].items() for text in texts}
    names = [None, "train", "train", "train", "validation", "validation", "test"]
    assert found == {(names[day.month], hash_user(user), text) for user, text, day in rows}
    assert (result["dropped"], result["users"]) == ({"duplicate": 20, "no_date": 1}, 30)


def test_a_split_within_users_divides_each_alone_and_leaves_all_in_train(save, tmp_path, contents):
    rows = [(f"u{user}", f"text {n}") for user in range(1, 41) for n in range(user)]
    options = {"split_by": "example", "validation_share": 0.1, "test_share": 0.2}
    result = prepare("table", save("a.jsonl", rows), tmp_path / "all", **options)
    prepare("table", save("b.jsonl", rows[-79:][::-1]), tmp_path / "two", **options)
    whole, part = contents(tmp_path / "all"), contents(tmp_path / "two")
    assert (result["users"], result["examples"], len(whole["train"])) == (40, len(rows), 40)
    for size in range(1, 41):
        train, validation, test = (whole[name].get(hash_user(f"u{size}"), []) for name in whole)
        assert sorted(train + validation + test) == sorted(f"text {n}" for n in range(size))
        assert abs(len(test) - 0.2 * size) < 1
    assert [len(users) for users in part.values()] == [2, 2, 2]
    assert all(whole[name][user] == texts for name in part for user, texts in part[name].items())


def test_small_users_still_give_the_shares_asked_for():
    settings = Settings(validation_share=0.1, test_share=0.05, split_by="example")
    users = (hash_user(str(n)) for n in range(10_000))
    counts = Counter(split for user in users for split in assign_splits(ALL_SPLITS, user, [""] * 3, settings))
    assert counts["validation"] / 30_000 == pytest.approx(0.1, abs=0.006)
    assert counts["test"] / 30_000 == pytest.approx(0.05, abs=0.006)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_by": "date"}, "goes with --test-from"),
        ({"split_by": "user", "test_from": "2024-01-01"}, "goes with --test-from"),
        ({"split_by": "day"}, "no --split-by 'day'"),
        ({"test_from": "01/02/2024"}, "--test-from: .*day or its month"),
        ({"test_from": "2024-01-01", "test_share": 0.1}, "do not apply"),
        ({"test_from": "2024-01-01", "validation_from": "2024-02-01"}, "not before"),
        ({"test_from": "2024-01-01"}, "--date-field"),
        ({"split_by": "example", "public": True}, "has no users"),
    ],
)
def test_a_split_that_cannot_work_is_refused(save, tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        prepare("table", save("a.jsonl", [("ann", "hi")]), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_shares_that_kept_splits_overrule_get_a_warning_and_a_rebuild_none(save, tmp_path, caplog):
    prepare("table", save("a.jsonl", [("ann", "hi")]), tmp_path / "in", public=True, validation_share=0, test_share=0)
    prepare("tfds", tmp_path / "in", tmp_path / "out", public=True, keep_splits=True, test_share=0.5)
    assert "the shares are not used" in caplog.text
    caplog.clear()
    assert rebuild(tmp_path / "out")["identical"]
    assert "the shares are not used" not in caplog.text
