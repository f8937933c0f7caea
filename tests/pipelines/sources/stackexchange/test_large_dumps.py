"""Dumps that come packed, that are cut among workers, and whose accounts span several sites."""

import gzip
import random
from xml.etree import ElementTree

import py7zr
import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.shard import hash_user
from pipelines.formats import archives, spans
from pipelines.prepare import prepare
from pipelines.records.record import Dropped
from pipelines.sources import open_source
from pipelines.sources.stackexchange import source as stackexchange
from tests.pipelines.sources.stackexchange.dumps import dump, seven_zip

POSTS = dump("posts", *({"OwnerUserId": n % 9 + 1, "Body": f"<p>post {n} é</p>"} for n in range(60)))
COMMENTS = dump("comments", {"UserId": 7, "Text": "a comment"})
TOR, AI = "tor.stackexchange.com", "ai.stackexchange.com"


def count_parts(tmp_path, file):
    source = open_source("stackexchange", [file], UPath(tmp_path / "out"), {})
    return sum(len(source.unpack(part, UPath(tmp_path / "counted"))) for part in source.parts())


@pytest.mark.parametrize("seed", range(25))
def test_wherever_a_dump_is_cut_every_row_is_read_once(read, save, monkeypatch, seed):
    rng = random.Random(seed)
    broken = ['<row Text="a&#x0;b" />', '<row Text="cut', '<row Text="a & b" />', '<row Text="a"']
    good = [f'<row UserId="7" Text="é &lt;row &#xA;{"x" * rng.randrange(300)}{n}" />' for n in range(26)]
    lines = rng.sample(good + broken, 30)
    encoding, newline = rng.choice(["utf-8", "windows-1252", "utf-16"]), rng.choice(["\n", "\r\n", ""])
    text = dump("comments", *lines).replace("utf-8", encoding).replace("\n", newline)
    monkeypatch.setattr(spans, "SPAN_BYTES", rng.choice([7, 60, 500]))
    monkeypatch.setattr(spans, "_CHUNK_BYTES", rng.randint(1, 200))
    results = read("stackexchange", save("Comments.xml", text.encode(encoding)))
    assert [result.reason if isinstance(result, Dropped) else result.text for result in results] == [
        "malformed" if line in broken else ElementTree.fromstring(line).get("Text") for line in lines
    ]


def test_a_worker_reads_only_its_own_part_of_100_gb(tmp_path):
    """The file is sparse: all but its top and its last part is a hole."""
    top, rows = POSTS.encode().split(b"<posts>")
    with (tmp_path / "Posts.xml").open("wb") as file:
        file.write(top + b"<posts>" + b"<row />" * 10_000)
        file.seek(100 << 30)
        file.write(rows)
    source = open_source("stackexchange", [tmp_path / "Posts.xml"], UPath(tmp_path / "out"), {})
    source.check()
    (whole,) = source.parts()
    *others, last = source.unpack(whole, UPath(tmp_path / "scratch"))
    assert len(others) == 3200
    assert [result.text for result in source.read(last)] == [f"post {n} é" for n in range(60)]
    (tmp_path / "Posts.xml").unlink()


def test_a_cut_dump_that_is_truncated_is_refused_with_the_place(read, save, monkeypatch):
    monkeypatch.setattr(spans, "SPAN_BYTES", 1000)
    data = POSTS.encode()[:2500]
    line = data[2000:].count(b"\n") + 1
    with pytest.raises(DataError, match=rf"Posts.xml from byte 2000, line {line}: the file is truncated"):
        read("stackexchange", save("Posts.xml", data))


def test_rows_in_a_comment_that_a_cut_falls_in_are_not_taken_for_data(read, save, monkeypatch):
    monkeypatch.setattr(spans, "SPAN_BYTES", 1000)
    with pytest.raises(DataError, match="Remove the comment"):
        read("stackexchange", save("Posts.xml", POSTS.replace("<posts>", "<posts><!--").replace("</po", "--></po")))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Posts.xml", POSTS),
        ("Posts.xml.gz", gzip.compress(POSTS.encode())),
        ("dump.7z", seven_zip({"Badges.xml": "not read", "Posts.xml": POSTS})),
        ("dump.7Z", seven_zip({"inner/Posts.xml": POSTS}, py7zr.FILTER_LZMA2)),
    ],
    ids=["plain", "gzip", "bzip2", "lzma2"],
)
def test_one_file_is_shared_among_workers_however_it_is_packed(read, save, tmp_path, monkeypatch, name, content):
    whole = read("stackexchange", save("whole/Posts.xml", POSTS))
    monkeypatch.setattr(spans, "SPAN_BYTES", 500)
    monkeypatch.setattr(stackexchange, "_GZIP_READ_WHOLE_BYTES", 0)
    assert read("stackexchange", save(name, content)) == whole
    assert count_parts(tmp_path, tmp_path / name) == -(-len(POSTS.encode()) // 500)


def test_stack_overflow_comes_as_an_archive_for_each_table(read, save, tmp_path):
    for table, content in {"Posts": POSTS, "Comments": COMMENTS, "Votes": "not read"}.items():
        save(f"dump/stackoverflow.com-{table}.7z", seven_zip({f"{table}.xml": content}))
    results = read("stackexchange", tmp_path / "dump")
    assert len(results) == 61
    assert {result.user for result in results} == {f"stackoverflow.com/{n}" for n in range(1, 10)}


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


ARCHIVE = seven_zip({"Posts.xml": POSTS})
LAUGHS = POSTS.replace("<posts>", '<!DOCTYPE posts [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><posts>')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARCHIVE[:-20], "truncated, damaged"),
        (flipped(ARCHIVE, 100), "truncated, damaged"),
        (flipped(seven_zip({"Posts.xml": POSTS}, py7zr.FILTER_COPY), 200), "truncated, damaged"),
        (b"<html>Not found</html>", "not a 7z file"),
        (b"", "truncated, damaged"),
        (seven_zip({"Votes.xml": "<votes/>"}), "no posts or comments"),
        (seven_zip({"Posts.xml": LAUGHS}), r"dump.7z/Posts.xml, line 2: an entity"),
        (seven_zip({"Posts.xml": POSTS}, password="secret"), "needs a password"),
    ],
    ids=range(8),
)
def test_a_bad_archive_is_refused_with_the_cause(read, save, content, message):
    with pytest.raises(DataError, match=message):
        read("stackexchange", save("dump.7z", content))


@pytest.mark.parametrize("name", ["dump.7z", "Posts.xml.gz"])
def test_an_archive_that_expands_past_the_limit_is_refused(read, save, monkeypatch, name):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 1000)
    monkeypatch.setattr(stackexchange, "_GZIP_READ_WHOLE_BYTES", 0)
    text = dump("posts", " " * 1_000_000)
    content = seven_zip({"Posts.xml": text}) if name == "dump.7z" else gzip.compress(text.encode())
    with pytest.raises(DataError, match="200 times its size"):
        read("stackexchange", save(name, content))


def site(accounts, writers):
    """`accounts` maps each id to its account, or to None for a profile without one."""
    users = ({"Id": id} | ({} if account is None else {"AccountId": account}) for id, account in accounts.items())
    comments = ({"UserId": id, "Text": text} for id, text in writers.items())
    return {"Users.xml": dump("users", *users), "Comments.xml": dump("comments", *comments)}


@pytest.fixture
def network(save, tmp_path):
    """Ann is 1 on one site and 2 on the other, where 1 is Bob."""
    save(f"dumps/{TOR}.7z", seven_zip(site({-1: -1, 1: 500, 3: None}, {1: "ann", 3: "cy", 4: "unlisted"})))
    for name, content in site({2: 500, 1: 600, 3: None}, {1: "bob", 2: "ann again", 3: "di"}).items():
        save(f"dumps/{AI}/{name}", content)
    return tmp_path / "dumps"


def test_one_account_across_sites_is_one_user(network, tmp_path, contents):
    result = prepare("stackexchange", network, tmp_path / "out", validation_share=0, test_share=0)
    users = contents(tmp_path / "out")["train"]
    assert sorted(map(sorted, users.values())) == [["ann", "ann again"], ["bob"], ["cy"], ["di"]]
    assert result["unit"] == "Stack Exchange account, across sites"
    assert "without a network account" in result["not_covered"][0]
    assert result["dropped"] == {"not_in_users_xml": 1}
    assert not [path for path in (tmp_path / "out").iterdir() if path.is_dir()]


def test_accounts_are_not_followed_unless_every_site_has_its_users(network, tmp_path, read, caplog):
    (network / AI / "Users.xml").unlink()
    source = open_source("stackexchange", [network], UPath(tmp_path / "out"), {})
    assert source.unit == "account on one Stack Exchange site"
    assert "separate user on each" in source.not_covered[0]
    assert f"{AI} has no Users.xml" in caplog.text
    assert len({result.user for result in read("stackexchange", network)}) == 6


@pytest.mark.parametrize("seed", range(3))
def test_accounts_agree_with_a_plain_dictionary(read, save, tmp_path, seed):
    rng = random.Random(seed)
    expected = {}
    for name in (TOR, AI):
        accounts = {id: rng.choice([rng.randint(1, 30), 2**31 - 1]) for id in rng.sample(range(1, 2**31), 50)}
        writers = {id: f"{name} {id}" for id in rng.sample(list(accounts), 30)}
        expected |= {text: f"account:{accounts[id]}" for id, text in writers.items()}
        for file, content in site(accounts, writers).items():
            save(f"dumps/{name}/{file}", content)
    assert {result.text: result.user for result in read("stackexchange", tmp_path / "dumps")} == expected


def test_users_without_any_accounts_do_not_pass_for_followed(network, read, save):
    save(f"dumps/{AI}/Users.xml", dump("users", {"Id": 1}, {"Id": 2}))
    with pytest.raises(DataError, match=r"Users\.xml gives no user an AccountId"):
        read("stackexchange", network)


def test_an_id_with_two_accounts_is_refused(network, read, save):
    save(f"dumps/{AI}/Users (1).xml", dump("users", {"Id": 2, "AccountId": 501}))
    with pytest.raises(DataError, match="user 2 has two accounts"):
        read("stackexchange", network)


@pytest.mark.parametrize(
    "line", [f"{AI}/2", f"https://{TOR}/users/1/ann?tab=profile", "account/500", "https://stackexchange.com/users/500"]
)
def test_an_erasure_names_the_whole_account(network, tmp_path, line):
    source = open_source("stackexchange", [network], UPath(tmp_path / "out"), {})
    assert source.users_named(line) == ["account:500"]


def test_an_erasure_that_could_mean_several_people_is_refused(network, save, tmp_path):
    with pytest.raises(DataError, match="line 2: '1' names none of the input's sites"):
        prepare("stackexchange", network, tmp_path / "out", exclude_users=save("gone.txt", "superuser.com/1\n1\n"))


def test_on_one_site_an_id_is_enough_to_erase(save, tmp_path, contents):
    gone = save("gone.txt", f" 1.0\nhttps://{TOR}/users/2/bob\n")
    prepare("stackexchange", save("Posts.xml", POSTS), tmp_path / "out", exclude_users=gone)
    users = {user for split in contents(tmp_path / "out").values() for user in split}
    assert users == {hash_user(f"/{id}") for id in range(3, 10)}


def test_an_archive_in_a_remote_store_gives_the_same_bytes_cut_or_whole(save, tmp_path, monkeypatch):
    whole = prepare("stackexchange", save(f"{TOR}/Posts.xml", POSTS), tmp_path / "out")
    monkeypatch.setattr(spans, "SPAN_BYTES", 300)
    store = UPath(f"memory://{tmp_path.name}")
    (store / f"{TOR}.7z").write_bytes(ARCHIVE)
    assert prepare("stackexchange", store / f"{TOR}.7z", store / "out")["fingerprint"] == whole["fingerprint"]
