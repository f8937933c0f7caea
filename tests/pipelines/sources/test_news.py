import gzip
import io
import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.dataset import DataError, open_dataset
from pipelines.formats import spans, text_cuts
from pipelines.prepare import prepare
from pipelines.records.domains import registered_domain
from pipelines.records.record import Record

ARTICLES = [
    Record(
        f"paper{n % 3}.co.uk",
        f"Story {n}, café\n{{braces}}",
        datetime(2017, 7, n + 1, 17, 3, tzinfo=UTC),
        f"https://{('www', 'sport')[n % 2]}.paper{n % 3}.co.uk/story/{n}?page=2",
    )
    for n in range(12)
]


def crawled(article, text_name="maintext"):
    return {
        "authors": ["Ann"],
        "date_download": "2020-01-01 00:00:00",
        "date_publish": article.date.strftime("%Y-%m-%dT%H:%M:%S"),
        "source_domain": article.url.split("/")[2],
        text_name: article.text,
        "title": "A title",
        "url": article.url,
    }


def hub_parquet(articles):
    rows = [
        {
            "title": "A title",
            "text": a.text,
            "domain": a.url.split("/")[2],
            "date": a.date.strftime("%Y-%m-%d %H:%M:%S"),
        }
        | {"description": "", "url": a.url, "image_url": ""}
        for a in articles
    ]
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


LINES = lines(map(crawled, ARTICLES))
LAYOUTS = {
    "news-please": {f"{n:02}.html.json": json.dumps(crawled(a), indent=2) for n, a in enumerate(ARTICLES)},
    "older news-please": {f"{n:02}.json": json.dumps(crawled(a, "text")) for n, a in enumerate(ARTICLES)},
    "from Windows": {
        f"{n:02}.JSON": "\ufeff" + json.dumps(crawled(a), indent=0).replace("\n", "\r\n")
        for n, a in enumerate(ARTICLES)
    },
    "array": {"all.json": json.dumps(list(map(crawled, ARTICLES)), indent=0)},
    "lines": {"all.jsonl": LINES},
    "lines named json": {"all.json.gz": gzip.compress(LINES.encode())},
    "hub": {"train-00000-of-00001.parquet": hub_parquet(ARTICLES), "dataset_info.json": "{}", "README.md": ""},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cut", [False, True])
def test_every_layout_gives_the_same_articles(read, save, tmp_path, monkeypatch, layout, cut):
    if cut:
        monkeypatch.setattr(spans, "SPAN_BYTES", 200)
        monkeypatch.setattr(text_cuts, "PART_BYTES", 600)
        monkeypatch.setattr(spans, "_FILES_PER_BATCH", 5)
    for name, content in LAYOUTS[layout].items():
        save(name, content)
    assert read("news", tmp_path) == ARTICLES


@pytest.mark.parametrize("layout", ["news-please", "array", "lines"])
def test_another_encoding_is_read_when_it_is_named(read, save, tmp_path, layout):
    for name, content in LAYOUTS[layout].items():
        save(name, content.encode("utf-16"))
    assert read("news", tmp_path, encoding="utf-16") == ARTICLES


def test_the_dataset_keeps_urls_and_dates_and_erases_a_whole_domain(save, tmp_path):
    gone = save("gone.txt", "https://Video.Paper0.co.uk/about\npaper1.co.uk\n")
    shares = {"validation_share": 0, "test_share": 0}
    result = prepare("news", save("a.parquet", hub_parquet(ARTICLES)), tmp_path / "out", exclude_users=gone, **shares)
    assert (result["users"], result["dropped"], result["unit"]) == (1, {"excluded_user": 8}, "registered domain")
    stored = open_dataset(tmp_path / "out").split("train").read([(0, n) for n in range(4)])
    assert {(e.text, e.url, e.date) for e in stored} == {(a.text, a.url, a.date) for a in ARTICLES[2::3]}


@pytest.mark.parametrize(
    ("domain", "spellings"),
    [
        ("bbc.co.uk", ["https://news.bbc.co.uk/a", "HTTP://WWW.BBC.CO.UK.:80", "bbc.co.uk/a", " //ann@m.bbc.co.uk "]),
        ("xn--bcher-kva.de", ["https://www.BÜCHER.de/", "http://xn--bcher-kva.de", "http://b%C3%BCcher.de/"]),
        ("blogspot.com", ["https://ann.blogspot.com/", "https://bob.blogspot.com/"]),
        ("gov.uk", ["https://www.gov.uk/news", "https://gov.uk/news"]),
        ("paper.newsuffix", ["https://a.b.paper.newsuffix/"]),
        ("192.0.2.7", ["http://192.0.2.7:8080/a"]),
        (None, ["", "NULL", "/story/1", "http://", "http://[", "not a host.com", "http://" + "a." * 200 + "com"]),
    ],
)
def test_every_spelling_of_a_site_is_one_domain(domain, spellings):
    assert set(map(registered_domain, spellings)) == {domain}


def test_a_row_gives_its_domain_or_the_reason_why_not(read, save):
    rows = [
        {"URL": "http://a.example.com/1", "domain": "other.org", "Text": "x"},
        {"url": "/relative", "domain": "www.example.com", "maintext": None, "text": "x"},
        {"url": None, "text": "x"},
        {"url": "http://example.com", "text": None},
        {"url": "http://example.com", "body": "x"},
        {"link": "http://example.com", "text": "x"},
        {"url": "http://example.com", "text": ["x"]},
    ]
    expected = ["example.com", "example.com", "no_owner", "empty", "malformed", "malformed", "malformed"]
    assert [result[0] for result in read("news", save("a.jsonl", lines(rows)))] == expected


def test_a_date_in_doubt_is_left_out_and_its_article_kept(read, save):
    rows = [{"url": "example.com", "text": "x", "date": date} for date in ("2/28/20", "3/4/20", "soon", "", [])]
    dates = [result.date for result in read("news", save("a.jsonl", lines(rows)))]
    assert dates == [datetime(2020, 2, 28, tzinfo=UTC), None, None, None, None]


@pytest.mark.parametrize(("order", "spelling"), [("day-first", "%d/%m/%Y %H:%M"), ("month-first", "%m/%d/%Y %H:%M")])
def test_dates_in_one_style_are_read_when_their_order_is_named(read, save, order, spelling):
    rows = [{"url": a.url, "text": a.text, "date": a.date.strftime(spelling)} for a in ARTICLES]
    assert read("news", save("a.jsonl", lines(rows)), date_order=order) == ARTICLES


def test_a_broken_file_of_a_crawl_costs_one_article_and_is_named(read, save, tmp_path):
    whole = json.dumps(crawled(ARTICLES[0]), indent=2)
    files = [save(f"{n}.json", content) for n, content in enumerate([whole, "", whole[:90], b"\xff", "3"])]
    good, *bad = read("news", tmp_path)
    assert good == ARTICLES[0]
    assert [(result.reason, result.file) for result in bad] == [("malformed", str(file)) for file in files[1:]]


def test_a_broken_first_line_does_not_hide_the_lines_after_it(read, save):
    first, *rest = read("news", save("all.json", '{"url": \n' + LINES))
    assert (first.reason, rest) == ("malformed", ARTICLES)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"a":' * 101 + "1" + "}" * 101, "nested over the limit"),
        ("a.json", LAYOUTS["array"]["all.json"][:-40], "truncated"),
        ("a.jsonl", LINES[:-40], "truncated"),
        ("a.parquet", hub_parquet(ARTICLES)[:-40], "truncated"),
        ("a.json", '{"url": "a.com", "url": "b.com", "text": "x"}', "named 'url' and they differ"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_with_the_cause(read, save, name, content, message):
    with pytest.raises(DataError, match=message):
        read("news", save(name, content))
