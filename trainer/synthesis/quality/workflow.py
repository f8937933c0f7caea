"""`usertune evaluate` for synthetic data: scores the texts, and stores the result for `usertune report`."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict
from upath import UPath

from pipelines.dataset import Dataset
from pipelines.dataset.file_operations import is_file
from trainer.config import ExecutionConfig
from trainer.errors import TrainingError
from trainer.evaluation.held_out import example_limit
from trainer.files import PathLike, read_versioned, write_json
from trainer.inference.embedding import DEFAULT_EMBEDDER, Embedder
from trainer.synthesis.quality.job import FinishedSynthesis, QualityOptions, open_synthesis
from trainer.synthesis.quality.real_texts import share_users
from trainer.synthesis.quality.scores import score_sources
from trainer.synthesis.quality.sources import MAX_TEXTS, ComparedSources, gather_sources
from trainer.synthesis.quality.texts import ComparedText
from trainer.synthesis.quality.verdict import judge
from trainer.training.setup import configure_process

FORMAT_VERSION = 1

_DEFAULT_MAX_EXAMPLES = 1000
# Of each source, about this many texts are shown, and at least two of each label.
_TEXTS_SHOWN = 12
_CHARACTERS_SHOWN = 600


class StoredQuality(BaseModel):
    """The contents of private/quality.json: the latest scores, and what they were computed from."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    # The dataset, and the SHA-256 of the synthetic texts' file.
    data: str
    fingerprint: str
    texts_hash: str
    scores: dict[str, Any]
    # A few random texts to read, by label and then by source. Without labels, the one label is "".
    shown: dict[str, dict[str, list[str]]]


def evaluate(path: PathLike, options: QualityOptions) -> dict[str, Any]:
    """Scores the synthetic texts in the --out of a `synthesize`, and stores and returns the scores."""
    job = open_synthesis(path)
    try:
        earlier = _read(job)
    except TrainingError:  # It is about to be replaced.
        earlier = None
    return _score_and_store(job, job.open_dataset(options.data, earlier.data if earlier else None), options).scores


def stored_or_new(path: PathLike, options: QualityOptions) -> StoredQuality:
    """Returns the stored scores if they are complete, and of these texts, this dataset and the options given.

    Otherwise it scores the texts again. An option that is not given stays as it was.
    """
    job = open_synthesis(path)
    stored = _read(job)
    dataset = job.open_dataset(options.data, stored.data if stored else None)
    if stored is None:
        return _score_and_store(job, dataset, options)
    before = stored.scores
    embedder = str(options.embedder or before["embedder"])
    limit = before["max_examples"] if options.max_examples is None else _limit_for(options.max_examples)
    is_same_data = (stored.fingerprint, stored.texts_hash) == (dataset.fingerprint, _texts_hash(job))
    if is_same_data and (embedder, limit) == (before["embedder"], before["max_examples"]) and not before["left_out"]:
        return stored
    split = options.split or (before["split"] if is_same_data else None)
    return _score_and_store(job, dataset, QualityOptions(options.data, limit, embedder, split))


def _file_of(job: FinishedSynthesis) -> UPath:
    return job.folder.private / "quality.json"


def _texts_hash(job: FinishedSynthesis) -> str:
    return job.statement.files[job.data.file]


def _read(job: FinishedSynthesis) -> StoredQuality | None:
    try:
        return read_versioned(_file_of(job), StoredQuality, FORMAT_VERSION) if is_file(_file_of(job)) else None
    except TrainingError as error:
        raise TrainingError(f"{error} Or let `usertune evaluate` write it again.") from None


def _limit_for(max_examples: int | None) -> int:
    return min(MAX_TEXTS, example_limit(_DEFAULT_MAX_EXAMPLES if max_examples is None else max_examples))


def _score_and_store(job: FinishedSynthesis, dataset: Dataset, options: QualityOptions) -> StoredQuality:
    limit, split = _limit_for(options.max_examples), _held_out_split(dataset, options.split)
    configure_process(ExecutionConfig())
    embedder_name = str(options.embedder or job.spec.options.embedder or DEFAULT_EMBEDDER)
    try:
        embedder = Embedder(embedder_name)
    except TrainingError as error:
        raise TrainingError(f"The embedder cannot be had. {error} Another can be given as --embedder.") from None
    sources = gather_sources(job, dataset, split, limit)
    train = dataset.split("train")
    scores = score_sources(sources, job.form.labels, embedder, (job.form.tidy(example.text) for example in train))
    shares_users = None if dataset.public or dataset.example_level else share_users(dataset.split(split), train)
    scores |= judge(scores) | {
        "kind": "synthetic",
        "split": split,
        "splits_share_users": shares_users,
        "texts_in_release": job.data.count,
        "max_examples": limit,
        "embedder": embedder_name,
        "left_out": list(sources.left_out),
    }
    scores["warnings"] += [*sources.left_out.values(), *_warnings_about_data(job, dataset, split, shares_users)]
    stored = StoredQuality(
        data=dataset.path,
        fingerprint=dataset.fingerprint,
        texts_hash=_texts_hash(job),
        scores=scores,
        shown=_texts_to_show(sources, job.form.labels),
    )
    write_json(_file_of(job), stored.model_dump(), mode=0o600)
    return stored


def _held_out_split(dataset: Dataset, asked_for: str | None) -> str:
    if asked_for == "train":
        raise TrainingError("Synthetic texts are scored on held-out users. Choose --split test or validation.")
    names = [asked_for] if asked_for else ["test", "validation"]
    for name in names:
        if dataset.split(name).examples:
            return name
    remedy = "Choose another --split or --data." if asked_for else "Give a --data that has held-out users."
    raise TrainingError(f"{dataset.path} has no {' or '.join(names)} examples to compare the texts with. {remedy}")


def _warnings_about_data(job: FinishedSynthesis, dataset: Dataset, split: str, shares_users: bool | None) -> list[str]:
    warnings = []
    if shares_users:
        warnings.append(
            f"The {split} split shares users with the training split, so the scores may be better than on new users."
        )
    elif shares_users is None:
        warnings.append(
            "The dataset names no users, so each text counts as one. If the same people wrote training and held-out "
            "texts, the scores may be better than on new users."
        )
    if job.run_spec is None or job.run_spec.fingerprint != dataset.fingerprint:
        warnings.append(
            f"{dataset.path} {'is not' if job.run_spec else 'may not be'} the dataset that the model was trained on. "
            "Copies were looked for in its training split only, and the model may have seen its held-out users."
        )
    return warnings


def _texts_to_show(sources: ComparedSources, labels: Sequence[str]) -> dict[str, dict[str, list[str]]]:
    """Returns the first few texts of each label. The sources are in a random order, so nothing picks the best."""
    count = max(2, _TEXTS_SHOWN // max(1, len(labels)))
    columns = {"held_out": sources.test} | {
        name: sources.equal[name] for name in ("synthetic", "floor") if name in sources.equal
    }

    def first_few(texts: Sequence[ComparedText], label_number: int) -> list[str]:
        return [_shortened(text.text) for text in texts if text.label_number == label_number][:count]

    return {
        label: {name: first_few(texts, number) for name, texts in columns.items()}
        for number, label in enumerate(labels or [""])
    }


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]} […]"
