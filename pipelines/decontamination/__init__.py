"""`decontaminate`: removes from a public corpus its duplicates, and the documents that match the fine-tuning data.

Pretraining has no privacy guarantee, so its text must not contain the private data. `matching` says what counts as a
match, and `transform` how the matches are found.
"""

import logging
from collections.abc import Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.example import FEATURES_FILE, feature_names_in_schema
from pipelines.dataset.manifest import JobSpec
from pipelines.dataset.paths import PathLike, as_path_list, locate
from pipelines.decontamination.examples import FineTuningExamples
from pipelines.decontamination.matching import BAND_BYTES
from pipelines.decontamination.removals import choose_removals_folder, is_within, private_work_folder, publish_removals
from pipelines.decontamination.source import open_corpus
from pipelines.decontamination.urls import parse_domain
from pipelines.partitioning.job import list_inputs, run_job
from pipelines.records.settings import PUBLIC_HOLDOUT_SHARE, Settings

# A release must disclose this if its model or vocabulary comes from a corpus that private data filtered.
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
    tsv_quotes: str | None = None,
    validation_share: float = PUBLIC_HOLDOUT_SHARE,
    test_share: float = PUBLIC_HOLDOUT_SHARE,
    max_bad_share: float = Settings.max_bad_share,
    shard_bytes: int = Settings.shard_bytes,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
) -> dict[str, Any]:
    """Filters `inputs` (files, folders or globs) against prepared datasets into the folder `out`, and describes it.

    The arguments are those of `usertune decontaminate`. Why each document was removed is written to the folder
    `record`, by default `out` with ".private" added. Bad input raises DataError, and leaves both folders as they were.
    """
    folder = locate(out)
    setting_values: dict[str, Any] = {
        "validation_share": validation_share,
        "test_share": test_share,
        "max_bad_share": max_bad_share,
        "shard_bytes": shard_bytes,
    }
    settings = Settings(**setting_values)
    if isinstance(exclude_domains, str):
        exclude_domains = [exclude_domains]
    domains = frozenset(map(parse_domain, exclude_domains))
    datasets = _locate_datasets(against, folder)
    examples = FineTuningExamples(datasets)
    removals_folder = choose_removals_folder(record, folder, overwrite)
    corpus = open_corpus(as_path_list(inputs), folder, removals_folder, text_field, url_field, encoding, tsv_quotes)
    corpus.check()
    if domains and not corpus.has_urls():
        raise DataError(
            f"--exclude-domain would remove nothing: {corpus.files[0]} has no URLs. "
            "Name their field with --url-field, or leave out --exclude-domain."
        )
    filters = {"against": list(map(str, datasets)), "exclude_domains": sorted(domains)}
    stored_settings = corpus.options | filters | setting_values
    job = JobSpec(source="decontaminate", settings=stored_settings, inputs=list_inputs(corpus.files))
    not_covered = {*corpus.not_covered, *examples.not_covered}
    if examples.has_private_data:
        not_covered.add(NOT_COVERED)

    with private_work_folder(removals_folder) as removals_work:

        def build(pipeline: Any, work: UPath) -> Any:
            # These import Beam, which takes seconds, so the checks above come first.
            from pipelines.decontamination.transform import Decontaminate
            from pipelines.partitioning.reading import ReadSource

            documents = pipeline | ReadSource(corpus, settings, frozenset(), work)
            return documents | Decontaminate(examples, domains, settings, removals_work)

        description = run_job(
            job,
            folder,
            settings,
            build,
            privacy_unit=None,
            not_covered=tuple(sorted(not_covered)),
            person_fields=corpus.tables.person_fields if corpus.tables else (),
            overwrite=overwrite,
            beam_options=beam_options,
            also_reads=[*datasets, removals_folder],
            other_bytes=BAND_BYTES * examples.example_count,
        )
        publish_removals(removals_folder, removals_work, description, examples.fingerprints)
    if (domains or datasets) and not _all_have_urls(folder):
        _log.warning("Warning: some documents have no URL, so they were judged by their text alone.")
    return description | {"record": str(removals_folder)}


def _locate_datasets(against: PathLike | Sequence[PathLike], out: UPath) -> list[UPath]:
    """Returns the distinct `--against` datasets, sorted. Raises DataError if `out` is in one of them."""
    datasets = sorted(set(map(locate, as_path_list(against))), key=str)
    for dataset in datasets:
        if is_within(out, dataset):
            raise DataError(f"--out would write into {dataset}, which is named by --against. Choose another --out.")
    return datasets


def _all_have_urls(corpus: UPath) -> bool:
    """Returns whether every document has a URL, since the schema lists only the features that all of them have."""
    return "url" in feature_names_in_schema((corpus / FEATURES_FILE).read_bytes())
