"""The `preset` command: builds one of the three datasets of Charles et al. (2024), and compares the counts."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.manifest import MANIFEST_FILE, JobSpec, Manifest, read_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import check_sizes
from pipelines.decontamination import decontaminate
from pipelines.decontamination.matching import BAND_BYTES
from pipelines.decontamination.removals import read_against_fingerprints
from pipelines.fetching.download import Download, format_bytes
from pipelines.fetching.publications import file_name, find_publication
from pipelines.partitioning.inspection import describe_dataset
from pipelines.partitioning.output import check_output
from pipelines.prepare import prepare

_PAPER = "the paper"
_PUBLISHER = "the publisher"
_REPEATS = "a user's repeated sentences count once here"
# A local run's disk holds the download, the text on its way through a shuffle, and the dataset.
_DISK_PER_DOWNLOADED_BYTE = 3
_log = logging.getLogger("usertune.preset")


@dataclasses.dataclass(frozen=True)
class PublishedCount:
    """A count that the paper or the publisher gives for a dataset, and why ours may be lower."""

    name: str  # a field of `inspect`, such as "users", or a split's field, such as "train users"
    value: int
    according_to: str
    why_fewer: str = ""


@dataclasses.dataclass(frozen=True)
class Preset:
    """How to build one dataset from its downloaded files, and the counts to compare it with."""

    source: str
    settings: Mapping[str, Any]
    published_counts: tuple[PublishedCount, ...]
    against: tuple[str, ...] = ()  # the presets whose text is filtered out of this one


PRESETS = {
    "stackoverflow": Preset(
        "tff",
        {},
        (
            PublishedCount("read", 168_895_995, _PUBLISHER),
            PublishedCount("train users", 342_477, _PAPER),
            PublishedCount("train examples", 135_818_730, _PAPER, _REPEATS),
            PublishedCount("validation users", 38_758, _PUBLISHER),
            PublishedCount("validation examples", 16_491_230, _PUBLISHER, _REPEATS),
            PublishedCount("test users", 204_088, _PUBLISHER),
            PublishedCount("test examples", 16_586_035, _PUBLISHER, _REPEATS),
        ),
    ),
    "ccnews": Preset(
        "news",
        {"split_by": "example"},
        (
            PublishedCount("read", 708_241, _PUBLISHER),
            PublishedCount("examples", 708_241, _PAPER, "a domain's repeated articles count once here"),
            PublishedCount("users", 8_759, _PAPER, "all the hosts under one registered domain are one user here"),
        ),
    ),
    "c4": Preset(
        "decontaminate",
        {"exclude_domains": ["stackoverflow.com"]},
        (PublishedCount("read", 364_868_892, _PUBLISHER),),
        against=("stackoverflow", "ccnews"),
    ),
}


def preset(
    name: str,
    data: PathLike = "data",
    *,
    files: int | None = None,
    mirror: str | None = None,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
) -> dict[str, Any]:
    """Downloads a dataset into `data`/raw/`name` and builds `data`/`name`, unless it is built already.

    Returns what `inspect` does, with `built` (whether this call built it) and the `comparison` of its counts with the
    published ones. "c4" is filtered against "stackoverflow" and "ccnews", so build those first.
    """
    publication = find_publication(name)
    root = locate(data)
    recipe = PRESETS[name]
    out = root / name
    file_names = [file_name(url) for url in publication.urls(mirror, files)]
    against = [_read_prerequisite(other, root) for other in recipe.against]
    existing = None if overwrite else _read_if_built(out)
    if existing:
        _check_built_alike(existing, recipe, file_names, {other.fingerprint for other in against}, out)
        _log.info("%s is built already", out)
        result = describe_dataset(out, existing)
    else:
        raw = root / "raw" / name
        against_examples = sum(_count_examples(other) for other in against)
        _fetch_if_buildable(name, raw, out, files, mirror, against_examples, beam_options)
        result = _build(recipe, [raw / file for file in file_names], out, overwrite, beam_options)
    sample_note = ""
    if len(file_names) < len(publication.paths):
        sample_note = f"only {len(file_names):,} of {len(publication.paths):,} files were taken"
    comparison = [_compare(count, result, sample_note) for count in recipe.published_counts]
    return result | {"built": not existing, "comparison": comparison}


def _read_if_built(folder: UPath) -> Manifest | None:
    """Returns the manifest of the dataset in `folder`, or None if there is none. Refuses a damaged dataset."""
    folder.fs.invalidate_cache()
    if not (folder / MANIFEST_FILE).exists():
        return None
    manifest = read_manifest(folder)
    check_sizes(folder, manifest.files)
    return manifest


def _read_prerequisite(name: str, root: UPath) -> Manifest:
    """Returns the manifest of a dataset that C4 is filtered against."""
    if manifest := _read_if_built(root / name):
        return manifest
    raise DataError(
        f"C4 is filtered against {root / name}, which is not built yet. Run `usertune preset {name}` first."
    )


def _count_examples(manifest: Manifest) -> int:
    return sum(shard.examples for shard in manifest.shards)


def _check_built_alike(
    existing: Manifest, recipe: Preset, file_names: list[str], against_fingerprints: set[str], out: UPath
) -> None:
    """Refuses an existing dataset that was not built the way this call would build it."""
    job = existing.job
    if job.source != recipe.source or any(job.settings.get(key) != value for key, value in recipe.settings.items()):
        difference = "with other settings"
    elif sorted(os.path.basename(file.path) for file in job.inputs) != file_names:
        difference = f"from other files ({len(job.inputs):,} of them, not these {len(file_names):,})"
    # `filtered_against` is None if the private record of removals has been deleted, and then nobody can tell.
    elif against_fingerprints and read_against_fingerprints(out) not in (against_fingerprints, None):
        difference = f"against other versions of {' and '.join(recipe.against)}"
    else:
        return
    raise DataError(
        f"{out} was built {difference}. Pass --overwrite (for make, OVERWRITE=1), or choose another folder."
    )


def _fetch_if_buildable(
    name: str,
    raw: UPath,
    out: UPath,
    files: int | None,
    mirror: str | None,
    against_examples: int,
    beam_options: Sequence[str],
) -> None:
    """Downloads into `raw`. That may take hours, so it first checks the output folder, Beam's options and the disk."""
    from pipelines.runners import runner, staging

    check_output(out, JobSpec(source=name), overwrite=True)  # the caller has dealt with any dataset that is there
    pipeline = runner.make_pipeline(beam_options, out, [raw])
    download = Download(name, raw, files, mirror)
    if isinstance(pipeline.runner, runner.FnApiRunner):
        _check_disk(name, download, against_examples, staging.free_disk(out))
    download.complete()


def _check_disk(name: str, download: Download, against_examples: int, free: int) -> None:
    """Refuses a local run whose shuffles cannot fit in the `free` bytes of its disk.

    They hold the downloaded text, and the MinHash keys of the `against_examples` that it is filtered against.
    """
    key_bytes = BAND_BYTES * against_examples
    text_bytes = _DISK_PER_DOWNLOADED_BYTE * download.total_bytes
    if key_bytes + text_bytes <= free:
        return
    needed = f"{format_bytes(key_bytes + text_bytes)} or more"
    if key_bytes:
        examples = f"the {against_examples:,} examples that it is filtered against"
        needed += f" ({format_bytes(key_bytes)} of it for {examples})"
    remedy = "Use a larger disk or Dataflow"
    one_file_would_fit = key_bytes + text_bytes // len(download.statuses) <= free
    if one_file_would_fit:
        remedy += ", or take fewer files with --files (for make, FILES=N)"
    raise DataError(f"A local run of {name} needs about {needed}, against {format_bytes(free)} of free disk. {remedy}.")


def _build(
    recipe: Preset, inputs: list[UPath], out: UPath, overwrite: bool, beam_options: Sequence[str]
) -> dict[str, Any]:
    options = {**recipe.settings, "overwrite": overwrite, "beam_options": beam_options}
    if recipe.against:
        return decontaminate(inputs, out, against=[out.parent / other for other in recipe.against], **options)
    return prepare(recipe.source, inputs, out, **options)


def _compare(published: PublishedCount, result: dict[str, Any], sample_note: str) -> dict[str, Any]:
    """Returns one row of the comparison. If only some files were taken, `sample_note` explains a lower count."""
    split, _, field = published.name.rpartition(" ")
    counts = result["splits"][split] if split else result
    note = ""
    if counts[field] < published.value:
        note = sample_note or published.why_fewer
    return {
        "count": published.name,
        "here": counts[field],
        "expected": published.value,
        "according_to": published.according_to,
        "note": note,
    }
