"""A local run, started as a user starts it, without the settings that keep Google's libraries quiet in other tests.

Those libraries are told that the cloud's metadata service is a server of this test, which notes who asks.
"""

import os
import subprocess
import sys

import pytest

from tests import loopback, miniature

# Exits with an error if TensorFlow was loaded: its file system calls out from C++, which the guard cannot see.
RUN = """
import sys
from usertune.cli import main

root = sys.argv[1]
for command in [
    f"prepare news news.parquet --out {root}/news -- {sys.argv[2]}",
    f"decontaminate c4.json.gz --against {root}/news --out {root}/c4",
    f"vocab {root}/c4 --size 300 --out {root}/vocabulary",
]:
    assert main(command.split()) == 0
assert not {"tensorflow", "tensorflow_datasets"} & sys.modules.keys()
"""
SCORE = """
import sys
from pipelines.dataset import Example, Message
from pipelines.dataset.writer import write_dataset
from pipelines.seqio_bridge.scoring import score

example = Example("-", messages=(Message("user", "a"), Message("assistant", "It is . Is it")))
write_dataset(sys.argv[1], {"test": {"ann": [example]}}, "person")
assert score(sys.argv[1], "test", "chat", {0: "It is . Is it"})["rougeLsum"] == 100
assert not sys.modules["tensorflow"].config.get_visible_devices("GPU")
"""


class MetadataService(loopback.Server):
    def __init__(self):
        super().__init__()
        self.asked = []

    def answer(self, request):
        self.asked.append(request.path)
        request.reply(404)


@pytest.fixture
def metadata_requests(store, tmp_path):
    def run(*arguments):
        with MetadataService() as service, loopback.children_only_own_servers(tmp_path / "guard"):
            quiet = {"NO_GCE_CHECK", "GCSFS_NO_TELEMETRY", "DO_NOT_TRACK"}
            environment = {name: value for name, value in os.environ.items() if name not in quiet}
            environment |= {
                f"GCE_METADATA_{name}": f"{loopback.HOST}:{service.port}" for name in ("HOST", "ROOT", "IP")
            }
            done = subprocess.run(
                [sys.executable, "-c", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
        assert done.returncode == 0, done.stderr
        return service.asked

    (tmp_path / "news.parquet").write_bytes(miniature.cc_news(miniature.ARTICLES))
    (tmp_path / "c4.json.gz").write_bytes(miniature.c4(miniature.CLEAN_PAGES))
    return run


def test_a_library_that_asks_is_noticed(metadata_requests):
    assert metadata_requests(
        "import google.auth.compute_engine._metadata as m, google.auth.transport.requests as r; m.ping(r.Request())"
    )


def test_a_run_on_a_disk_asks_nobody(metadata_requests):
    assert metadata_requests(RUN, "data", "--direct_num_workers=2") == []


def test_a_run_in_a_bucket_asks_only_the_bucket(metadata_requests):
    assert metadata_requests(RUN, "gs://bucket/data", "--direct_num_workers=1") == []


@pytest.mark.slow
def test_scoring_asks_only_the_bucket(metadata_requests):
    assert metadata_requests(SCORE, "gs://bucket/chats") == []
