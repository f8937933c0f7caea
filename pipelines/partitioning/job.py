"""Runs a Beam job that ends in a dataset: guards the folder, writes the shards, and publishes the manifest."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.example import FEATURES_FILE, features_json
from pipelines.dataset.manifest import SPLITS, InputFile, Job, Manifest, Shard
from pipelines.dataset.shard import store
from pipelines.dataset.storage import CONCURRENT_REQUESTS
from pipelines.partitioning.inspection import describe
from pipelines.partitioning.output import check_output, publish, work_folder
from pipelines.partitioning.tally import TALLY_FILE, Tally
from pipelines.records.record import NO_DATE, NO_LABEL, NO_REFERENCE
from pipelines.records.settings import Settings

if TYPE_CHECKING:
    import apache_beam as beam

_LONG_JOB_BYTES = 100 << 20
_COMPRESSED = (".gz", ".7z", ".lzma", ".bz2", ".parquet")
_log = logging.getLogger("usertune.prepare")


def list_inputs(files: Iterable[UPath]) -> tuple[InputFile, ...]:
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return tuple(pool.map(lambda file: InputFile(path=str(file), size=file.stat().st_size), files))


def unpacked_size(inputs: Iterable[InputFile]) -> int:
    """A rough guess, for sharing out the work."""
    return sum(file.size * (3 if file.path.lower().endswith(_COMPRESSED) else 1) for file in inputs)


def run_job(
    job: Job,
    out: UPath,
    settings: Settings,
    build: Callable[["beam.Pipeline", UPath], "beam.PCollection"],
    *,
    unit: str | None,
    not_covered: tuple[str, ...] = (),
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
    also_reads: Sequence[UPath] = (),
    effort: int = 1,
    when_done: Callable[[Tally], None] = lambda tally: None,
) -> dict[str, Any]:
    """`build(pipeline, work_folder)` gives what `partition.WriteShards` takes. Returns what `inspect` does.

    It may add a `Tally(error=...)` to fail the job with a message. `also_reads` names what the workers
    read besides the job's inputs, and `effort` is the work on a byte, counting a plain table's as 1.
    """
    job = Job.model_validate_json(job.model_dump_json())  # as a manifest will give it back
    check_output(out, job, overwrite)
    if (size := sum(file.size for file in job.inputs)) > _LONG_JOB_BYTES:
        _log.info("Reading %s MB of input", f"{size / 1e6:,.0f}")

    # Beam takes seconds to import, and a mistake found before this should not wait for it.
    from pipelines.partitioning import partition
    from pipelines.runners import runner

    read = [*(UPath(file.path) for file in job.inputs), *also_reads]
    pipeline = runner.make_pipeline(beam_options, out, read, effort * unpacked_size(job.inputs))
    with work_folder(out) as work:
        runner.run(pipeline, lambda: build(pipeline, work) | partition.WriteShards(settings, work, unit is None))
        work.fs.invalidate_cache()
        tally = Tally.model_validate_json((work / TALLY_FILE).read_bytes())
        if failure := tally.failure(settings.max_bad_share):
            raise DataError(failure)
        manifest = _manifest(job, tally, work, unit, not_covered)
        publish(out, work, manifest, overwrite)
    when_done(tally)
    return describe(out, manifest)


def _manifest(job: Job, tally: Tally, work: UPath, unit: str | None, not_covered: tuple[str, ...]) -> Manifest:
    dropped = dict(sorted(tally.dropped.items()))
    if tally.read != tally.kept + sum(dropped.values()):
        raise RuntimeError(f"The runner lost or repeated records: read {tally.read}, kept {tally.kept}, {dropped}")
    if not tally.kept:
        raise _nothing_kept(job, dropped, unit)
    splits = {split: _in_order(tally.shards.get(split, [])) for split in SPLITS}
    examples = sum(shard.examples for shards in splits.values() for shard in shards)
    in_every_example = [name for name, count in tally.features.items() if count == examples]
    return Manifest(
        unit=unit,
        not_covered=(*not_covered, *sorted(tally.not_covered)),
        features=store(work / FEATURES_FILE, [features_json(in_every_example)]),
        splits=splits,
        read=tally.read,
        kept=tally.kept,
        dropped=dropped,
        malformed=tuple(tally.malformed),
        capped=dict(sorted(tally.capped.items())),
        job=job,
    )


def _in_order(shards: list[Shard]) -> tuple[Shard, ...]:
    if not any(shard.examples for shard in shards):
        return ()
    return tuple(sorted(shards, key=lambda shard: (len(shard.index.name), shard.index.name)))


def _nothing_kept(job: Job, dropped: dict[str, int], unit: str | None) -> DataError:
    where = (job.inputs[0].path if job.inputs else "the input") + (" and the other inputs" if job.inputs[1:] else "")
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    missed = {NO_DATE: "a date (see --date-field)", NO_LABEL: "a label", NO_REFERENCE: "a reference"}
    needs = ["text", *(["an owner"] if unit not in (None, EXAMPLE_UNIT) else [])]
    needs += [need for reason, need in missed.items() if reason in dropped]
    return DataError(
        f"No usable rows in {where}: {f'dropped {reasons}' if reasons else 'there are no records'}. "
        f"Check that this is the right input, and that its rows have {' and '.join(needs)}."
    )
