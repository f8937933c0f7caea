"""`rebuild`: runs the job that a manifest describes, and compares the result with that manifest."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.disclosures import is_same_dataset, kept_quotes_as_text, may_lack_tool_calls
from pipelines.dataset.ledger.ties import describe_ledger_place
from pipelines.dataset.manifest import (
    READERS_KEEP_ROWS_APART,
    READERS_KNOW_MORE_EXPORTS,
    InputFile,
    JobSpec,
    Manifest,
    read_manifest,
)
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import check_files, is_local
from pipelines.formats.delimited.tsv_quotes import QUOTES_ARE_TEXT
from pipelines.formats.inputs import resolve_input
from pipelines.formats.typed.python_rows import was_given_in_python
from pipelines.partitioning.job import list_inputs
from pipelines.partitioning.output import OVERWRITE_REMEDY, work_folder
from pipelines.prepare import prepare
from pipelines.sources import SOURCES

_DECONTAMINATE = "decontaminate"  # the `source` in the manifest of a filtered corpus
_EARLIER_READERS_NOTE = (
    "An earlier version of usertune made this dataset, and may have guessed where this one asks. Give any such option "
    "to `prepare`, with the settings in the manifest, and compare the fingerprints."
)
# How the readers' messages put the questions that version 1 answered by a guess.
_ABOUT_A_GUESS = re.compile(r"--tsv-quotes|--date-order|layout|--messages-field \S+ in place")
_ABOUT_SPEAKERS = "several unknown speakers"
_SPEAKERS_NOTE = (
    "The reader has been corrected since this dataset was made: it took such turns for one user's, and none for the "
    "assistant's. The dataset still opens and trains, but no option rebuilds it. Add those options to the `prepare` "
    "command that made it, with another --out or with --overwrite. The new dataset has another fingerprint."
)
_UNKNOWN_CAUSE = "the counts agree, so an input was edited, or another version of usertune or a library read it"
_ABOUT_TOOLS = re.compile(r"\btool(?: call| definition|'s)")  # as the readers' messages put it
_TOOL_CALLS_NOTE = (
    "The reader has been corrected since this dataset was made: it left out tool calls and definitions, and now keeps "
    "them. Run `prepare` again to train on them."
)
# What each source's reader does differently from READERS_KNOW_MORE_EXPORTS on.
_CORRECTIONS = {
    "email": "removes more quoted and forwarded text, leaves out deleted mail and spam, and knows more character sets",
    "stackexchange": "keeps posts that hold control characters, and reads exports with repeated columns",
    "table": "reads more kinds of turns, roles and fields, and refuses rows that it lost or gave to the wrong user",
}

_PathMove = tuple[str, str]  # an old path and the new one


def rebuild(
    dataset: PathLike,
    out: PathLike | None = None,
    *,
    moved: str | Sequence[str] = (),
    beam_options: Sequence[str] = (),
) -> dict[str, Any]:
    """Makes `dataset` again from its inputs, and describes it. Raises DataError unless the bytes are the same.

    The new copy is kept in `out`, or deleted if there is no `out`. Each of `moved`, "OLD=NEW", says that the files
    which the manifest places under OLD are now under NEW.
    """
    folder = locate(dataset)
    original = read_manifest(folder)
    if original.job.source not in (*SOURCES, _DECONTAMINATE):
        raise DataError(f"{folder} was not made by `prepare` or `decontaminate`, so there is no job to run again.")
    if isinstance(moved, str):
        moved = [moved]
    moves = [_parse_move(move) for move in moved]

    inputs = _find_inputs(original.job, moves)

    destination = _temporary_output(folder) if out is None else contextlib.nullcontext(locate(out))
    with destination as rebuilt_folder:
        try:
            description = _run_job_again(_job_to_repeat(original), inputs, moves, rebuilt_folder, beam_options)
        except DataError as error:
            if OVERWRITE_REMEDY in str(error):  # `rebuild` has no such flag
                raise DataError(str(error).replace(OVERWRITE_REMEDY, "Choose another --out.")) from None
            if note := _explain_refusal(original, inputs, str(error)):
                raise DataError(f"{error} {note}") from None
            raise
        rebuilt = read_manifest(rebuilt_folder)
    if not is_same_dataset(rebuilt, original):
        where = "Pass --out to keep it" if out is None else f"It is in {rebuilt_folder}"
        raise DataError(f"The rebuilt dataset differs from {folder}: {_explain(original, rebuilt)} {where}.")
    # A manifest may be passed on without its data, and then there are no files to check.
    if _has_shard_files(folder, original):
        check_files(folder, original.files)
    if out is None:
        description |= {
            "path": str(folder),
            "ledger": describe_ledger_place(folder, original),
            "not_covered": list(original.not_covered),
            "fingerprint": original.fingerprint,
        }
    return description | {"identical": True}


def _job_to_repeat(manifest: Manifest) -> JobSpec:
    """Returns the manifest's job, with its ledger, and the reading of TSV quotes that version 1 chose unasked."""
    job = manifest.job
    if manifest.ledger:  # The copy holds the same people.
        job = job.model_copy(update={"settings": job.settings | {"ledger": manifest.ledger}})
    if job.source in ("table", "stackexchange") and kept_quotes_as_text(manifest):
        return job.model_copy(update={"settings": job.settings | {"tsv_quotes": QUOTES_ARE_TEXT}})
    return job


def _has_shard_files(folder: UPath, manifest: Manifest) -> bool:
    """Returns whether the folder holds any file of the dataset's first two shards."""
    return any(
        (folder / shard.records.name).exists() or (folder / shard.index.name).exists() for shard in manifest.shards[:2]
    )


def _parse_move(move: str) -> _PathMove:
    """Returns the two paths of "OLD=NEW", absolute and without a final slash."""
    # A path may hold an equals sign, as in day=1/. If NEW is absolute, "=/" shows where it starts. Otherwise it is
    # taken to start after the last equals sign.
    if "=/" in move:
        old, _, rest = move.partition("=/")
        new = f"/{rest}"
    else:
        old, _, new = move.rpartition("=")
    if not old or not new:
        raise DataError(f"--moved is {move!r}. Write it as OLD=NEW, as in --moved /mnt/exports=gs://bucket/exports.")
    return str(locate(old)).rstrip("/"), str(locate(new)).rstrip("/")


def _apply_moves(value: Any, moves: Sequence[_PathMove]) -> Any:
    """Returns a path, or a list of paths, as it is after the moves. Any other value is returned unchanged."""
    if isinstance(value, list):
        return [_apply_moves(item, moves) for item in value]
    if not isinstance(value, str):
        return value
    for old, new in sorted(moves, reverse=True):  # the deepest folder first
        if value == old or value.startswith(f"{old}/"):
            return new + value.removeprefix(old)
    return value


@contextlib.contextmanager
def _temporary_output(folder: UPath) -> Iterator[UPath]:
    """Yields a place to rebuild the dataset in `folder`, and deletes it on exit.

    Remote workers cannot reach this machine's disk, so a remote dataset is rebuilt beside itself.
    """
    temporary_folder = tempfile.TemporaryDirectory() if is_local(folder) else work_folder(folder.parent)
    with temporary_folder as parent:
        yield UPath(parent) / "dataset"


def _find_inputs(job: JobSpec, moves: Sequence[_PathMove]) -> list[UPath]:
    """Returns the job's inputs as they are after the moves. Raises DataError if one is not there."""
    if any(was_given_in_python(file.path) for file in job.inputs):
        raise DataError(
            "This dataset was made from rows that were given in Python, and no file holds them. To check it, call "
            "`prepare` again with the same rows, options and `out`: that raises unless the bytes are the same."
        )
    inputs = [resolve_input(_apply_moves(file.path, moves)) for file in job.inputs]
    for file in inputs:
        if not file.exists():
            raise DataError(f"The input {file} is not there. If the inputs lie elsewhere, say where: --moved OLD=NEW.")
    return inputs


def _run_job_again(
    job: JobSpec, inputs: Sequence[UPath], moves: Sequence[_PathMove], out: UPath, beam_options: Sequence[str]
) -> dict[str, Any]:
    """Runs `prepare` or `decontaminate` with the job's settings, and returns the result's description."""
    # Settings hold paths too, such as that of the list of excluded users.
    settings = {name: _apply_moves(value, moves) for name, value in job.settings.items()}
    if job.source != _DECONTAMINATE:
        return prepare(job.source, inputs, out, beam_options=beam_options, **settings)
    from pipelines.decontamination import decontaminate

    description = decontaminate(inputs, out, beam_options=beam_options, **settings)
    return {name: value for name, value in description.items() if name != "record"}


def _explain_refusal(original: Manifest, inputs: Sequence[UPath], message: str) -> str | None:
    """Returns why today's reader refuses the inputs that an earlier one took, or None if the reader is not why."""
    if may_lack_tool_calls(original) and _ABOUT_TOOLS.search(message):
        return _TOOL_CALLS_NOTE
    if original.readers_version < READERS_KNOW_MORE_EXPORTS and _ABOUT_SPEAKERS in message:
        return _SPEAKERS_NOTE
    if original.readers_version < READERS_KEEP_ROWS_APART and _ABOUT_A_GUESS.search(message):
        return _EARLIER_READERS_NOTE
    if any(str(file) in message for file in inputs):
        return _corrected_reader_note(original, list_inputs(inputs))
    return None


def _corrected_reader_note(original: Manifest, inputs: Sequence[InputFile]) -> str | None:
    """Returns how the dataset's reader has been corrected since, or None if it has not or the inputs have changed."""
    correction = _CORRECTIONS.get(original.job.source)
    has_same_sizes = sorted(file.size for file in inputs) == sorted(file.size for file in original.job.inputs)
    if original.readers_version >= READERS_KNOW_MORE_EXPORTS or not correction or not has_same_sizes:
        return None
    return (
        "The inputs have the same sizes as before. Unless one was edited, the cause is that the reader has been "
        f"corrected since this dataset was made: it now {correction}. Run `prepare` again to train on what it reads."
    )


def _explain(original: Manifest, rebuilt: Manifest) -> str:
    """Returns what differs, and the cause if it is known to be the reader."""
    differences = _describe_differences(original, rebuilt)
    drops_bad_calls = any(_ABOUT_TOOLS.search(record.problem) for record in rebuilt.malformed)
    has_gained_tool_use = rebuilt.has_tool_use and not original.has_tool_use
    if may_lack_tool_calls(original) and (has_gained_tool_use or drops_bad_calls):
        return f"{differences or _UNKNOWN_CAUSE}. {_TOOL_CALLS_NOTE}"
    if note := _corrected_reader_note(original, rebuilt.job.inputs):
        return f"{differences or 'the counts agree, but the examples do not'}. {note}"
    return f"{differences or _UNKNOWN_CAUSE}."


def _describe_differences(original: Manifest, rebuilt: Manifest) -> str:
    """Returns a phrase that lists the counts which differ. It is empty if none does."""
    old_counts = _list_counts(original)
    new_counts = _list_counts(rebuilt)
    changes = []
    for name in old_counts | new_counts:
        old = old_counts.get(name, 0)
        new = new_counts.get(name, 0)
        if new != old:
            changes.append(f"{new:,} {name} instead of {old:,}")
    return "; ".join(changes)


def _list_counts(manifest: Manifest) -> dict[str, int]:
    """Returns the manifest's counts, each under the words that a message uses for it."""
    input_bytes = sum(file.size for file in manifest.job.inputs)
    dropped = {f"dropped as {reason}": count for reason, count in manifest.dropped.items()}
    tool_use = {"tool calls": manifest.tool_calls, "examples with tool definitions": manifest.examples_with_tools}
    return {"bytes of input": input_bytes, "records read": manifest.read, "kept": manifest.kept} | dropped | tool_use
