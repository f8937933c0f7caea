import base64
import fcntl
import hashlib
import json
import random
import shutil
import socket
import threading
import uuid

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.fetching import fetch, partial, remote, transfer
from pipelines.fetching.publications import PUBLICATIONS
from tests.publisher import Publisher
from usertune.cli import main

DATABASE = "stackoverflow.sqlite.lzma"
[DATABASE_PATH] = PUBLICATIONS["stackoverflow"].paths
DATA = random.Random(0).randbytes(10_000)


@pytest.fixture(autouse=True)
def small_files(publisher, monkeypatch):
    monkeypatch.setattr(partial, "CHUNK_BYTES", 100)
    monkeypatch.setattr(partial, "PIECE_BYTES", 1_000)
    publisher.files[DATABASE_PATH] = DATA
    for number, path in enumerate([*PUBLICATIONS["ccnews"].paths, *PUBLICATIONS["c4"].paths[:3]]):
        publisher.files[path] = random.Random(number).randbytes(1_500 + number)


@pytest.fixture(params=["disk", "bucket", "other store"])
def out(request, tmp_path):
    if request.param == "bucket":
        request.getfixturevalue("store")
    return UPath({"disk": tmp_path, "bucket": "gs://bucket"}.get(request.param, f"memory://{uuid.uuid4()}")) / "raw"


def visible(folder):
    folder.fs.invalidate_cache()
    children = folder.iterdir() if folder.exists() else ()
    return {child.name: child.read_bytes() for child in children if not child.name.startswith(".")}


def break_off(publisher, out, after):
    """A fetch that gets `after` bytes, and then nothing more."""
    publisher.cuts = [after] + [0] * remote.MAX_RESUMES
    with pytest.raises(DataError, match="it resumes"):
        fetch("stackoverflow", out, mirror=publisher.url)
    publisher.requests.clear()


def test_the_addresses_are_those_of_the_publishers_loaders():
    c4, ccnews = (PUBLICATIONS[name].urls(None, None) for name in ("c4", "ccnews"))
    assert (len(set(c4)), len(set(ccnews))) == (1024, 5)
    assert c4[-1] == (
        "https://huggingface.co/datasets/allenai/c4/resolve/1ddc917116b730e1859edef32896ec5c16be51d0"
        "/en/c4-train.01023-of-01024.json.gz"
    )
    assert PUBLICATIONS["stackoverflow"].urls(None, None) == [
        "https://storage.googleapis.com/tff-datasets-public/stackoverflow.sqlite.lzma"
    ]


def test_downloads_every_file_and_asks_nothing_the_second_time(publisher, out):
    first = fetch("ccnews", out, mirror=publisher.url)
    expected = {path.rpartition("/")[2]: publisher.files[path] for path in PUBLICATIONS["ccnews"].paths}
    assert visible(out) == expected
    assert first["downloaded_bytes"] == first["bytes"] == sum(map(len, expected.values()))
    assert first["checks"] == ["sha256"]
    assert not [name for name in out.fs.find(out.path) if ".partial" in name]

    publisher.requests.clear()
    assert fetch("ccnews", out, mirror=publisher.url) == first | {"downloaded_bytes": 0}
    assert publisher.requests == []


def test_a_later_fetch_resumes_where_an_earlier_one_broke_off(publisher, out):
    break_off(publisher, out, after=4_000)
    assert visible(out) == {}
    assert fetch("stackoverflow", out, mirror=publisher.url)["downloaded_bytes"] == 6_000
    assert publisher.downloads() == [(DATABASE_PATH, "bytes=4000-")]
    assert visible(out) == {DATABASE: DATA}


@pytest.mark.parametrize("seed", range(4))
def test_any_series_of_faults_gives_the_same_bytes(publisher, tmp_path, seed):
    choose = random.Random(seed)
    publisher.honours_ranges = seed % 2 == 0
    publisher.cuts = sorted(choose.randrange(3_000) for _ in range(6))
    publisher.statuses = choose.choices([429, 500, 503], k=3)
    fetch("stackoverflow", tmp_path, mirror=publisher.url)
    assert (tmp_path / DATABASE).read_bytes() == DATA
    assert len(publisher.downloads()) > 3


def test_a_bucket_joins_more_pieces_than_one_request_takes(publisher, store, monkeypatch):
    monkeypatch.setattr(partial, "PIECE_BYTES", 150)
    fetch("stackoverflow", "gs://bucket/raw", mirror=publisher.url)
    assert store.objects["bucket", f"raw/{DATABASE}"].data == DATA
    assert not [name for operation, name in store.requests if operation == "read"]


@pytest.mark.parametrize(
    ("name", "algorithm"), [("c4", "sha256"), ("stackoverflow", "md5"), ("stackoverflow", "crc32c")]
)
def test_a_damaged_download_is_discarded(publisher, tmp_path, name, algorithm):
    path = PUBLICATIONS[name].paths[0]
    publisher.hashes, data = (algorithm,), publisher.files[path]
    publisher.damaged[path] = data[:-1] + bytes([data[-1] ^ 1])
    with pytest.raises(DataError, match=f"does not match its published {algorithm}"):
        fetch(name, tmp_path, files=1, mirror=publisher.url)
    assert visible(UPath(tmp_path)) == {}

    publisher.damaged.clear()
    assert fetch(name, tmp_path, files=1, mirror=publisher.url)["checks"] == [algorithm]
    assert list(visible(UPath(tmp_path)).values()) == [data]


def test_damage_to_the_part_already_stored_is_found(publisher, tmp_path):
    break_off(publisher, tmp_path, after=4_000)
    [piece] = tmp_path.glob(".fetch/*.partial/*")
    piece.write_bytes(bytes(4_000))
    with pytest.raises(DataError, match="does not match"):
        fetch("stackoverflow", tmp_path, mirror=publisher.url)


def test_two_versions_are_never_joined_even_without_a_hash(publisher, out, monkeypatch):
    publisher.hashes = ()
    break_off(publisher, out, after=4_000)
    publisher.files[DATABASE_PATH] = DATA[::-1]
    assert fetch("stackoverflow", out, mirror=publisher.url)["checks"] == ["size"]
    assert visible(out) == {DATABASE: DATA[::-1]}

    publisher.cuts = [4_000]
    monkeypatch.setattr(transfer.DownloadCheck, "update", lambda *_: publisher.files.update({DATABASE_PATH: DATA}))
    with pytest.raises(DataError, match="changed during the download"):
        fetch("stackoverflow", out / "again", mirror=publisher.url)


def test_a_file_cut_short_since_is_fetched_again(publisher, out):
    fetch("stackoverflow", out, mirror=publisher.url)
    (out / DATABASE).write_bytes(DATA[:10])
    fetch("stackoverflow", out, mirror=publisher.url)
    assert visible(out) == {DATABASE: DATA}


def test_a_file_put_there_by_hand_is_checked_and_never_replaced(publisher, tmp_path):
    (tmp_path / DATABASE).write_bytes(DATA[::-1])
    with pytest.raises(DataError, match="Move it away"):
        fetch("stackoverflow", tmp_path, mirror=publisher.url)
    assert (tmp_path / DATABASE).read_bytes() == DATA[::-1]

    (tmp_path / DATABASE).write_bytes(DATA)
    assert fetch("stackoverflow", tmp_path, mirror=publisher.url)["downloaded_bytes"] == 0
    assert publisher.downloads() == []


def test_two_fetches_cannot_append_to_one_file(publisher, tmp_path):
    break_off(publisher, tmp_path, after=4_000)
    [piece] = tmp_path.glob(".fetch/*.partial/*")
    with piece.open("ab") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(DataError, match="Another fetch"):
            fetch("stackoverflow", tmp_path, mirror=publisher.url)
    assert piece.read_bytes() == DATA[:4_000]


def test_the_command_states_size_and_licence_before_the_first_byte(publisher, tmp_path, capsys, monkeypatch):
    said, read = [], remote.read
    monkeypatch.setattr(remote, "read", lambda *args: said.append(capsys.readouterr().err) or read(*args))
    assert main(["fetch", "stackoverflow", "--out", str(tmp_path), "--mirror", publisher.url, "--json"]) == 0
    assert "CC BY-SA 3.0" in said[0] and "10.0kB" in said[0]
    assert json.loads(capsys.readouterr().out)["files"] == [DATABASE]


def test_a_dry_run_writes_and_downloads_nothing(publisher, tmp_path, capsys):
    out = tmp_path / "raw"
    assert main(["fetch", "c4", "--files", "2", "--out", str(out), "--mirror", publisher.url, "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert "ODC-BY" in printed.err and "3,011 still to download" in printed.out
    assert not out.exists() and {method for method, *_ in publisher.requests} == {"HEAD"}


def test_ctrl_c_keeps_what_has_arrived(publisher, tmp_path, monkeypatch):
    def interrupted(*_):
        yield DATA[:700]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(remote, "read", interrupted)
        assert main(["fetch", "stackoverflow", "--out", str(tmp_path), "--mirror", publisher.url]) == 130
    assert fetch("stackoverflow", tmp_path, mirror=publisher.url)["downloaded_bytes"] == len(DATA) - 700


def test_a_server_that_never_answers_is_given_up_on_soon_but_a_download_outlasts_it(publisher, tmp_path):
    publisher.hangs_up = [True] * 4
    with pytest.raises(DataError, match="Check the connection"):
        fetch("stackoverflow", tmp_path, mirror=publisher.url)
    assert len(publisher.requests) == 4

    publisher.hangs_up = [False] + [True] * 10
    fetch("stackoverflow", tmp_path, mirror=publisher.url)
    assert (tmp_path / DATABASE).read_bytes() == DATA


def test_a_stopped_download_does_not_try_again(publisher):
    (stopping := threading.Event()).set()
    publisher.cuts = [0]
    with pytest.raises(DataError, match="it resumes"):
        list(remote.read(remote.describe(f"{publisher.url}/{DATABASE_PATH}"), 0, stopping))
    assert len(publisher.downloads()) == 1


def test_a_busy_server_is_waited_for_during_a_download_and_named_if_it_stays_busy(publisher, tmp_path):
    file = remote.describe(f"{publisher.url}/{DATABASE_PATH}")
    publisher.statuses = [503, 429, 500] * 4
    assert b"".join(remote.read(file, 0, threading.Event())) == DATA

    publisher.statuses = [503] * 100
    with pytest.raises(DataError, match=r"HTTP status 503\. Run the same command again"):
        list(remote.read(file, 0, threading.Event()))
    with pytest.raises(DataError, match=r"HTTP status 503\. Run the same command again"):
        fetch("stackoverflow", tmp_path, mirror=publisher.url)


def test_a_file_served_as_gzip_encoded_is_stored_as_it_is(publisher, tmp_path):
    publisher.file_headers = {"Content-Encoding": "gzip"}
    fetch("c4", tmp_path, files=1, mirror=publisher.url)
    assert list(visible(UPath(tmp_path)).values()) == [publisher.files[PUBLICATIONS["c4"].paths[0]]]


def test_receipts_and_pieces_keep_their_stored_form(publisher, tmp_path):
    digest = hashlib.md5(DATA).hexdigest()
    version = hashlib.sha256(f"10000 {digest}".encode()).hexdigest()[:16]
    piece = tmp_path / f".fetch/{DATABASE}.partial/{version}-000000000000000"
    piece.parent.mkdir(parents=True)
    piece.write_bytes(DATA[:4_000])
    assert fetch("stackoverflow", tmp_path, mirror=publisher.url)["downloaded_bytes"] == 6_000
    assert json.loads((tmp_path / f".fetch/{DATABASE}.receipt").read_text()) == {
        "url": f"{publisher.url}/{DATABASE_PATH}",
        "size": 10_000,
        "algorithm": "md5",
        "digest": digest,
        "etag": f'"{digest}"',
    }


@pytest.mark.parametrize("name", ["ccnews", "stackoverflow"])
def test_a_mirror_is_never_sent_the_hub_token(publisher, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", publisher.url)  # even if it is the user's hub
    fetch(name, tmp_path, mirror=publisher.url)
    assert set(publisher.logins) == {None}


def test_a_login_in_netrc_goes_to_the_mirror_and_not_to_a_host_that_it_redirects_to(publisher, tmp_path, monkeypatch):
    def redirect(request):
        mirror.logins.append(request.headers.get("Authorization"))
        request.reply(302, headers={"Location": publisher.url + request.path})

    (tmp_path / ".netrc").write_text("machine localhost login ann password secret\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC")
    with Publisher() as mirror:
        mirror.answer = redirect
        result = fetch("ccnews", tmp_path / "raw", mirror=f"http://localhost:{mirror.port}")
    assert result["checks"] == ["sha256"]
    assert set(mirror.logins) == {f"Basic {base64.b64encode(b'ann:secret').decode()}"}
    assert set(publisher.logins) == {None}


def refuse_connection(*_):
    raise ConnectionRefusedError


def redirect_to_itself(self, request):
    request.reply(302, headers={"Location": request.path})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((socket.socket, "connect", refuse_connection), "(ConnectError). Check the connection"),
        ((Publisher, "answer", redirect_to_itself), "redirects without end. Check the --mirror"),
        (("huggingface_hub.constants.HF_HUB_OFFLINE", True), "unset the `HF_HUB_OFFLINE`"),
    ],
)
def test_a_transport_error_exits_with_its_cause_and_a_remedy(publisher, tmp_path, capsys, monkeypatch, fault, message):
    with monkeypatch.context() as patch:
        patch.setattr(*fault)
        assert main(["fetch", "ccnews", "--out", str(tmp_path / "raw"), "--mirror", publisher.url]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "raw").exists()


def test_refusals_name_the_cause(publisher, tmp_path, monkeypatch):
    def refused(message, name="stackoverflow", out=tmp_path / "raw", **options):
        with pytest.raises(DataError, match=message):
            fetch(name, out, **{"mirror": publisher.url} | options)

    (tmp_path / "file").touch()
    refused("Choose one of: c4, stackoverflow, ccnews", name="books")
    refused("at least 1", files=0)
    refused("starts with https://", mirror="127.0.0.1")
    refused("its host or its port", mirror="http://127.0.0.1:port")
    refused("holds a login", mirror=publisher.url.replace("//", "//ann:secret@"))
    refused("is a file", out=tmp_path / "file")
    refused(r"c4-train\.00003-of-01024\.json\.gz answers with HTTP status 404", name="c4", files=4)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 9_999))
    refused("has room for")
    monkeypatch.setattr(
        publisher, "answer", lambda request: request.reply(200, b"Log in", {"Content-Type": "text/html"})
    )
    refused("answers with a page")
    assert not (tmp_path / "raw").exists()
