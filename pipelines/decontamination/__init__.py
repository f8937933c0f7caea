"""`decontaminate`: a public corpus in, and out again without its duplicates or any trace of the fine-tuning data."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.example import FEATURES_FILE
from pipelines.dataset.manifest import Job
from pipelines.dataset.paths import PathLike, listed, locate
from pipelines.decontamination.examples import Examples
from pipelines.decontamination.removals import lies_in, private_work_folder, publish_record, record_folder
from pipelines.decontamination.source import open_corpus
from pipelines.decontamination.urls import parse_domain
from pipelines.partitioning.job import list_inputs, run_job
from pipelines.records.settings import PUBLIC_HOLDOUT_SHARE, Settings

NOT_COVERED = (
    "A public corpus used for pretraining or for the vocabulary was filtered against private data. "
    "Which documents it lacks depends on that data, and that is not charged."
)
_log = logging.getLogger("usertune.decontaminate")


def decontaminate(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    against: PathLike | Sequence[PathLike] = (),
    exclude_domains: str | Sequence[str] = (),
    record: PathLike | None = None,
    text_field: str = "text",
    url_field: str | None = None,
    encoding: str = "utf-8",
    validation_share: float = PUBLIC_HOLDOUT_SHARE,
    test_share: float = PUBLIC_HOLDOUT_SHARE,
    max_bad_share: float = Settings.max_bad_share,
    shard_bytes: int = Settings.shard_bytes,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
) -> dict[str, Any]:
    """Filters `inputs` (files, folders or globs) against prepared datasets into the folder `out`, and describes it.

    The arguments are those of `usertune decontaminate`. Why each document went is written to `record`, by default
    `out` with ".private" added. Bad input raises DataError, and leaves both folders as they were.
    """
    folder = locate(out)
    given: dict[str, Any] = {
        "validation_share": validation_share,
        "test_share": test_share,
        "max_bad_share": max_bad_share,
        "shard_bytes": shard_bytes,
    }
    settings = Settings(**given)
    domains = frozenset(map(parse_domain, [exclude_domains] if isinstance(exclude_domains, str) else exclude_domains))
    datasets = sorted(set(map(locate, listed(against))), key=str)
    if taken := [dataset for dataset in datasets if lies_in(folder, dataset)]:
        raise DataError(f"--out would write into {taken[0]}, which is named by --against. Choose another --out.")
    examples = Examples(datasets)
    private = record_folder(record, folder, overwrite)
    corpus = open_corpus(listed(inputs), folder, private, text_field, url_field, encoding)
    corpus.check()
    if domains and not corpus.has_urls():
        raise DataError(
            f"--exclude-domain would remove nothing: {corpus.files[0]} has no URLs. "
            "Name their field with --url-field, or leave out --exclude-domain."
        )
    filters = {"against": list(map(str, datasets)), "exclude_domains": sorted(domains)}
    job = Job(source="decontaminate", settings=corpus.options | filters | given, inputs=list_inputs(corpus.files))
    not_covered = tuple(
        sorted({*corpus.not_covered, *examples.not_covered, *([NOT_COVERED] if examples.private else [])})
    )

    with private_work_folder(private) as removals:

        def build(pipeline: Any, work: UPath) -> Any:
            from pipelines.decontamination.transform import Decontaminate
            from pipelines.partitioning.reading import ReadSource

            read = pipeline | ReadSource(corpus, settings, frozenset(), work)
            return read | Decontaminate(examples, domains, settings, removals)

        result = run_job(
            job,
            folder,
            settings,
            build,
            unit=None,
            not_covered=not_covered,
            overwrite=overwrite,
            beam_options=beam_options,
            also_reads=[*datasets, private],
        )
        publish_record(private, removals, result, examples.fingerprints)
    if (domains or datasets) and not _all_have_urls(folder):
        _log.warning("Warning: some documents have no URL, so they were judged by their text alone.")
    return result | {"record": str(private)}


def _all_have_urls(corpus: UPath) -> bool:
    return "url" in json.loads((corpus / FEATURES_FILE).read_bytes())["featuresDict"]["features"]
