import gzip
import random
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import spans, xml_rows
from pipelines.formats.html_text import html_to_text
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record
from tests.pipelines.sources.stackexchange.dumps import dump

POSTS = dump("posts", {"OwnerUserId": "7", "Title": "Why <b>?", "Body": "<p>Café &amp; tea</p>"})
POST = Record("/7", "Why <b>?\n\nCafé & tea")
COMMENTS = dump("comments", {"UserId": "7", "Text": "Use `a<b`"})


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<p>One\n  <em>two</em>, <a href='x'>three</a>.</p>\n<p>Four</p>", "One two, three.\n\nFour"),
        (
            "<p>Try:</p><pre><code>if a &lt; b:\n    go()\n\n  end\n</code></pre>done",
            "Try:\n\nif a < b:\n    go()\n\n  end\n\ndone",
        ),
        ("<ul>\n<li>a</li>\n<li>b<br>c</li></ul>", "a\nb\nc"),
        ("<table><tr><td>a</td><td>b</td></tr><tr><td>c</td></tr></table>", "a b\nc"),
        ("un<b>broken</b><!-- note --><script>x()</script> <img src='a.png'>", "unbroken"),
        ("<div>" * 3000 + "deep", "deep"),
        ("", ""),
    ],
    ids=range(7),
)
def test_html_becomes_the_text_a_reader_sees(html, text):
    assert html_to_text(html) == text


def test_rows_without_a_person_or_text_are_dropped_by_reason(read, save):
    rows = [{"Body": "x"}, {"OwnerUserId": "-1", "Body": "x"}, {"OwnerUserId": "3", "Body": "<p> </p>"}]
    results = read("stackexchange", save("Posts.xml", dump("posts", *rows)))
    assert results == [Dropped("no_owner"), Dropped("bot"), Dropped("empty")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Posts.xml", POSTS),
        ("posts.XML", "\ufeff" + POSTS.replace("\n", "\r\n")),
        ("Posts (1).xml", POSTS.replace("\n", "")),
        ("Posts.xml", POSTS.replace(" Body", "\n  Body")),
        ("Posts.xml", POSTS.replace("<posts>", "<!DOCTYPE posts SYSTEM 'posts.dtd'><posts>")),
        ("Posts.xml", POSTS.replace("<posts>", '<posts><!-- <row OwnerUserId="1" Body="no" /> -->')),
        ("Posts.xml", POSTS.replace("utf-8", "utf-16").encode("utf-16")),
        ("Posts.xml", POSTS.replace("utf-8", "windows-1252").encode("cp1252")),
        ("Posts.xml.gz", gzip.compress(POSTS.encode())),
    ],
    ids=range(9),
)
def test_a_dump_saved_another_way_reads_the_same(read, save, name, content):
    assert read("stackexchange", save(name, content)) == [POST]


@pytest.mark.parametrize("seed", range(10))
def test_a_broken_row_costs_that_row_alone(save, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(spans, "_CHUNK_BYTES", rng.randint(1, 200))
    broken = ['<row Text="a&#x0;b" />', '<row Text="cut', '<row Text="a & b" />', '<row Text="a"', "<row a=1 />"]
    good = [f'<row Id="{n}" Text="é &lt;row &#xA;{n}" />' for n in range(20)]
    lines = rng.sample(good + broken * 2, 30)
    file = UPath(save("Comments.xml", dump("comments", *lines)))
    results = list(xml_rows.read_rows(spans.FileSpan(file, file), "comments"))
    assert [(r.reason, r.line) if isinstance(r, Dropped) else r for r in results] == [
        ("malformed", number) if line in broken else (number, ElementTree.fromstring(line).attrib)
        for number, line in enumerate(lines, 3)
    ]


def test_a_dump_cut_anywhere_is_refused(read, save):
    whole = dump("posts", *[{"OwnerUserId": "7", "Body": "x"}] * 2)
    for size in range(len(whole)):
        with pytest.raises(DataError, match=r"Posts.xml, line \d: the file is truncated"):
            read("stackexchange", save("Posts.xml", whole[:size]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POSTS.replace("<posts>", '<!DOCTYPE posts [<!ENTITY a "aaaa">]><posts>'), "line 2: an entity"),
        (POSTS.replace("<posts>", '<!DOCTYPE posts [<!ATTLIST row Body CDATA "a">]><posts>'), "expand without limit"),
        (POSTS.replace("<posts>", "<posts>" + "<a>" * 100), "nested over the limit of 100"),
        (POSTS.replace("<posts>", "<posts><!--"), "comment around the rows is open"),
        (COMMENTS, "found <comments> where <posts> belongs"),
        ("user,text\n", "not an XML dump"),
        (POSTS.replace("utf-8", "klingon"), "encoding cannot be read"),
    ],
    ids=range(7),
)
def test_a_bad_dump_is_refused_with_the_cause(read, save, content, message):
    with pytest.raises(DataError, match=message):
        read("stackexchange", save("Posts.xml", content))


def test_a_post_with_too_many_tags_costs_that_post_alone(read, save):
    rows = [{"OwnerUserId": "7", "Body": body} for body in ("<div>" * 20_001, "fine")]
    bad, good = read("stackexchange", save("Posts.xml", dump("posts", *rows)))
    assert (bad, good.text) == (Dropped("malformed", 3, "the post is over the limit of 20,000 tags"), "fine")


def test_a_row_over_the_limit_is_refused(read, save):
    with pytest.raises(DataError, match=r"line 3: .*32 MiB"):
        read("stackexchange", save("Posts.xml", dump("posts", f'<row Body="{"x" * MAX_RECORD_SIZE}" />')))


def test_a_dumps_other_tables_are_passed_over(read, save, tmp_path):
    for name, content in {"Posts.xml": POSTS, "PostHistory.xml": "not read", "PostLinks.xml": "not read"}.items():
        save(name, content)
    assert read("stackexchange", tmp_path) == [POST]


def test_dates_are_kept_and_a_bad_one_is_malformed(read, save):
    rows = [{"UserId": 7, "Text": "x", "CreationDate": date} for date in ("2017-12-31T23:59:59.990", "soon")]
    dated, bad = read("stackexchange", save("Comments.xml", dump("comments", *rows)))
    assert dated.date == datetime(2017, 12, 31, 23, 59, 59, 990_000, UTC)
    assert (bad.reason, bad.line) == ("malformed", 4)


def test_sentences_become_examples_and_lose_no_word(read, save):
    body = "<p>Dr. Lee calls os.path.join, e.g. with 3.5 files. Why?</p><pre>if a:\n    b()</pre><p>Thanks</p>"
    file = save("Posts.xml", dump("posts", {"OwnerUserId": 7, "Title": "A title", "Body": body}))
    (result,) = read("stackexchange", file, sentences=True)
    first = "Dr. Lee calls os.path.join, e.g. with 3.5 files."
    assert result.pieces == ("A title", first, "Why?", "if a:\n    b()", "Thanks")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_character_that_xml_forbids_is_left_out_and_its_post_is_kept(read, save, encoding):
    codes = [*range(1, 9), 11, 12, *range(14, 32)]
    spellings = [form.format(code) for code in codes for form in ("&#x{:02X};", "&#x{:x};", "&#{};", "{:c}")]
    spellings += ["&#xFFFE;", "&#65535;"]
    rows = [f'<row OwnerUserId="5" Body="&lt;p&gt;Hold {one}the lever down.&lt;/p&gt;" />' for one in spellings]
    file = save("Posts.xml", dump("posts", *rows).replace("utf-8", encoding).encode(encoding))
    assert read("stackexchange", file) == [Record("/5", "Hold the lever down.")] * len(rows)


def test_other_references_keep_their_characters(read, save):
    row = '<row UserId="7" Text="a&#9;&#xA;&#10;&#32;&#x100;&#110;&amp;#x0E;&#xD83D;&#xDE00;" />'
    assert read("stackexchange", save("Comments.xml", dump("comments", row))) == [Record("/7", "a\t\n\n Ān&#x0E;😀")]
