"""A small job for every pipeline, with its inputs written to any folder."""

import io
import json

import py7zr

from pipelines.dataset.wire import tfrecord
from pipelines.dataset.writer import write_dataset
from pipelines.decontamination import decontaminate
from pipelines.prepare import prepare
from tests import miniature
from tests.miniature import field

_ROWS = [(f"user{n % 30}", text) for n, (_, text) in enumerate(miniature.ARTICLES)]


def _example(user, text):
    return miniature.tf_example(user=user, text=text)


def _group(owner):
    features = b"".join(field(1, field(1, field(1, _example(*row)))) for row in _ROWS if row[0] == owner)
    return field(2, miniature.entry("serialized_bytes", features))


def _dump(rows):
    users = "".join(f'<row Id="{n + 1}" AccountId="{n + 100}" />\n' for n in range(30))
    posts = "".join(
        f'<row Id="{n}" OwnerUserId="{n % 30 + 1}" Body="&lt;p&gt;It is {text}. And more {n}.&lt;/p&gt;" />\n'
        for n, (_, text) in enumerate(rows)
    )
    with py7zr.SevenZipFile(file := io.BytesIO(), "w", filters=[{"id": py7zr.FILTER_LZMA2, "preset": 0}]) as archive:
        archive.writestr(f"<users>\n{users}</users>", "Users.xml")
        archive.writestr(f"<posts>\n{posts}</posts>", "Posts.xml")
    return file.getvalue()


def _mbox():
    return "".join(
        f"From {user} Mon Jan  1 00:00:00 2001\nFrom: {user}@example.com\n\n{text}\n\n> quoted\n\n"
        for user, text in _ROWS
    ).encode()


def _turns(role, order):
    """A file for each side, so that a conversation is put together across workers."""
    rows = (f"{user},{number},{role},{order},{text[order:]}\n" for number, (user, text) in enumerate(_ROWS))
    return "".join(["user,chat,role,order,text\n", *rows]).encode()


_INPUTS = {
    "turns": lambda: {"asked.csv": _turns("customer", 1), "answered.csv": _turns("agent", 2)},
    "table": lambda: {
        "a.csv": "".join(f"{user},{text}\n" for user, text in [("user", "text"), *_ROWS[::2]]).encode(),
        "b.jsonl": "".join(json.dumps({"user": user, "text": text}) + "\n" for user, text in _ROWS[1::2]).encode(),
    },
    "stackexchange": lambda: {
        "a.stackexchange.com.7z": _dump(_ROWS[::2]),
        "b.stackexchange.com.7z": _dump(_ROWS[1::2]),
    },
    "tff": lambda: {"stackoverflow.sqlite.lzma": miniature.stack_overflow()},
    "news": lambda: {"train.parquet": miniature.cc_news(miniature.ARTICLES)},
    "email": lambda: {"inbox.mbox": _mbox()},
    "tfds": lambda: {"a-train.tfrecord-00000-of-00001": b"".join(tfrecord(_example(*row)) for row in _ROWS)},
    "grouper": lambda: {"a.tfrecord-00000-of-00001": b"".join(tfrecord(_group(f"user{n}")) for n in range(30))},
    "task": lambda: {
        f"{name}.tsv": "".join(["sentence\tlabel\n", *(f"{text}\t{len(text) % 2}\n" for _, text in rows)]).encode()
        for name, rows in (("train", _ROWS[::2]), ("dev", _ROWS[1::2]))
    },
    "decontaminate": lambda: {"c4.json.gz": miniature.c4(miniature.CLEAN_PAGES + miniature.DOOMED_PAGES)},
}
NAMES = list(_INPUTS)


def run(name, folder, beam_options=()):
    """Writes the job's inputs under `folder`, and its dataset to `folder`/out."""
    (folder / "in").mkdir(parents=True, exist_ok=True)
    for file, content in _INPUTS[name]().items():
        (folder / "in" / file).write_bytes(content)
    options = {"shard_bytes": 50_000, "beam_options": beam_options}
    if name == "decontaminate":
        (folder / "users").mkdir(exist_ok=True)
        write_dataset(folder / "users", {"train": {"ann": [text for _, text in miniature.ARTICLES[:5]]}}, "person")
        options |= {"against": [folder / "users"], "exclude_domains": ["stackoverflow.com"]}
        return decontaminate(folder / "in", folder / "out", **options)
    if name == "turns":
        return prepare("table", folder / "in", folder / "out", **options, conversation_field="chat")
    if name == "task":
        options["task"] = "sst2"
    return prepare(name, folder / "in", folder / "out", **options, sentences=name == "stackexchange")
