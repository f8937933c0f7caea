"""The paper's three downloads in miniature: their published formats, around generated text whose fate is known."""

import gzip
import io
import json
import lzma
import random
import sqlite3

import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.dataset.manifest import SPLITS
from pipelines.dataset.wire import field_header
from pipelines.fetching.publications import PUBLICATIONS

_choose = random.Random(0)
_WORDS = ["".join(_choose.choices("abcdefghijklmnop", k=_choose.randint(3, 8))) for _ in range(3_000)]


def prose(words):
    return " ".join(_choose.choices(_WORDS, k=words))


# (split, user, text): 18 users to train and test on, 2 held out, and one sentence that its user wrote twice.
SENTENCES = [
    ("heldout" if user % 10 == 0 else "test" if number >= 3 else "train", user, prose(60))
    for user in range(1, 21)
    for number in range(5)
]
SENTENCES.append(SENTENCES[0])

# 20 hosts under 10 registered domains.
ARTICLES = [(f"https://{('www', 'sport')[n // 10 % 2]}.paper{n % 10}.co.uk/story/{n}", prose(150)) for n in range(200)]

CLEAN_PAGES = [(f"https://blog{n}.example.com/", prose(120)) for n in range(300)]
DOOMED_PAGES = [
    ("https://stackoverflow.com/questions/1", prose(120)),
    ("https://meta.stackoverflow.com/questions/2", prose(120)),
    (ARTICLES[0][0], prose(120)),
    ("https://mirror.example.org/post", SENTENCES[1][2]),
    ("https://mirror.example.org/article", ARTICLES[1][1]),
    ("https://quoting.example.org/", f"{prose(400)} {ARTICLES[2][1]} {prose(400)}"),
    ("https://copy.example.org/", CLEAN_PAGES[0][1]),
]
C4_FILES = 2


def field(number, payload):
    return field_header(number, len(payload)) + payload


def entry(name, value):
    """One item of a protobuf map."""
    return field(1, field(1, name.encode()) + field(2, value))


def tf_example(**texts):
    return field(1, b"".join(entry(name, field(1, field(1, text.encode()))) for name, text in texts.items()))


def stack_overflow():
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)")
    for split, user, text in SENTENCES:
        date = f"{2018 if split == 'test' else 2012}-08-10 08:28:52.1 UTC"
        example = tf_example(creation_date=date, tags="python|lists", title="a title", tokens=text, type="answer")
        database.execute("INSERT INTO examples VALUES (?, ?, ?)", (split, f"{user:08d}", example))
    database.commit()
    return lzma.compress(database.serialize(), preset=0)


def cc_news(articles):
    blank = dict.fromkeys(("title", "description", "image_url"), "")
    rows = [
        blank | {"text": text, "url": url, "domain": url.split("/")[2], "date": "2017-08-14 00:00:00"}
        for url, text in articles
    ]
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def c4(pages):
    lines = (json.dumps({"text": text, "timestamp": "2019-04-25T12:57:54Z", "url": url}) + "\n" for url, text in pages)
    return gzip.compress("".join(lines).encode(), mtime=0)


def publish(publisher):
    pages = CLEAN_PAGES + DOOMED_PAGES
    contents = {
        "stackoverflow": [stack_overflow()],
        "ccnews": [cc_news(ARTICLES[n::5]) for n in range(5)],
        "c4": [c4(pages[n::C4_FILES]) for n in range(C4_FILES)],
    }
    for name, files in contents.items():
        publisher.files.update(zip(PUBLICATIONS[name].paths, files, strict=False))


def texts_in(dataset):
    splits = map(dataset.split, SPLITS)
    return sorted(example.text for split in splits for example in split.read_flat(range(split.examples)))
