"""Runs a Beam job that ends in a dataset: checks the output folder, writes the shards, and publishes the manifest."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.bucket import describe_storage_failure
from pipelines.dataset.claim import claim_output
from pipelines.dataset.example import FEATURES_FILE, encode_schema
from pipelines.dataset.manifest import READERS_VERSION, SPLITS, InputFile, JobSpec, LedgerTie, Manifest, Shard
from pipelines.dataset.shard import shard_suffix, store_file
from pipelines.dataset.storage import CONCURRENT_REQUESTS
from pipelines.partitioning.inspection import describe_dataset
from pipelines.partitioning.ledgers import settle_tie, start_own_ledger
from pipelines.partitioning.output import check_output, publish, work_folder
from pipelines.partitioning.tally import TALLY_FILE, Tally
from pipelines.records.record import NO_DATE, NO_LABEL, NO_REFERENCE
from pipelines.records.settings import Settings

if TYPE_CHECKING:
    import apache_beam as beam

_LONG_JOB_BYTES = 100 << 20  # a job with more input than this logs how much it is about to read
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2", ".xz", ".lzma", ".7z", ".parquet")
_ASSUMED_COMPRESSION_RATIO = 3
# What the rows lacked, by the reason that they were dropped for.
_MISSING_BY_REASON = {NO_DATE: "a date (see --date-field)", NO_LABEL: "a label", NO_REFERENCE: "a reference"}
_log = logging.getLogger("usertune.prepare")


def list_inputs(files: Iterable[UPath]) -> tuple[InputFile, ...]:
    """Returns each file's path and size, as the manifest stores them."""
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return tuple(pool.map(lambda file: InputFile(path=str(file), size=file.stat().st_size), files))


def estimate_unpacked_size(inputs: Iterable[InputFile]) -> int:
    """Returns a rough guess at the inputs' bytes after decompression. It decides how the job runs, not its output."""
    total = 0
    for file in inputs:
        is_compressed = file.path.lower().endswith(_COMPRESSED_SUFFIXES)
        total += file.size * _ASSUMED_COMPRESSION_RATIO if is_compressed else file.size
    return total


def run_job(
    job: JobSpec,
    out: UPath,
    settings: Settings,
    build: Callable[["beam.Pipeline", UPath], "beam.PCollection"],
    *,
    privacy_unit: str | None,
    not_covered: tuple[str, ...] = (),
    person_fields: tuple[str, ...] = (),
    ledger: LedgerTie | None = None,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
    also_reads: Sequence[UPath] = (),
    other_bytes: int = 0,
    relative_cost: int = 1,
    when_done: Callable[[Tally], None] = lambda tally: None,
) -> dict[str, Any]:
    """Runs the job, publishes its dataset in `out`, and returns the same description as `inspect`.

    `build(pipeline, work_folder)` returns the blocks and tallies that `partition.WriteShards` takes. It may include a
    `Tally(error=...)` to fail the job with that message. `privacy_unit` is None for a public corpus. `also_reads` names
    what the workers read besides the job's inputs, and `other_bytes` is how much that adds to the shuffles.
    `relative_cost` is the work per byte of input, where a plain table counts as 1. `when_done` is called with the job's
    tally once the dataset is published.
    """
    # After a round trip through JSON, the job compares equal to the same job read from a manifest.
    job = JobSpec.model_validate_json(job.model_dump_json())
    check_output(out, job, overwrite)
    input_bytes = sum(file.size for file in job.inputs)
    if input_bytes > _LONG_JOB_BYTES:
        _log.info("Reading %s MB of input", f"{input_bytes / 1e6:,.0f}")

    # Beam takes seconds to import, so the checks above come first.
    from pipelines.partitioning import partition
    from pipelines.runners import runner, staging

    paths_read = [*(UPath(file.path) for file in job.inputs), *also_reads]
    unpacked_bytes = estimate_unpacked_size(job.inputs)
    pipeline = runner.make_pipeline(beam_options, out, paths_read, relative_cost * unpacked_bytes)
    # Rows that were given in memory never reach a disk.
    may_stage = isinstance(pipeline.runner, runner.FnApiRunner) and all(
        path.protocol != "memory" for path in paths_read
    )
    public = privacy_unit is None
    with work_folder(out) as work, claim_output(out) as confirm_claim:
        try:
            with staging.staged(work, unpacked_bytes + other_bytes) if may_stage else contextlib.nullcontext():
                runner.run(pipeline, lambda: build(pipeline, work) | partition.WriteShards(settings, work, public))
        except OSError as error:
            raise DataError(f"The job that writes {out} failed. {describe_storage_failure(error)}") from None
        work.fs.invalidate_cache()
        tally = Tally.model_validate_json((work / TALLY_FILE).read_bytes())
        if message := tally.failure_message(settings.max_bad_share):
            raise DataError(message)
        manifest = _make_manifest(job, tally, work, privacy_unit, not_covered)
        confirm_claim()
        tie = settle_tie(out, work, ledger, is_public=public)
        manifest = manifest.model_copy(update={"person_fields": person_fields, "ledger": tie})
        manifest = publish(out, work, manifest, overwrite)
    start_own_ledger(out, manifest)
    when_done(tally)
    return describe_dataset(out, manifest)


def _make_manifest(
    job: JobSpec, tally: Tally, work: UPath, privacy_unit: str | None, not_covered: tuple[str, ...]
) -> Manifest:
    """Checks the job's counts, writes features.json into `work`, and returns the manifest."""
    dropped = dict(sorted(tally.dropped.items()))
    if tally.read != tally.kept + sum(dropped.values()):
        raise RuntimeError(f"The runner lost or repeated records: read {tally.read}, kept {tally.kept}, {dropped}")
    if not tally.kept:
        raise _nothing_kept_error(job, dropped, privacy_unit)
    splits = {}
    example_count = 0
    for split in SPLITS:
        splits[split] = _sort_shards(tally.shards.get(split, []))
        example_count += sum(shard.examples for shard in splits[split])
    in_every_example = [name for name, count in tally.features.items() if count == example_count]
    return Manifest(
        unit=privacy_unit,
        not_covered=not_covered,
        features=store_file(work / FEATURES_FILE, [encode_schema(in_every_example)]),
        splits=splits,
        read=tally.read,
        kept=tally.kept,
        dropped=dropped,
        malformed=tuple(tally.malformed),
        capped=dict(sorted(tally.capped.items())),
        job=job,
        readers_version=READERS_VERSION,
        tool_calls=tally.tool_calls,
        examples_with_tools=tally.features["tools"],
        examples_with_documents=tally.features["documents"],
        contents=tally.contents.to_counts(),
    )


def _sort_shards(shards: list[Shard]) -> tuple[Shard, ...]:
    """Returns a split's shards in order of their numbers, or no shards if the split has no examples."""
    if not any(shard.examples for shard in shards):
        return ()
    # By length first, since a shard's number may outgrow its five digits.
    in_order = tuple(sorted(shards, key=lambda shard: (len(shard.index.name), shard.index.name)))
    _check_numbering(in_order)
    return in_order


def _check_numbering(shards: Sequence[Shard]) -> None:
    """Raises unless a split of N shards has each of the N once. Otherwise one user could be in two of them."""
    for number, shard in enumerate(shards):
        if not shard.index.name.endswith(f"-{shard_suffix(number, len(shards))}"):
            raise RuntimeError(
                f"The runner lost or repeated shards: a split has {len(shards)}, and one of them is {shard.index.name}"
            )


def _nothing_kept_error(job: JobSpec, dropped: dict[str, int], privacy_unit: str | None) -> DataError:
    """Returns the error for a job that kept no record. It says what was dropped, and what a row needs."""
    where = job.inputs[0].path if job.inputs else "the input"
    if len(job.inputs) > 1:
        where += " and the other inputs"
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    outcome = f"dropped {reasons}" if reasons else "there are no records"
    needs = ["text"]
    if privacy_unit not in (None, EXAMPLE_UNIT):
        needs.append("an owner")
    needs += [missing for reason, missing in _MISSING_BY_REASON.items() if reason in dropped]
    return DataError(
        f"No usable rows in {where}: {outcome}. "
        f"Check that this is the right input, and that its rows have {' and '.join(needs)}."
    )
