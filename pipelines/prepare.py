"""`prepare`: turns raw text into a dataset that is partitioned by user."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any, TypeVar, cast

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.manifest import JobSpec, LedgerTie, read_manifest
from pipelines.dataset.paths import PathLike, as_path_list, locate
from pipelines.formats.typed.python_rows import PythonRows, TableInputs, paths_or_rows
from pipelines.partitioning.exclusion import read_excluded_users, warn_of_unmatched_lines
from pipelines.partitioning.job import list_inputs, run_job
from pipelines.partitioning.ledgers import earlier_releases, tie_for
from pipelines.partitioning.tally import Tally
from pipelines.records.record import Source
from pipelines.records.settings import PUBLIC_HOLDOUT_SHARE, USER_HOLDOUT_SHARE, Settings, parse_split_boundary
from pipelines.sources import open_source

_SOURCES_OF_ROWS = ("table", "news")
_SOURCES_OF_SHARDS = ("tfds", "grouper")  # These can read another dataset of ours.
_log = logging.getLogger("usertune.prepare")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _also_from_python_rows(prepare_files: _Function) -> _Function:
    """Lets `prepare` take a table in place of paths. The table is a file in memory for as long as the job runs."""

    @functools.wraps(prepare_files)
    def prepare_inputs(source: str, inputs: TableInputs, out: PathLike, **options: Any) -> Any:
        given = paths_or_rows(inputs)
        if not isinstance(given, PythonRows):
            return prepare_files(source, given, out, **options)
        if source not in _SOURCES_OF_ROWS:
            raise DataError(f"The source {source!r} reads files. For rows, choose {' or '.join(_SOURCES_OF_ROWS)}.")
        for option in ("encoding", "format"):
            if options.get(option) not in (None, "utf-8"):
                raise DataError(f"`{option}` applies to files, and these rows are given in Python. Leave it out.")
        with given.as_file() as file:
            return prepare_files(source, [file], out, **options)

    return cast(_Function, prepare_inputs)


@_also_from_python_rows
def prepare(
    source: str,
    inputs: TableInputs,
    out: PathLike,
    *,
    split_by: str | None = None,
    validation_share: float | None = None,
    test_share: float | None = None,
    validation_from: str | date | None = None,
    test_from: str | date | None = None,
    exclude_users: PathLike | None = None,
    ledger: PathLike | LedgerTie | None = None,
    max_bad_share: float = Settings.max_bad_share,
    max_examples_per_user: int = Settings.max_examples_per_user,
    max_bytes_per_user: int = Settings.max_bytes_per_user,
    shard_bytes: int = Settings.shard_bytes,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
    **source_options: Any,
) -> dict[str, Any]:
    """Partitions `inputs` (files, folders or globs) by user into the folder `out`, and describes it.

    In place of paths, `inputs` may be a pandas DataFrame, an Arrow table, a Hugging Face Dataset or a list of dicts.
    The arguments are those of `usertune prepare`, including the source's own options, such as `user_field`.
    Bad input raises DataError, and leaves `out` as it was.
    """
    folder = locate(out)
    reader = open_source(source, as_path_list(inputs), folder, source_options)
    privacy_unit = reader.unit
    _check_user_options(privacy_unit, split_by, excludes_users=exclude_users is not None)
    if split_by is None and (validation_from or test_from):
        split_by = "date"
    if split_by == "date" and source == "task":
        raise DataError("The benchmark tasks have no dates. Keep their splits, or use --split-by user.")
    default_share = _default_held_out_share(privacy_unit, split_by)
    settings = Settings(
        validation_share=default_share if validation_share is None else validation_share,
        test_share=default_share if test_share is None else test_share,
        max_bad_share=max_bad_share,
        max_examples_per_user=max_examples_per_user,
        max_bytes_per_user=max_bytes_per_user,
        shard_bytes=shard_bytes,
        split_by=split_by,
        validation_from=parse_split_boundary("--validation-from", validation_from),
        test_from=parse_split_boundary("--test-from", test_from),
    )
    lacks_date_field = "date_field" in reader.options and not reader.options["date_field"]
    if split_by == "date" and lacks_date_field and source != "news":
        raise DataError("A split by date needs the examples' dates. Name their field with --date-field.")

    exclusion_file = None if exclude_users is None else locate(exclude_users)
    excluded_by_line = {} if exclusion_file is None else read_excluded_users(exclusion_file, reader)
    excluded_users = frozenset(itertools.chain.from_iterable(excluded_by_line.values()))
    reader.check()
    keeps_splits = reader.comes_split and split_by is None
    if keeps_splits and (validation_share is not None or test_share is not None):
        _log.warning("Warning: this data keeps its own splits, so the shares are not used. Add --split-by to use them.")
    stored_settings = _settings_to_store(reader, settings, exclusion_file, keeps_splits)

    def build(pipeline: Any, work: UPath) -> Any:
        # This imports Beam, which takes seconds, so the checks above come first.
        from pipelines.partitioning.reading import ReadSource

        return pipeline | ReadSource(reader, settings, excluded_users, work)

    def warn_about_result(tally: Tally) -> None:
        if exclusion_file is not None:
            warn_of_unmatched_lines(exclusion_file, excluded_by_line, tally.erased)
        if keeps_splits and "train" not in tally.shards:
            _log.warning("Warning: none of this data is in the split train. To divide it anew, add --split-by user.")

    description = run_job(
        JobSpec(source=source, settings=stored_settings, inputs=list_inputs(reader.files)),
        folder,
        settings,
        build,
        privacy_unit=privacy_unit,
        not_covered=reader.not_covered,
        person_fields=reader.person_fields,
        ledger=tie_for(folder, ledger, privacy_unit is None, reader.files if source in _SOURCES_OF_SHARDS else ()),
        overwrite=overwrite,
        beam_options=beam_options,
        when_done=warn_about_result,
    )
    if exclusion_file is not None:
        description["earlier_releases"] = earlier_releases(folder, read_manifest(folder))
    return description


def _check_user_options(privacy_unit: str | None, split_by: str | None, *, excludes_users: bool) -> None:
    """Raises DataError if an option needs users, and the data is a public corpus or example-level."""
    if privacy_unit is None and (excludes_users or split_by == "example"):
        raise DataError("A public corpus has no users. Leave out --exclude-users and --split-by example.")
    if privacy_unit == EXAMPLE_UNIT and excludes_users:
        raise DataError("Example-level data has no users. Leave out --exclude-users, and remove the rows instead.")
    if privacy_unit == EXAMPLE_UNIT and split_by == "example":
        raise DataError(
            "--split-by example divides each user's examples, and in example-level data each example is its own "
            "user. Use --split-by user."
        )


def _default_held_out_share(privacy_unit: str | None, split_by: str | None) -> float:
    """Returns the share of the data that goes to validation, and to test, unless the caller sets it."""
    if split_by == "date":
        return 0
    return PUBLIC_HOLDOUT_SHARE if privacy_unit is None else USER_HOLDOUT_SHARE


def _settings_to_store(
    reader: Source, settings: Settings, exclusion_file: UPath | None, keeps_splits: bool
) -> dict[str, Any]:
    """Returns the settings for the manifest: the keyword arguments with which `prepare` makes the dataset again."""
    stored = reader.options | dataclasses.asdict(settings)
    # Only the path of the excluded users' list is stored. Even a hash of a few ids could be reversed by guessing.
    stored["exclude_users"] = None if exclusion_file is None else str(exclusion_file)
    if keeps_splits:
        stored |= {"validation_share": None, "test_share": None}
    return stored
