"""`rebuild`: runs the job that a manifest describes, and compares the result with that manifest."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.manifest import Job, Manifest, read_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import check_files, is_local
from pipelines.partitioning.output import work_folder
from pipelines.prepare import prepare
from pipelines.sources import SOURCES

_DECONTAMINATE = "decontaminate"

_Move = tuple[str, str]


def rebuild(
    dataset: PathLike,
    out: PathLike | None = None,
    *,
    moved: str | Sequence[str] = (),
    beam_options: Sequence[str] = (),
) -> dict[str, Any]:
    """Makes `dataset` again from its inputs, and describes it. Raises DataError unless the bytes are the same.

    The new copy is kept in `out`, or else deleted. Each of `moved`, "OLD=NEW", says that what the manifest
    places under OLD now lies under NEW.
    """
    folder = locate(dataset)
    original = read_manifest(folder)
    if original.job.source not in (*SOURCES, _DECONTAMINATE):
        raise DataError(f"{folder} was not made by `prepare` or `decontaminate`, so there is no job to run again.")
    moves = [_parse_move(move) for move in ([moved] if isinstance(moved, str) else moved)]
    with _scratch(folder) if out is None else contextlib.nullcontext(locate(out)) as target:
        result = _run(original.job, moves, target, beam_options)
        rebuilt = read_manifest(target)
    if rebuilt.fingerprint != original.fingerprint:
        kept = "Pass --out to keep it" if out is None else f"It is in {target}"
        raise DataError(f"The rebuilt dataset differs from {folder}: {_differences(original, rebuilt)}. {kept}.")
    # A manifest may be passed on without its data.
    if any((folder / file.name).exists() for shard in original.shards[:2] for file in (shard.records, shard.index)):
        check_files(folder, original.files)
    return result | {"path": str(folder if out is None else target), "identical": True}


def _parse_move(move: str) -> _Move:
    # A path may hold an equals sign, as in day=1/, but the old one is absolute and the new one comes last.
    old, _, new = move.partition("=/") if "=/" in move else move.rpartition("=")
    if not old or not (new or "=/" in move):
        raise DataError(f"--moved is {move!r}. Write it as OLD=NEW, as in --moved /mnt/exports=gs://bucket/exports.")
    return str(locate(old)).rstrip("/"), str(locate(f"/{new}" if "=/" in move else new)).rstrip("/")


def _relocated(value: Any, moves: Sequence[_Move]) -> Any:
    """Settings hold paths too, such as the list of excluded users."""
    if isinstance(value, list):
        return [_relocated(item, moves) for item in value]
    for old, new in sorted(moves, reverse=True) if isinstance(value, str) else ():  # the deepest first
        if value == old or value.startswith(f"{old}/"):
            return new + value.removeprefix(old)
    return value


@contextlib.contextmanager
def _scratch(folder: UPath) -> Iterator[UPath]:
    """Remote workers cannot reach this machine's disk, so a remote dataset is rebuilt beside itself."""
    with tempfile.TemporaryDirectory() if is_local(folder) else work_folder(folder.parent) as scratch:
        yield UPath(scratch) / "dataset"


def _run(job: Job, moves: Sequence[_Move], out: UPath, beam_options: Sequence[str]) -> dict[str, Any]:
    inputs = [locate(_relocated(file.path, moves)) for file in job.inputs]
    if absent := next((file for file in inputs if not file.exists()), None):
        raise DataError(f"The input {absent} is not there. If the inputs lie elsewhere, say where: --moved OLD=NEW.")
    settings = {name: _relocated(value, moves) for name, value in job.settings.items()}
    if job.source != _DECONTAMINATE:
        return prepare(job.source, inputs, out, beam_options=beam_options, **settings)
    from pipelines.decontamination import decontaminate

    result = decontaminate(inputs, out, beam_options=beam_options, **settings)
    return {name: value for name, value in result.items() if name != "record"}


def _differences(original: Manifest, rebuilt: Manifest) -> str:
    def facts(manifest: Manifest) -> dict[str, int]:
        dropped = {f"dropped as {reason}": count for reason, count in manifest.dropped.items()}
        size = sum(file.size for file in manifest.job.inputs)
        return {"bytes of input": size, "records read": manifest.read, "kept": manifest.kept} | dropped

    old, new = facts(original), facts(rebuilt)
    counts = [(name, new.get(name, 0), old.get(name, 0)) for name in old | new]
    changes = "; ".join(f"{now:,} {name} instead of {before:,}" for name, now, before in counts if now != before)
    return changes or "the counts agree, so an input was edited, or another version of usertune or a library read it"
