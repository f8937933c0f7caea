import pytest
from upath import UPath

from pipelines.dataset.shard import hash_user
from pipelines.records.record import Fragment
from pipelines.sources import open_source


@pytest.fixture
def joined(tmp_path):
    """What a table gives without Beam, with any rows that are turns joined into their conversations."""

    def results(*inputs, erased=(), **options):
        source = open_source("table", inputs, UPath(tmp_path / "out"), options)
        parts = [piece for part in source.parts() for piece in source.unpack(part, UPath(tmp_path / "scratch"))]
        read = [result for part in parts for result in source.read(part)]
        turns = [result.value for result in read if isinstance(result, Fragment)]
        whole = [result for result in read if not isinstance(result, Fragment)]
        return [*whole, *source.join(turns, set(map(hash_user, erased)))] if turns else whole

    return results
