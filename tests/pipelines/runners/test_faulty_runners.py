"""A runner that breaks Beam's rules must not leave a wrong dataset."""

import itertools

import pytest
from upath import UPath

from pipelines.dataset import DataError
from pipelines.partitioning import partition
from tests.pipelines.runners import jobs


@pytest.mark.parametrize("runner", ["DaskRunner", "dask", "apache_beam.runners.dask.dask_runner.DaskRunner"])
def test_the_dask_runner_is_refused_before_anything_is_written(tmp_path, runner):
    with pytest.raises(DataError, match=r"Dask runner.*could be wrong.*Leave out --runner"):
        jobs.run("table", UPath(tmp_path), [f"--runner={runner}"])
    assert not (tmp_path / "out").exists()


def test_nothing_is_published_if_the_workers_disagree_on_the_number_of_shards(tmp_path, monkeypatch):
    """Every record is still written once, so the counts of records cannot show this fault."""
    route, factors = partition._route_to_shards, itertools.count(1)

    def route_to_ever_more_shards(block, shard_counts):
        factor = next(factors)
        return route(block, {lane: factor * count for lane, count in shard_counts.items()})

    monkeypatch.setattr(partition, "_route_to_shards", route_to_ever_more_shards)
    with pytest.raises(RuntimeError, match="The runner lost or repeated shards"):
        jobs.run("table", UPath(tmp_path))
    assert not (tmp_path / "out").exists()
