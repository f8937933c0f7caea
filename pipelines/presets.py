"""`preset`: builds one of the three datasets of Charles et al. (2024), and compares its counts with theirs."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.manifest import MANIFEST_FILE, Job, Manifest, read_manifest
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import check_sizes
from pipelines.decontamination import decontaminate
from pipelines.decontamination.matching import BAND_BYTES
from pipelines.decontamination.removals import filtered_against
from pipelines.fetching.download import Download, amount
from pipelines.fetching.origin import file_name
from pipelines.fetching.publications import find_publication
from pipelines.partitioning.inspection import describe
from pipelines.partitioning.output import check_output
from pipelines.prepare import prepare

_PAPER, _PUBLISHER = "the paper", "the publisher"
_REPEATS = "a user's repeated sentences count once here"
_MEMORY_PER_BYTE = 3  # of a download: a local run keeps two shuffles or more, and the shard that it writes
_log = logging.getLogger("usertune.preset")


@dataclasses.dataclass(frozen=True)
class Expected:
    count: str  # a field of `inspect`, after a split's name if it is that split's
    value: int
    according_to: str
    why_fewer: str = ""


@dataclasses.dataclass(frozen=True)
class Preset:
    source: str
    settings: Mapping[str, Any]
    expected: tuple[Expected, ...]
    against: tuple[str, ...] = ()


PRESETS = {
    "stackoverflow": Preset(
        "tff",
        {},
        (
            Expected("read", 168_895_995, _PUBLISHER),
            Expected("train users", 342_477, _PAPER),
            Expected("train examples", 135_818_730, _PAPER, _REPEATS),
            Expected("validation users", 38_758, _PUBLISHER),
            Expected("validation examples", 16_491_230, _PUBLISHER, _REPEATS),
            Expected("test users", 204_088, _PUBLISHER),
            Expected("test examples", 16_586_035, _PUBLISHER, _REPEATS),
        ),
    ),
    "ccnews": Preset(
        "news",
        {"split_by": "example"},
        (
            Expected("read", 708_241, _PUBLISHER),
            Expected("examples", 708_241, _PAPER, "a domain's repeated articles count once here"),
            Expected("users", 8_759, _PAPER, "all the hosts under one registered domain are one user here"),
        ),
    ),
    "c4": Preset(
        "decontaminate",
        {"exclude_domains": ["stackoverflow.com"]},
        (Expected("read", 364_868_892, _PUBLISHER),),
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
    """Fetches into `data`/raw/`name` and builds `data`/`name`, unless that is done. "c4" needs the other two.

    Returns what `inspect` does, with `built` and the `comparison` of counts.
    """
    publication, root = find_publication(name), locate(data)
    recipe, out = PRESETS[name], root / name
    names = [file_name(url) for url in publication.addresses(mirror, files)]
    against = [_needed(other, root) for other in recipe.against]
    earlier = None if overwrite else _finished(out)
    if earlier:
        _check_same(earlier, recipe, names, {other.fingerprint for other in against}, out)
        _log.info("%s is built already", out)
        result = describe(out, earlier)
    else:
        raw = root / "raw" / name
        examples = sum(shard.examples for other in against for shard in other.shards)
        _fetch_if_buildable(name, raw, out, files, mirror, examples, beam_options)
        result = _build(recipe, [raw / file for file in names], out, overwrite, beam_options)
    share = f"only {len(names):,} of {len(publication.paths):,} files were taken"
    sampled = share if len(names) < len(publication.paths) else ""
    comparison = [_compare(expected, result, sampled) for expected in recipe.expected]
    return result | {"built": not earlier, "comparison": comparison}


def _finished(folder: UPath) -> Manifest | None:
    folder.fs.invalidate_cache()
    if not (folder / MANIFEST_FILE).exists():
        return None
    manifest = read_manifest(folder)
    check_sizes(folder, manifest.files)
    return manifest


def _needed(name: str, root: UPath) -> Manifest:
    if manifest := _finished(root / name):
        return manifest
    raise DataError(
        f"C4 is filtered against {root / name}, which is not built yet. Run `usertune preset {name}` first."
    )


def _check_same(earlier: Manifest, recipe: Preset, names: list[str], against: set[str], out: UPath) -> None:
    job = earlier.job
    if job.source != recipe.source or any(job.settings.get(key) != value for key, value in recipe.settings.items()):
        how = "with other settings"
    elif sorted(os.path.basename(file.path) for file in job.inputs) != names:
        how = f"from other files ({len(job.inputs):,} of them, not these {len(names):,})"
    elif against and filtered_against(out) not in (against, None):  # None: the private record has been removed
        how = f"against other versions of {' and '.join(recipe.against)}"
    else:
        return
    raise DataError(f"{out} was built {how}. Pass --overwrite (for make, OVERWRITE=1), or choose another folder.")


def _fetch_if_buildable(
    name: str, raw: UPath, out: UPath, files: int | None, mirror: str | None, examples: int, beam_options: Sequence[str]
) -> None:
    """A download may take hours, so whatever would stop the job is looked for before it."""
    from pipelines.runners import runner

    check_output(out, Job(source=name), overwrite=True)  # a dataset that is there has been dealt with
    pipeline = runner.make_pipeline(beam_options, out, [raw])
    download = Download(name, raw, files, mirror)
    if isinstance(pipeline.runner, runner.FnApiRunner):
        _check_memory(name, download, examples)
    download.complete()


def _check_memory(name: str, download: Download, examples: int) -> None:
    """`examples` counts those that the download is filtered against. Their keys are shuffled too."""
    memory, keys, text = _memory(), BAND_BYTES * examples, _MEMORY_PER_BYTE * download.size
    if keys + text <= memory:
        return
    for_keys = f" ({amount(keys)} of it for the {examples:,} examples that it is filtered against)" if keys else ""
    fewer_would_fit = keys + text // len(download.tasks) <= memory
    fewer = ", or take fewer files with --files (for make, FILES=N)" if fewer_would_fit else ""
    raise DataError(
        f"A local run shuffles in memory, and {name} needs about {amount(keys + text)} or more{for_keys}, against "
        f"{amount(memory)} of memory. Use Dataflow{fewer}."
    )


def _memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _build(
    recipe: Preset, inputs: list[UPath], out: UPath, overwrite: bool, beam_options: Sequence[str]
) -> dict[str, Any]:
    options = {**recipe.settings, "overwrite": overwrite, "beam_options": beam_options}
    if recipe.against:
        return decontaminate(inputs, out, against=[out.parent / other for other in recipe.against], **options)
    return prepare(recipe.source, inputs, out, **options)


def _compare(expected: Expected, result: dict[str, Any], sampled: str) -> dict[str, Any]:
    split, _, field = expected.count.rpartition(" ")
    here = (result["splits"][split] if split else result)[field]
    return {
        "count": expected.count,
        "here": here,
        "expected": expected.value,
        "according_to": expected.according_to,
        "note": (sampled or expected.why_fewer) if here < expected.value else "",
    }
