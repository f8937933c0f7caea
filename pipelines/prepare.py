"""`prepare`: raw text in, a dataset partitioned by user out."""

import dataclasses
import logging
from collections.abc import Sequence
from datetime import date
from typing import Any

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.manifest import Job
from pipelines.dataset.paths import PathLike, listed, locate
from pipelines.partitioning.exclusion import read_excluded, warn_of_unmatched
from pipelines.partitioning.job import list_inputs, run_job
from pipelines.partitioning.tally import Tally
from pipelines.records.settings import PUBLIC_HOLDOUT_SHARE, USER_HOLDOUT_SHARE, Settings, boundary
from pipelines.sources import open_source

_log = logging.getLogger("usertune.prepare")


def prepare(
    source: str,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    split_by: str | None = None,
    validation_share: float | None = None,
    test_share: float | None = None,
    validation_from: str | date | None = None,
    test_from: str | date | None = None,
    exclude_users: PathLike | None = None,
    max_bad_share: float = Settings.max_bad_share,
    max_examples_per_user: int = Settings.max_examples_per_user,
    max_bytes_per_user: int = Settings.max_bytes_per_user,
    shard_bytes: int = Settings.shard_bytes,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
    **source_options: Any,
) -> dict[str, Any]:
    """Partitions `inputs` (files, folders or globs) by user into the folder `out`, and describes it.

    The arguments are those of `usertune prepare`, the source's own among them, such as `user_field`.
    Bad input raises DataError, and leaves `out` as it was.
    """
    folder = locate(out)
    reader = open_source(source, listed(inputs), folder, source_options)
    if reader.unit is None and (exclude_users is not None or split_by == "example"):
        raise DataError("A public corpus has no users. Leave out --exclude-users and --split-by example.")
    if reader.unit == EXAMPLE_UNIT and exclude_users is not None:
        raise DataError("Example-level data has no users. Leave out --exclude-users, and remove the rows instead.")
    if reader.unit == EXAMPLE_UNIT and split_by == "example":
        raise DataError(
            "--split-by example divides each user's examples, and in example-level data each example is its own "
            "user. Use --split-by user."
        )
    if split_by is None and (validation_from or test_from):
        split_by = "date"
    if split_by == "date" and source == "task":
        raise DataError("The benchmark tasks have no dates. Keep their splits, or use --split-by user.")
    holdout = 0 if split_by == "date" else PUBLIC_HOLDOUT_SHARE if reader.unit is None else USER_HOLDOUT_SHARE
    settings = Settings(
        validation_share=holdout if validation_share is None else validation_share,
        test_share=holdout if test_share is None else test_share,
        max_bad_share=max_bad_share,
        max_examples_per_user=max_examples_per_user,
        max_bytes_per_user=max_bytes_per_user,
        shard_bytes=shard_bytes,
        split_by=split_by,
        validation_from=boundary("--validation-from", validation_from),
        test_from=boundary("--test-from", test_from),
    )
    if split_by == "date" and "date_field" in reader.options and not reader.options["date_field"] and source != "news":
        raise DataError("A split by date needs the examples' dates. Name their field with --date-field.")
    erasures = None if exclude_users is None else locate(exclude_users)
    requests = {} if erasures is None else read_excluded(erasures, reader)
    excluded = frozenset(user for users in requests.values() for user in users)
    reader.check()
    keeps_splits = reader.comes_split and split_by is None
    if keeps_splits and (validation_share is not None or test_share is not None):
        _log.warning("Warning: this data keeps its own splits, so the shares are not used. Add --split-by to use them.")
    # The list's path and nothing of its content: a hash of a few ids is undone by guessing.
    recorded = reader.options | dataclasses.asdict(settings) | {"exclude_users": erasures and str(erasures)}
    if keeps_splits:
        recorded |= {"validation_share": None, "test_share": None}

    def build(pipeline: Any, work: UPath) -> Any:
        from pipelines.partitioning.reading import ReadSource

        return pipeline | ReadSource(reader, settings, excluded, work)

    def when_done(tally: Tally) -> None:
        if erasures is not None:
            warn_of_unmatched(erasures, requests, tally.erased)
        if keeps_splits and "train" not in tally.shards:
            _log.warning("Warning: none of this data is in the split train. To divide it anew, add --split-by user.")

    return run_job(
        Job(source=source, settings=recorded, inputs=list_inputs(reader.files)),
        folder,
        settings,
        build,
        unit=reader.unit,
        not_covered=reader.not_covered,
        overwrite=overwrite,
        beam_options=beam_options,
        when_done=when_done,
    )
