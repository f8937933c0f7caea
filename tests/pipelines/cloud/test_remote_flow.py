"""Every command from download to rebuild, in a bucket, against the same commands on a disk."""

import json

import pytest
from upath import UPath

from tests import loopback, miniature
from usertune.cli import main


@pytest.fixture
def flow(publisher, capsys):
    miniature.publish(publisher)

    def usertune(*arguments):
        status = main([*map(str, arguments[:1]), "--json", *map(str, arguments[1:])])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    def run(root, *beam_options):
        """The bytes of everything that holds no path."""
        for name in ("stackoverflow", "ccnews", "c4"):
            usertune("fetch", name, "--out", root / "raw" / name, "--mirror", publisher.url, "--files", 2)
        job = ["--shard-bytes", 30_000, "--", *beam_options]
        filters = ["--against", root / "so", "--against", root / "news", "--exclude-domain", "stackoverflow.com"]
        made = {
            "so": usertune("prepare", "tff", root / "raw/stackoverflow", "--out", root / "so", *job),
            "news": usertune("prepare", "news", root / "raw/ccnews", "--out", root / "news", *job),
            "c4": usertune("decontaminate", root / "raw/c4", *filters, "--out", root / "c4", *job),
        }
        assert [result["examples"] for result in made.values()] == [100, 80, 301]
        assert usertune("vocab", root / "c4", "--size", 500, "--out", root / "vocab")["size"] == 500
        for name, result in made.items():
            assert usertune("inspect", root / name).items() <= result.items()
            assert usertune("rebuild", root / name, "--", *beam_options)["fingerprint"] == result["fingerprint"]
        root.fs.invalidate_cache()
        files = {path.removeprefix(root.path): root.fs.cat_file(path) for path in root.fs.find(root.path)}
        ledgers = {"so.ledger", "news.ledger"}
        assert {name.split("/")[1] for name in files} == {"raw", "so", "news", "c4", "c4.private", "vocab", *ledgers}
        files = {name: data for name, data in files.items() if name.split("/")[1] not in ledgers}
        assert not [name for name in files if "/." in name and not name.endswith(".receipt")]
        return {name: data for name, data in files.items() if "manifest" not in name and ".private" not in name}

    return run


def test_a_bucket_gets_the_bytes_that_a_disk_does(flow, store, tmp_path):
    assert flow(UPath("gs://bucket/some folder")) == flow(UPath(tmp_path))


@pytest.mark.slow
def test_so_it_does_from_several_processes(flow, store, tmp_path):
    with loopback.children_only_own_servers(tmp_path / "guard"):
        remote = flow(UPath("gs://bucket/flow"), "--direct_num_workers=2", "--direct_running_mode=multi_processing")
    assert remote == flow(UPath(tmp_path / "disk"))
