"""Conversations whose rows name the row that they reply to, and those that several customers share."""

import random
import sqlite3
import tracemalloc

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import text_cuts
from pipelines.records.record import Dropped, Record
from pipelines.sources import open_source

HEADER = "id,to,order,role,user,text\n"


@pytest.fixture
def threads(joined, save):
    return lambda rows, **options: joined(save("a.csv", HEADER + rows), reply_field="to", **options)


def texts(results):
    return sorted([turn.content for turn in result.messages] for result in results if isinstance(result, Record))


def test_replies_in_any_order_files_and_parts_give_what_a_conversation_id_gives(joined, save, monkeypatch):
    rng, rows = random.Random(0), []
    for chat in range(60):
        first = len(rows)
        for order in range(rng.randint(1, 9)):
            parent = f"{rng.randrange(first, len(rows))}.0" if order else ""
            speaker = "agent,a1" if order and rng.random() < 0.5 else f"customer,u{chat % 25}"
            rows.append(f"{chat},{len(rows)},{parent},{order},{speaker},said {rng.random()}\n")
    rng.shuffle(rows)
    files = [save(f"{n}.csv", f"chat,{HEADER}" + "".join(rows[n::3])) for n in range(3)]
    files.append(save("1-empty.csv", f"chat,{HEADER}"))
    monkeypatch.setattr(text_cuts, "PART_BYTES", 700)
    by_id = sorted(joined(*files, conversation_field="chat"))
    assert len(by_id) == 60
    assert sorted(joined(*files, reply_field="to")) == by_id


def test_turns_at_one_time_follow_the_chain(threads):
    assert texts(threads("3,2,5,user,ann,a\n2,1,5,agent,x,b\n1,,5,user,ann,c\n")) == [["c", "b", "a"]]


@pytest.mark.parametrize("nothing", ["", "NULL", "0", "-1", "gone", "{own}"])
def test_replies_to_nothing_or_to_a_missing_message_start_separate_conversations(threads, nothing):
    ann, bob = nothing.format(own=1), nothing.format(own=3)
    found = threads(f"1,{ann},1,user,ann,a\n2,1,2,agent,x,b\n3,{bob},1,user,bob,c\n4,3,2,agent,x,d\n")
    assert texts(found) == [["a", "b"], ["c", "d"]]


def test_every_row_is_counted_once_and_a_malformed_one_does_not_break_its_chain(threads):
    chain = "1,,1,user,ann,a\n2,1,soon,agent,x,b\n3,2,3,agent,x,c\n3,2,3,agent,x,c\n"
    found = threads(f"too,short\n,1,2,agent,x,no id\n7,8,1,user,bob,x\n8,7,2,agent,x,y\n{chain}")
    assert texts(found) == [["a", "c"]]
    dropped = sorted((result.reason, result.line) for result in found if isinstance(result, Dropped))
    assert dropped == [("duplicate", 0), *(("malformed", line) for line in (2, 3, 4, 5, 7))]
    assert sum(result.rows for result in found) == 8


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,,1,user,ann,a\n2,1,2,agent,x,b\n2,,1,user,bob,c\n", r"a.csv, line 3 and .*line 4: .*same id.*--id-field"),
        ("a,,1,user,ann,a\nb,t1_a,2,agent,x,b\n", r"a.csv, line 3: neither this row nor any other"),
        ("1,,1,user,ann,a\n2,1,2,agent,x,b\n3,2,3,user,bob,c\n", r"line 4: .*second customer.*--drop-shared"),
        ("1,,1,user,ann,a\n2,1.2345e+17,2,agent,x,b\n", r"line 3: .*lost digits"),
    ],
)
def test_ids_that_make_no_conversations_of_one_customer_stop_the_job(threads, rows, message):
    with pytest.raises(DataError, match=message):
        threads(rows)


@pytest.mark.parametrize("drop_shared", [False, True])
@pytest.mark.parametrize(
    ("second_file", "line"),
    [
        ("1,,1,agent,x,Bob: your test is positive\n", 2),  # would have become a turn of Ann's chat
        ("1,,1,user,bob,a\n2,1,2,agent,x,b\n", 2),
        ("1,,1,user,ann,a\n2,1,2,agent,x,another answer\n", 3),
    ],
)
def test_ids_that_start_again_in_each_file_join_no_threads(joined, save, second_file, line, drop_shared):
    files = save("a.csv", HEADER + "1,,1,user,ann,a\n2,1,2,agent,x,b\n"), save("b.csv", HEADER + second_file)
    with pytest.raises(DataError, match=rf"a.csv, line {line} and .*b.csv, line {line}: .*start again in each file"):
        joined(*files, reply_field="to", drop_shared=drop_shared)


def test_exports_that_overlap_may_spell_a_message_in_two_ways(joined, save):
    first = save("a.csv", HEADER + "1,,1,user,17,a\n")
    copy = '{"id": 1.0, "to": null, "order": 1, "role": "user", "user": "017", "text": "a "}\n'
    second = save("b.jsonl", copy + '{"id": 2, "to": 1, "order": 2, "role": "agent", "text": "c"}\n')
    assert texts(joined(first, second, reply_field="to")) == [["a", "c"]]


def test_a_json_file_in_which_nothing_is_a_reply_may_lack_the_field(joined, save):
    first = save("a.jsonl", '{"id": 1, "order": 1, "inbound": true, "user": "ann", "text": "a"}\n')
    second = save("b.jsonl", '{"id": 2, "to": 1, "order": 2, "inbound": false, "text": "b"}\n')
    roles = {"role_field": "inbound", "customer_role": True, "agent_role": False}
    (chat,) = joined(first, second, reply_field="to", **roles)
    assert (chat.user, chat.messages) == ("ann", (("user", "a"), ("assistant", "b")))


def test_following_one_long_chain_keeps_no_rows_in_memory(save, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.formats.cells.normalise_id", lambda spelling: spelling or None)  # has no cache
    peaks = []
    for count in (500, 10_000):
        rows = "".join(f"{n},{n + 1},{n},user,ann,a\n" for n in range(count))
        source = open_source("table", [save("a.csv", HEADER + rows)], UPath(tmp_path / "out"), {"reply_field": "to"})
        monkeypatch.setattr("pipelines.formats.delimited.rows.name_key", str)
        tracemalloc.start()
        (part,) = source.unpack(*source.parts(), UPath(tmp_path / "scratch"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 200_000
    assert len({fragment.key for fragment in source.read(part)}) == 1


def test_a_full_disk_is_one_message(threads, monkeypatch):
    def small_database(name, connect=sqlite3.connect):
        database = connect(name)
        database.execute("PRAGMA max_page_count=2")
        return database

    monkeypatch.setattr(sqlite3, "connect", small_database)
    with pytest.raises(DataError, match=r"disk is full.*TMPDIR"):
        threads("1,,1,user,ann,a\n")


@pytest.mark.parametrize(
    ("second_customer", "erased", "counts"),
    [
        ("bob", [], {"shared_conversation": 3}),
        ("[deleted]", [], {"shared_conversation": 2, "no_owner": 1}),
        ("bob", ["bob"], {"shared_conversation": 2, "bob": 1}),  # packing counts an excluded user's rows
    ],
)
def test_drop_shared_leaves_nothing_of_a_shared_thread(threads, second_customer, erased, counts):
    rows = f"1,,1,user,ann,a\n2,1,2,agent,x,b\n3,2,3,user,{second_customer},c\n"
    found = threads(rows, drop_shared=True, erased=erased)
    assert {result[0]: result.rows for result in found} == counts
    assert not any(getattr(result, "text", "") for result in found)


def test_drop_shared_keeps_customers_who_only_number_their_conversations_alike(joined, save):
    rows = "1,,1,user,ann,a\n1,,2,bot,ann,b\n1,,1,user,bob,c\n1,,2,bot,bob,d\n"
    assert texts(joined(save("a.csv", HEADER + rows), conversation_field="id", drop_shared=True)) == [
        ["a", "b"],
        ["c", "d"],
    ]
