"""Takes `usertune synthesize` from a run to a release of synthetic data, or onward from wherever it stopped."""

import contextlib
import datetime
import functools
import logging
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipelines.dataset import DataError, Dataset, open_dataset
from pipelines.dataset.disclosures import disclosures_of
from pipelines.dataset.file_operations import is_file
from pipelines.dataset.ledger.events import LedgerError
from pipelines.dataset.paths import locate
from trainer.config import ExecutionConfig
from trainer.data.usability import check_usable
from trainer.errors import TrainingError
from trainer.files import PathLike, write_atomically
from trainer.inference.embedding import DEFAULT_EMBEDDER, Embedder
from trainer.ledger.account import Account
from trainer.privacy.charges import total_cost
from trainer.privacy.disclosures import not_covered_by_synthetic_data, up_to_date
from trainer.run_paths import run_in
from trainer.runs.claim import ConfirmClaim, claim
from trainer.runs.run_folder import RunFolder, make_private_folder
from trainer.runs.starting_point import was_made_by_usertune
from trainer.synthesis.folder import SynthesisFolder, SynthesisSpec
from trainer.synthesis.options import DataFormat, SynthesisOptions
from trainer.synthesis.pool import SamplePool, decoding_settings
from trainer.synthesis.release import Selection, describe_release, write_release
from trainer.synthesis.resampling import apportion, choose_samples, cluster_samples, read_clusters
from trainer.synthesis.source import SourceModel, open_source_model
from trainer.synthesis.voting import Voters, charge_for_votes, warn_if_noise_hides
from trainer.training.setup import configure_process

log = logging.getLogger("usertune")


class SynthesisCall(NamedTuple):
    """The arguments of one command. Only its `options` must stay the same on a resume."""

    run: PathLike
    out: PathLike
    options: SynthesisOptions
    data_format: DataFormat = "jsonl"
    # The dataset whose users vote, if it is not where the run left it.
    data: PathLike | None = None
    experiment: bool = False
    only_copy: bool = False


def synthesize(call: SynthesisCall) -> dict[str, Any]:
    """Makes or resumes the synthetic data in `call.out`, and returns its cost and its place."""
    if call.data is not None and call.options.epsilon is None:
        raise TrainingError("--data is for the users' votes, so give --epsilon too, or leave it out.")
    configure_process(ExecutionConfig())
    folder, source = SynthesisFolder(call.out), open_source_model(call.run)
    _check_suits_the_model(call.options, source)
    embedder = functools.cache(lambda: _public_embedder(call.options, source))
    spec, dataset = folder.read_spec(), None
    is_new = spec is None
    if spec is None:
        folder.check_vacant()
        dataset = _voters_dataset(call, source) if call.options.epsilon else None
        spec = _make_spec(call, source, dataset)
        if dataset:
            Account(dataset, call.experiment).check(spec.charges)
        if call.options.samples_per_text > 1:
            embedder()  # Refuses a model that cannot be had, before anything is spent.
        make_private_folder(folder.private)
    with claim(folder.private) as confirm_claim:
        if is_new:
            _begin(folder, spec, dataset, call.experiment)
        _check_same_job(folder, spec, call.options, source)
        if not folder.is_finished():
            selection = _sample_and_choose(folder, spec, source, call, embedder, confirm_claim)
            confirm_claim()
            folder.key.destroy()
            write_release(folder, spec, source, selection, call.data_format)
    return describe_release(folder, call.data_format) | {"ledger": _ledger_summary(call.data or spec.data)}


def _ledger_summary(data: PathLike | None) -> dict[str, Any] | None:
    """Returns the total of the voters' ledger, unless nobody voted, or their dataset is gone by now."""
    with contextlib.suppress(DataError):
        return Account(open_dataset(data)).summary() if data else None
    return None


def _check_suits_the_model(options: SynthesisOptions, source: SourceModel) -> None:
    sets_shares = options.given_shares(source.task.labels) is None and bool(source.task.labels)
    if options.epsilon and source.statement.unit is None:
        raise TrainingError(
            "This model was trained on public data only, so it has no users to vote. Leave out --epsilon."
        )
    if options.epsilon and options.samples_per_text == 1 and not sets_shares:
        raise TrainingError(
            "With --oversample 1 the users vote only on the labels' shares, which are not open here, so the votes "
            "would change nothing. Leave out --epsilon, or raise --oversample."
        )


def _public_embedder(options: SynthesisOptions, source: SourceModel) -> Embedder:
    embedder = Embedder(options.embedder or DEFAULT_EMBEDDER, max_tokens=source.task.length)
    if was_made_by_usertune(embedder.location):
        raise TrainingError(
            f"--embedder must be a public model, and usertune trained {options.embedder}. Leave it out."
        )
    return embedder


def _voters_dataset(call: SynthesisCall, source: SourceModel) -> Dataset:
    """Returns the dataset that is given, or else the very one that the run was trained on."""
    if call.data is not None:
        dataset = open_dataset(call.data)
    elif run_spec := RunFolder(run_in(call.run)).read_spec():
        dataset = open_dataset(run_spec.data)
        if dataset.fingerprint != run_spec.fingerprint:
            raise TrainingError(
                f"{run_spec.data} has changed since training. To let its users vote, pass it as --data."
            )
    else:
        raise TrainingError(f"--epsilon needs the users' data, which {call.run} does not name. Give it as --data.")
    if dataset.public or not dataset.split("train").users:
        raise TrainingError(f"{dataset.path} has no training users who could vote. Leave out --epsilon.")
    check_usable(source.task, dataset.split("train"), dataset.path)
    return dataset


def _make_spec(call: SynthesisCall, source: SourceModel, dataset: Dataset | None) -> SynthesisSpec:
    options, charges = call.options, source.statement.lineage
    not_covered = up_to_date(source.statement.not_covered)
    if dataset and options.epsilon:
        charges.append(charge_for_votes(options, options.epsilon, charges[-1], dataset.unit))
        total_cost(charges)  # Refuses a dataset with another privacy unit.
        not_covered += disclosures_of(dataset.manifest)
    not_covered += not_covered_by_synthetic_data(is_resampled=options.samples_per_text > 1)
    return SynthesisSpec(
        date=datetime.date.today(),
        options=options,
        seed=secrets.randbits(63) if options.seed is None else options.seed,
        run=str(locate(run_in(call.run))),
        charges=charges,
        not_covered=list(dict.fromkeys(not_covered)),
        data=dataset.path if dataset else None,
        fingerprint=dataset.fingerprint if dataset else None,
    )


def _begin(folder: SynthesisFolder, spec: SynthesisSpec, dataset: Dataset | None, experiment: bool) -> None:
    folder.check_vacant()  # Another job may have begun here since the first check.
    folder.begin(spec)
    if dataset:
        try:
            Account(dataset, experiment).record("synthesize", folder.root, spec.charges, folder.release)
        except LedgerError:  # Another job has spent what was left.
            folder.cancel()
            raise


def _check_same_job(
    folder: SynthesisFolder, spec: SynthesisSpec, options: SynthesisOptions, source: SourceModel
) -> None:
    remedy = "Repeat the first command, or choose a new --out." + (
        " New votes spend their ε again." if spec.votes else ""
    )
    lineage = source.statement.lineage
    if lineage != (spec.charges[:-1] if spec.votes else spec.charges):
        raise TrainingError(f"{folder.root} began with another model, from {spec.run}. {remedy}")
    for name, value in spec.options:
        if value != getattr(options, name):
            raise TrainingError(f"{folder.root} began with another --{name.replace('_', '-')}. {remedy}")


def _sample_and_choose(
    folder: SynthesisFolder,
    spec: SynthesisSpec,
    source: SourceModel,
    call: SynthesisCall,
    embedder: Callable[[], Embedder],
    confirm_claim: ConfirmClaim,
) -> Selection:
    """Fixes the labels' shares, fills the pool, and returns which of its samples are kept."""
    options, task = spec.options, source.task
    voters = Voters(folder, spec, task, str(call.data or spec.data), call.experiment, call.only_copy)
    label_votes = voters.on_labels() if spec.votes else np.ones(len(task.prompts))
    if spec.votes and spec.votes.mechanism:
        warn_if_noise_hides(label_votes, spec.votes.mechanism)
    counts_by_label = apportion(options.count, options.given_shares(task.labels) or label_votes)
    label_numbers = np.repeat(np.arange(len(task.prompts), dtype=np.int32), options.samples_per_text * counts_by_label)
    np.random.default_rng(spec.seed).shuffle(label_numbers)

    pool = SamplePool(folder.samples)
    pool.fill(source.model, task, decoding_settings(options, task, spec.seed), label_numbers, confirm_claim)
    if options.samples_per_text == 1:
        return Selection(pool, np.ones(len(label_numbers), bool))

    if not is_file(folder.clusters_file):
        log.info("Clustering the samples.")
        clusters = cluster_samples(pool, label_numbers, label_votes, embedder(), spec.seed)
        write_atomically(folder.clusters_file, clusters.to_bytes())
    clusters = read_clusters(folder.clusters_file)
    votes = voters.on_clusters(clusters, embedder)
    return Selection(pool, choose_samples(clusters, votes, counts_by_label.tolist()), len(votes))
