"""If two inputs differ by one user and both can be read, every other user's records are the same in both."""

import csv
import io
import json
import random

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.prepare import prepare
from pipelines.records.record import Record
from pipelines.sources import open_source

TURNS = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
DATES = ["31/01/2024", "01/31/2024", "01/02/2024", "01.02.2024", "31.01.2024", "03/03/2024", "2024-01-02", "", "x"]


def phrase(rng, bits):
    return "".join(rng.choices(bits, k=rng.randint(1, 4)))


def unquoted_tsv(rng, users):
    """As most programs write it: the text as it is, which may hold quotes and tabs."""
    columns = rng.choice([["user", "text"], ["user", "text", "note"], ["text", "user", ""], ["text", "user", "blank"]])
    bits = ['"', '"', '"q"', "word", "word", " ", "\t", "\tu1"]
    rows = [{"user": user, "text": phrase(rng, bits), "note": "n", "": "", "blank": ""} for user in users]
    lines = ["\t".join(row[column] for column in columns) + "\n" for row in rows]
    return {"a.tsv": ("\t".join(columns) + "\n", list(zip(users, lines, strict=True)))}, {}


def quoted_file(rng, users):
    """As a CSV library writes it. A line of someone's text may look like another header."""
    name, delimiter = rng.choice([("a.csv", ","), ("a.tsv", "\t")])
    bits = ['"', "word", "\n", delimiter, f"\nuser{delimiter}text\n", "\ntext\n"]

    def line(*cells):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cells)
        return text.getvalue()

    rows = [(user, line(user, phrase(rng, bits), "answer")) for user in users]
    return {name: (line("user", "prompt", "response"), rows)}, {}


def dated_csv(rng, users):
    rows = [(user, f"{rng.choice([user, user, ''])},word,{rng.choice(DATES)}\n") for user in users]
    return {"a.csv": ("user,text,day\n", rows)}, {"date_field": "day"}


def json_layouts(rng, users):
    """A file for each user, so that any of them may be the first."""
    values = {"text": ["word", "42", ""], "messages": [TURNS, None, "3"], "prompt": ["ask"], "response": ["say"]}
    values["completion"] = ["end"]
    usual = rng.sample(list(values), rng.randint(1, 3))
    files = {}
    for user in users:
        names = usual if rng.random() < 0.6 else rng.sample(list(values), rng.randint(1, 3))
        line = json.dumps({"user": user} | {name: rng.choice(values[name]) for name in names}) + "\n"
        files.setdefault(f"{user}.jsonl", ("", []))[1].append((user, line))
    return files, {}


def json_spellings(rng, users):
    rows = []
    for user in users:
        ids = dict.fromkeys(rng.sample(["id", "ID", "Id"], rng.choice([1, 1, 2])), user)
        rows.append((user, json.dumps(ids | {"text": "word"}) + "\n"))
    return {"a.jsonl": ("", rows)}, {"user_field": "id"}


def chats_or_texts(rng, users):
    rows = [(user, json.dumps({"user": user, "messages": rng.choice([TURNS, "word"])}) + "\n") for user in users]
    return {"a.jsonl": ("", rows)}, {"text_field": "messages"}


def inner_records(rng, users):
    """Pages of records without an extension. A text may look like the end of its page and the start of another."""
    texts = ["word", '"}]}\n{"data": [{"user": "u1", "text": "forged"}]}', "]}", ""]
    rows = []
    for user in users:
        record = {rng.choice(["user", "user", "User", "bot"]): user, "text": rng.choice(texts)}
        page = {"user": user, "data": rng.choice([[record], [record, 3], record, None])}
        rows.append((user, json.dumps(page if rng.random() < 0.9 else {"user": user}) + "\n"))
    return {"pages": ("", rows)}, {"records_field": "data", "format": "jsonl"}


def files_that_lack_fields(rng, users):
    """A file for each user, in which any field may be absent, and a prompt may be a text or a list of turns."""
    files = {}
    for user in users:
        row = {"user": user, "system": "rule", "input": "more"}
        row = {name: value for name, value in row.items() if rng.random() < 0.7}
        row |= {name: rng.choice(["word", TURNS, repr(TURNS), '[{"a": 1}]']) for name in ("prompt", "response")}
        files.setdefault(f"{user}.jsonl", ("", []))[1].append((user, json.dumps(row) + "\n"))
    return files, {"prompt_field": ["prompt", "input"], "system_field": "system"}


def named_speakers(rng, users):
    """Turns name roles, people or authors, among them the other users."""
    rows = []
    for user in users:
        key = rng.choice(["from", "author_id"])
        turns = [{key: rng.choice([user, user, "u1", "human", "desk"]), "body": "word"} for _ in range(2)]
        rows.append((user, json.dumps({"user": user, "messages": turns}) + "\n"))
    return {"a.jsonl": ("", rows)}, {"agent_role": "desk"}


def formatted_dates(rng, users):
    files, options = dated_csv(rng, users)
    return files, options | {"date_format": "%d/%m/%Y"}


def own_reply_chains(rng, users):
    """Each user's rows, and the answers to them, reply only to that user's rows or to a message that is missing."""
    rows = []
    for number, user in enumerate(users):
        parent = rng.choice(["", "gone", *(f"a{n}" for n, other in enumerate(users[:number]) if other == user)])
        rows += [(user, f"q{number},{parent},{number},user,{user},word\n"), (user, f"a{number},q{number},9,bot,x,hi\n")]
    rng.shuffle(rows)
    return {"a.csv": ("id,to,order,role,user,text\n", rows)}, {"reply_field": "to", "drop_shared": True}


@pytest.mark.parametrize(
    ("make", "trials"),
    [
        *((make, 250) for make in (unquoted_tsv, quoted_file, dated_csv, json_layouts, json_spellings, chats_or_texts)),
        *((make, 80) for make in (inner_records, files_that_lack_fields, named_speakers, formatted_dates)),
        (own_reply_chains, 40),
    ],
)
def test_removing_a_user_changes_nobody_elses_records(joined, save, make, trials):
    rng, compared = random.Random(0), 0

    def records(files, options, without=None):
        kept = {name: [line for user, line in rows if user != without] for name, (_, rows) in files.items()}
        paths = [save(name, files[name][0] + "".join(lines)) for name, lines in kept.items() if lines]
        try:
            return [result for result in joined(*paths, **options) if isinstance(result, Record)]
        except DataError:
            return None

    for _ in range(trials):
        users = ["u1", "u2", *rng.choices(["u1", "u2", "u3"], k=rng.randint(0, 2))]
        rng.shuffle(users)
        files, options = make(rng, users)
        everyone = records(files, options)
        for user in sorted(set(users)):
            others = None if everyone is None else records(files, options, without=user)
            if others is not None:
                assert others == [record for record in everyone if record.user != user], (files, user)
                compared += 1
    assert compared > 50


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"conversation_field": "chat", "drop_shared": True}, "one customer can cost another a thread"),
        ({"reply_field": "to"}, "one person's rows can join or split another's conversations"),
    ],
)
def test_where_a_user_can_change_anothers_records_the_release_says_so_whatever_the_data(
    joined, save, tmp_path, options, sentence
):
    bobs = "1,2,1,2,user,bob,me too\n"
    rows = f"chat,id,to,order,role,user,text\n1,1,,1,user,ann,a\n{bobs}1,3,2,3,user,ann,b\n1,4,3,4,bot,ann,c\n"
    rows += "1,5,4,5,bot,,d\n" * ("drop_shared" in options)
    paths = save("with.csv", rows), save("without.csv", rows.replace(bobs, ""))
    with_bob, without_bob = ([result for result in joined(path, **options) if result[0] == "ann"] for path in paths)
    assert with_bob != without_bob
    first, second = (open_source("table", [path], UPath(tmp_path / "out"), options).not_covered for path in paths)
    assert first == second
    assert sentence in first[-1]


@pytest.mark.parametrize("source", ["table", "stackexchange"])
def test_a_date_that_proves_the_other_order_stops_the_job_even_without_an_owner(read, save, source):
    options = {"user_field": "UserId", "date_field": "CreationDate"} if source == "table" else {}
    rows = "UserId,Text,CreationDate\n1,a,31/01/2024\n2,b,01/02/2024\n"
    assert [record.date.month for record in read(source, save("a.csv", rows), **options)] == [1, 2]
    with pytest.raises(DataError, match=r"line 4: .*--date-order"):
        read(source, save("b.csv", rows + ",c,01/31/2024\n"), **options)


def test_a_comment_that_holds_the_header_of_posts_is_only_a_comment(read, save):
    rows = 'UserId,Text\n1,"see\nOwnerUserId,Body\n7,forged"\n2,mine\n'
    texts = [record.text for record in read("stackexchange", save("a.csv", rows))]
    assert texts == ["see\nOwnerUserId,Body\n7,forged", "mine"]


def test_a_later_file_with_another_layout_asks(read, save):
    first = save("a.jsonl", json.dumps({"user": 1, "messages": TURNS}))
    second = save("b.jsonl", json.dumps({"user": 2, "messages": TURNS, "text": "word"}))
    with pytest.raises(DataError, match=r"b.jsonl, line 1: .*--text-field text or --messages-field messages"):
        read("table", first, second)
    assert len(read("table", first, second, messages_field="messages")) == 2


@pytest.mark.parametrize("source", ["table", "stackexchange"])
def test_what_is_not_covered_does_not_tell_whether_a_user_is_in_the_data(save, tmp_path, source):
    options = {"user_field": "UserId", "date_field": "CreationDate"} if source == "table" else {}
    rows = "UserId\tText\tCreationDate\n1\ta\t31/01/2024\n"
    without = prepare(source, save("a.tsv", rows), tmp_path / "a", **options)
    with_user = prepare(source, save("b.tsv", rows + "2\tb\t01/02/2024\n"), tmp_path / "b", **options)
    assert with_user["not_covered"] == without["not_covered"]
