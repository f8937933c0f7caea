"""Compressed files and zip archives, for each source, and the files that a search passes over."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import zipfile

import py7zr
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.manifest import read_manifest
from pipelines.dataset.writer import write_dataset
from pipelines.decontamination.source import open_corpus
from pipelines.formats import archives, spans, text_cuts
from pipelines.formats.inputs import find_files
from pipelines.prepare import prepare
from pipelines.rebuild import rebuild


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def lines(*users):
    return "".join(json.dumps({"user": user, "text": f"from {user}"}) + "\n" for user in users).encode()


def users(results):
    return [result.user for result in results]


def checked_zstd(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


COMPRESS = {".gz": gzip.compress, ".zst": checked_zstd, ".bz2": bz2.compress, ".xz": lzma.compress}
pq.write_table(pa.table({"user": ["ann", "bob"], "text": ["é one", "two"]}), _parquet := io.BytesIO(), row_group_size=1)
MAIL = "From {0}@example.com Mon Jan  1 00:00:00 2024\nFrom: {0}@example.com\nSubject: hello\n\nWords of {0}.\n\n"
POSTS = b'<posts>\n<row OwnerUserId="1" Body="one" />\n<row OwnerUserId="2" Body="two" />\n</posts>'
FILES = {
    "a.csv": ("table", 'user,text\nann,"é\none"\nbob,two\n'.encode()),
    "a.jsonl": ("table", lines("ann", "bob")),
    "a.parquet": ("table", _parquet.getvalue()),
    "all.mbox": ("email", (MAIL.format("ann") + MAIL.format("bob")).encode()),
    "Posts.xml": ("stackexchange", POSTS),
    "news.json": ("news", b'{"url": "https://a.com/1", "text": "one"}\n{"url": "https://b.com/2", "text": "two"}\n'),
}


def packed(name, content, suffix):
    return zipped({name: content}) if suffix == ".zip" else COMPRESS[suffix](content)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("suffix", [*COMPRESS, ".zip"])
@pytest.mark.parametrize("name", FILES)
def test_a_packed_file_gives_the_records_of_the_plain_one(read, save, monkeypatch, name, suffix, is_large):
    source, content = FILES[name]
    expected = read(source, save(name, content))
    if is_large:
        monkeypatch.setattr(spans, "SPAN_BYTES", 20)
        monkeypatch.setattr(text_cuts, "PART_BYTES", 20)
        monkeypatch.setattr("pipelines.sources.stackexchange.source._GZIP_READ_WHOLE_BYTES", 20)
    file = save(f"in/{name}{suffix.upper()}", packed(name, content, suffix))
    assert len(set(users(expected))) == 2
    assert read(source, file) == read(source, file.parent) == expected


@pytest.mark.parametrize("suffix", [*COMPRESS, ".zip"])
def test_a_public_corpus_may_be_packed(save, tmp_path, suffix):
    file = save(f"c4.json{suffix}", packed("c4.json", lines("ann", "bob"), suffix))
    corpus = open_corpus([file], UPath(tmp_path / "out"), UPath(tmp_path / "record"), "text", None, "utf-8", None)
    assert [record.text for part in corpus.parts() for record in corpus.read(part)] == ["from ann", "from bob"]


def test_a_zipped_dataset_of_users_is_still_refused_as_a_public_corpus(save, tmp_path):
    write_dataset(tmp_path / "users", {"train": {"ann": ["one"]}}, "person")
    file = save("users.zip", zipped({path.name: path.read_bytes() for path in (tmp_path / "users").iterdir()}))
    with pytest.raises(DataError, match="holds users' text"):
        open_corpus([file], UPath(tmp_path / "out"), UPath(tmp_path / "record"), "text", None, "utf-8", None)


def test_a_window_of_two_gibibytes_is_read(read, save):
    content = lines("ann", "bob")
    window_of_2_gib = (31 - 10) << 3
    last_raw_block = (len(content) << 3 | 1).to_bytes(3, "little")
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([window_of_2_gib]) + last_raw_block + content
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.open(io.BytesIO(frame)).read(1)
    assert users(read("table", save("RC_2024-03.jsonl.zst", frame))) == ["ann", "bob"]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_streams_end_to_end_are_all_read_and_a_damaged_later_one_is_not_taken_for_the_end(read, save, suffix):
    first, second = COMPRESS[suffix](lines("ann")), COMPRESS[suffix](lines("bob"))
    assert users(read("table", save(f"a.jsonl{suffix}", first + second))) == ["ann", "bob"]
    with pytest.raises(DataError, match=r"not valid \w+ data"):
        read("table", save(f"a.jsonl{suffix}", first + b"?" + second[1:]))


@pytest.mark.parametrize("suffix", [*COMPRESS, ".zip"])
def test_any_cut_is_an_error_and_any_changed_byte_is_an_error_or_harmless(read, save, suffix):
    whole = packed("a.jsonl", lines("ann", "bob"), suffix)
    expected = read("table", save(f"a.jsonl{suffix}", whole))
    for at in range(1, len(whole), 2):
        with pytest.raises(DataError, match=rf"a\.jsonl\{suffix}.*(truncated|not valid)"):
            read("table", save(f"cut{at}/a.jsonl{suffix}", whole[:at]))
        changed = whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]
        try:
            results = read("table", save(f"changed{at}/a.jsonl{suffix}", changed))
        except DataError:
            continue
        assert results == expected


def test_a_folder_with_a_zst_gives_all_its_records(read, save, tmp_path, caplog):
    save("in/jan.jsonl", lines(*"abcd"))
    save("in/feb.jsonl.zst", zstd.compress(lines(*"efgh")))
    assert sorted(users(read("table", tmp_path / "in"))) == list("abcdefgh")
    assert not caplog.text


def test_each_file_that_is_passed_over_is_named(read, save, tmp_path, caplog):
    members = {"a.jsonl": lines("ann"), "notes.txt": "", "inner.zip": zipped({"b.jsonl": lines("bob")}), ".a.csv": ""}
    save("in/export.zip", zipped(members | {"__MACOSX/._a.jsonl": ""}))
    for name in ("march.jsonl.lz4", "old.xls", ".b.csv", "~$open.xlsx", *(f"{number:02}.png" for number in range(23))):
        save(f"in/{name}", "")
    assert users(read("table", tmp_path / "in")) == ["ann"]
    for name in ("export.zip/notes.txt", "export.zip/inner.zip", "export.zip/.a.csv", ".b.csv", "old.xls", "00.png"):
        assert f"{tmp_path}/in/{name}" in caplog.text
    assert "march.jsonl.lz4" in caplog.text and "19.png and 3 more of the kind" in caplog.text
    assert "MACOSX" not in caplog.text and "open.xlsx" not in caplog.text


def test_a_folder_with_nothing_to_read_names_what_it_has(read, save, tmp_path, caplog):
    save("in/old.xls", "")
    with pytest.raises(DataError, match="Found nothing to read"):
        read("table", tmp_path / "in")
    assert "old.xls" in caplog.text


def test_the_other_tables_of_a_dump_are_named(read, save, caplog):
    with py7zr.SevenZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(POSTS, "Posts.xml")
        archive.writestr(b"<votes/>", "Votes.xml")
        archive.writestr(b"Terms", "license.txt")
    assert len(read("stackexchange", save("dump.7z", buffer.getvalue()))) == 2
    assert "dump.7z/Votes.xml" in caplog.text and "dump.7z/license.txt" in caplog.text


def test_a_path_or_a_pattern_may_lead_into_an_archive(read, save):
    members = {"general/1.json": lines("ann"), "general\\2.json": lines("bob"), "./ops/1.json": lines("cy")}
    archive = save("folder.zip/export [1].zip", zipped(members | {"../../out.jsonl.gz": gzip.compress(lines("di"))}))
    assert users(read("table", archive)) == ["ann", "bob", "cy", "di"]
    assert users(read("table", archive / "general")) == ["ann", "bob"]
    assert users(read("table", archive / "*/1.json", archive / "ops/1.json")) == ["ann", "cy"]
    with pytest.raises(DataError, match=r"absent\.json does not exist|nothing to read"):
        read("table", archive / "absent.json")


def test_a_file_in_an_archive_reaches_a_worker(save, tmp_path):
    archive = save("a.zip", zipped({"a.jsonl": lines("ann")}))
    (file,) = find_files([archive], UPath(tmp_path / "out"), lambda file: True, "")
    assert pickle.loads(pickle.dumps(file)).read_bytes() == lines("ann")


def test_an_archive_that_was_replaced_is_read_anew(read, save):
    assert users(read("table", save("a.zip", zipped({"a.jsonl": lines("ann")})))) == ["ann"]
    assert users(read("table", save("a.zip", zipped({"b.jsonl": lines("bob", "cy")})))) == ["bob", "cy"]


def test_sites_and_accounts_are_followed_through_archives(save, tmp_path):
    for site, user_id in (("ai", 1), ("tor", 2)):
        accounts = (
            f'<users><row Id="{user_id}" AccountId="7" /><row Id="{3 - user_id}" AccountId="{user_id}" /></users>'
        )
        save(f"in/{site}.stackexchange.com.zip", zipped({"Posts.xml": POSTS, "Users.xml": accounts}))
    erased = save("erased.txt", "ai.stackexchange.com/1")
    result = prepare("stackexchange", tmp_path / "in", tmp_path / "out", exclude_users=erased)
    assert (result["users"], result["dropped"]) == (2, {"excluded_user": 2})


def with_byte(archive, offset_in_directory, value):
    at = archive.index(b"PK\x01\x02") + offset_in_directory
    return archive[:at] + bytes([value]) + archive[at + 1 :]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped({"a/b.jsonl": lines("ann"), "a\\b.jsonl": lines("bob")}), "two files of one name"),
        (with_byte(zipped({"a.jsonl": lines("ann")}), 8, 1), "needs a password"),
        (with_byte(zipped({"a.jsonl": lines("ann")}), 10, 9), "packed in a way that is not read"),
        (zipped({"a.jsonl": lines("ann")}, zipfile.ZIP_STORED).replace(b'"ann', b'"bob'), "not valid zip data"),
        (lines("ann"), "not a zip archive"),
    ],
    ids=["repeated", "password", "deflate64", "checksum", "plain"],
)
def test_an_archive_that_cannot_be_read_is_refused(read, save, content, message):
    with pytest.raises(DataError, match=message):
        read("table", save("a.zip", content))


def test_a_zipped_file_may_not_fill_the_disk(read, save, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 1000)
    monkeypatch.setattr(spans, "SPAN_BYTES", 1000)
    with pytest.raises(DataError, match="200 times its size"):
        read("email", save("a.zip", zipped({"all.mbox": MAIL.format("ann") + " " * 1_000_000})))


def test_an_archive_gives_the_folders_dataset_and_is_rebuilt_after_a_move(save, tmp_path):
    members = {"jan.jsonl": lines("ann", "bob"), "more/feb.jsonl": lines("cy")}
    for name, content in members.items():
        save(f"plain/{name}", content)
    archive = save("export.zip", zipped(members))
    result = prepare("table", archive, tmp_path / "out")
    assert result["fingerprint"] == prepare("table", tmp_path / "plain", tmp_path / "other")["fingerprint"]
    inputs = read_manifest(UPath(tmp_path / "out")).job.inputs
    assert [(file.path, file.size) for file in inputs] == [(f"{archive}/{n}", len(data)) for n, data in members.items()]
    moved = archive.rename(tmp_path / "moved.zip")
    with pytest.raises(DataError, match="is not there"):
        rebuild(tmp_path / "out")
    assert rebuild(tmp_path / "out", moved=f"{archive}={moved}")["identical"]


@pytest.mark.parametrize(("name", "encoding"), [("Корзина", "utf-8"), ("Çöp kutusu", "utf-8"), ("Çöp kutusu", "cp437")])
def test_a_zipped_trash_folder_is_known_though_no_flag_gives_its_names_encoding(read, save, name, encoding):
    stand_in = "x" * len(name.encode(encoding))
    content = zipped({stand_in: "From: ann@example.com\nX-Mozilla-Status: 0001\n\nDeleted."})
    (mail,) = read("email", save("a.zip", content.replace(stand_in.encode(), name.encode(encoding))))
    assert mail.reason == "deleted"
