"""CSV exports of Data Explorer and BigQuery, against the dump that holds the same posts."""

import csv
import gzip
import io
from datetime import datetime

import pytest

from pipelines.dataset import DataError
from pipelines.formats import text_cuts
from pipelines.prepare import prepare
from tests.pipelines.sources.stackexchange.dumps import dump

POSTS = [
    {"OwnerUserId": n % 4 + 1, "Title": f'Why "{n}"?' * (n % 2), "Body": f"<p>Café, {n}</p>\n<pre>a;\n  b</pre>"}
    | {"CreationDate": datetime(2012, 3, n + 1, 9, 14)}
    for n in range(20)
]
EXPLORER = ["OwnerUserId", "Title", "Body", "CreationDate"]
BIGQUERY = ["owner_user_id", "title", "body", "creation_date"]


def table(header, rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    return text.getvalue()


def export(header=EXPLORER, date="%Y-%m-%d %H:%M:%S", owner="{}", posts=POSTS, **dialect):
    rows = [[owner.format(p["OwnerUserId"]), p["Title"], p["Body"], p["CreationDate"].strftime(date)] for p in posts]
    return table(header, rows, **dialect)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("QueryResults.csv", export(quoting=csv.QUOTE_ALL), {}),
        ("posts-000000000000.csv.gz", gzip.compress(export(BIGQUERY, "%Y-%m-%d %H:%M:%S.%f UTC").encode()), {}),
        ("pandas.csv", export(BIGQUERY, "%Y-%m-%d %H:%M:%S+00:00", "{}.0"), {}),
        ("excel.csv", "\ufeffTop posts\r\n\r\n" + export(date="%d/%m/%Y %H:%M", delimiter=";"), {}),
        ("excel.csv", export(date="%m/%d/%Y %H:%M").encode("cp1252"), {"encoding": "cp1252"}),
    ],
    ids=range(5),
)
def test_an_export_reads_as_the_dump_does_whole_or_cut(read, save, monkeypatch, name, content, options):
    expected = read("stackexchange", save("Posts.xml", dump("posts", *POSTS)))
    assert read("stackexchange", save(name, content), **options) == expected
    monkeypatch.setattr(text_cuts, "PART_BYTES", 200)
    assert read("stackexchange", save(name, content), **options) == expected


def test_dates_that_read_both_ways_need_their_order(read, save):
    file = save("a.csv", export(date="%d/%m/%Y", posts=POSTS[:2]))
    with pytest.raises(DataError, match=r"line 2: .*--date-order"):
        read("stackexchange", file)
    assert [result.date.month for result in read("stackexchange", file, date_order="day-first")] == [3, 3]


def test_a_title_loses_the_padding_of_a_fixed_width_export(read, save):
    (post,) = read("stackexchange", save("a.csv", table(EXPLORER[:3], [[1, "Why?\0\0", "asked"]])))
    assert post.text == "Why?\n\nasked"


@pytest.mark.parametrize("option", ["encoding", "date_order"])
def test_an_unknown_spelling_is_refused(read, save, option):
    with pytest.raises(DataError, match="There is no --"):
        read("stackexchange", save("a.csv", export()), **{option: "klingon"})


def test_comments_stay_markdown_and_rows_without_a_person_go(read, save):
    rows = [["a <b>", 7], ["x", ""], ["x", "NULL"], ["x", -1], ["x", "ann"]]
    first, *rest = read("stackexchange", save("a.csv", table(["text", "user_id"], rows)))
    assert first[:2] == ("/7", "a <b>")
    assert [result.reason for result in rest] == ["no_owner", "no_owner", "bot", "malformed"]


@pytest.mark.parametrize(("column", "question", "answer"), [("PostTypeId", 1, 2), ("parent_id", "", 55)])
def test_an_answer_never_takes_the_askers_title(read, save, column, question, answer):
    rows = [[1, "Why?", "asked", question], [2, "Why?", "answered", answer]]
    results = read("stackexchange", save("a.csv", table(["OwnerUserId", "Title", "Body", column], rows)))
    assert [result.text for result in results] == ["Why?\n\nasked", "answered"]


def test_an_export_without_its_owners_is_refused(save, tmp_path):
    with pytest.raises(DataError, match="OwnerUserId and Body"):
        prepare("stackexchange", save("a.csv", table(["OwnerDisplayName", "Body"], [["ann", "x"]])), tmp_path / "out")


def test_an_export_shares_its_users_with_the_dump_of_its_site(read, save):
    posts, results = dump("posts", *POSTS), save("QueryResults.csv", export())
    tor, ai = (save(f"{name}.stackexchange.com/Posts.xml", posts) for name in ("tor", "ai"))
    assert len({result.user for result in read("stackexchange", tor, results)}) == 4
    with pytest.raises(DataError, match="Put the site in its name"):
        read("stackexchange", tor, ai, results)
    named = save("2024.tor.stackexchange.com.csv", export())
    assert len({result.user for result in read("stackexchange", tor, ai, named)}) == 8


JOINED = """Id,PostTypeId,CreationDate,Body,OwnerUserId,Id,Reputation,CreationDate
11,2,2019-01-28 12:16:53,<p>Oil the hinge first.</p>,7,7,120,2012-05-01 09:00:00
12,2,2019-02-03 08:10:00,<p>A longer screw will hold.</p>,9,9,15,2015-11-20 17:30:00
"""


def test_a_join_with_users_is_kept_without_dates_and_with_a_warning(save, tmp_path, caplog):
    result = prepare("stackexchange", save("QueryResults.csv", JOINED), tmp_path / "out")
    assert (result["examples"], result["users"], result["dropped"]) == (2, 2, {})
    assert "QueryResults.csv has several columns named 'CreationDate'" in caplog.text


def test_optional_columns_that_differ_cost_only_their_value(read, save):
    header = ["OwnerUserId", "Body", *["CreationDate", "Title", "PostTypeId", "ParentId"] * 2]
    rows = [
        [1, "agreed", "2019-01-28", "Why?", 1, "", "2019-01-28", "Why?", 1, ""],
        [2, "answered", "31/01/2019", "", 2, 5, "01/31/2012", "Why?", 1, 6],
        [3, "linked", "01/02/2019", "Why?", 1, "", "never", "How?", 1, ""],
    ]
    results = read("stackexchange", save("a.csv", table(header, rows)))
    assert [(post.text, bool(post.date)) for post in results] == [
        ("Why?\n\nagreed", True),
        ("answered", False),
        ("linked", False),
    ]


@pytest.mark.parametrize("column", ["OwnerUserId", "Body"])
def test_two_owners_or_two_bodies_still_stop_the_job(read, save, column):
    with pytest.raises(DataError, match=f"2 fields are named '{column}'"):
        read("stackexchange", save("a.csv", table(["OwnerUserId", "Body", column], [[1, "asked", 2]])))
