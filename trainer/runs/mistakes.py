"""Notices the mistakes in a run's settings that leave people with less protection than its release will state.

The warnings depend on the data, so they are for the engineer alone, and never go into the release.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator

from upath import UPath

from pipelines.dataset import DataError, Dataset
from pipelines.dataset.manifest import read_manifest
from pipelines.dataset.mistakes import (
    SAMPLE_FILE,
    SAMPLE_FORMAT_VERSION,
    DataSample,
    dataset_warnings,
    sample_of,
    taken_as_public_warning,
)
from pipelines.dataset.paths import locate
from trainer.errors import TrainingError
from trainer.files import read_versioned
from trainer.privacy.risk import as_percent, privacy_curve
from trainer.run_paths import ADAPTER_FOLDER
from trainer.runs.run_folder import RunFolder
from trainer.runs.spec import RunSpec

# No number of users makes a δ this large safe.
_ALWAYS_TOO_LARGE_DELTA = 0.1


def run_warnings(spec: RunSpec, dataset: Dataset) -> list[str]:
    """Returns a warning for each sign that the run's guarantee is worth less than it reads."""
    warnings = data_warnings(dataset, spec.base.reference, spec.config.privacy.planning.proxies)
    return (
        warnings + (delta_warnings(spec.charge.delta, spec.users) if spec.charge.delta else []) + _target_warnings(spec)
    )


def _target_warnings(spec: RunSpec) -> list[str]:
    """Returns a warning if the run was planned for a risk, and has been changed so that it goes past it."""
    target = spec.config.privacy.target
    curve = privacy_curve(spec.charges) if target else None
    if not (target and curve) or (detected := curve.detection(target.false_accusations)) <= target.risk:
        return []
    return [
        f"This run was planned for a risk of {as_percent(target.risk)}, but with these settings and this starting "
        f"model its risk is {as_percent(detected)}. Plan it again with them."
    ]


def delta_warnings(delta: float, users: int) -> list[str]:
    """Returns a warning if δ is too large for this many users."""
    if delta < min(1 / users, _ALWAYS_TOO_LARGE_DELTA):
        return []
    return [
        f"δ = {delta:g} is too large for this many users: it allows that share of them to have their text leak "
        "outright, whatever ε is. Set δ well below 1 / the number of users."
    ]


def data_warnings(dataset: Dataset, base_model: str | None, proxies: Iterable[str]) -> list[str]:
    """Returns the warnings about a dataset, and about its text in data that is taken to be public.

    That data is the `proxies`, and the corpora behind the folder `base_model`, as far as they can still be found.
    """
    folder = locate(dataset.path)
    warnings = dataset_warnings(folder, dataset.manifest)
    if dataset.public:
        return warnings
    private_sample = functools.cache(lambda: sample_of(folder, dataset.manifest))
    for name, sample in [*_samples_of_datasets(proxies), *_samples_behind(base_model)]:
        if sample.overlaps(private_sample()):
            warnings.append(taken_as_public_warning(dataset.path, name))
    return list(dict.fromkeys(warnings))


def _samples_of_datasets(paths: Iterable[str]) -> Iterator[tuple[str, DataSample]]:
    for path in paths:
        with contextlib.suppress(DataError, OSError):  # it may have been deleted, or be on another machine
            folder = locate(path)
            yield str(folder), sample_of(folder, read_manifest(folder))


def _samples_behind(model: str | None) -> Iterator[tuple[str, DataSample]]:
    """Yields the corpora of the pretraining runs that a model descends from, and that of its vocabulary."""
    seen = set()
    while model and model not in seen:
        seen.add(model)
        folder, model = UPath(model), None
        with contextlib.suppress(DataError, TrainingError, OSError):  # the rest of the lineage cannot be read
            if (folder / SAMPLE_FILE).is_file():
                sample = read_versioned(folder / SAMPLE_FILE, DataSample, SAMPLE_FORMAT_VERSION)
                yield f"The corpus of the vocabulary {folder}", sample
            release = folder.parent if folder.name == ADAPTER_FOLDER else folder
            run = RunFolder(release.parent)
            if release == run.release and (spec := run.read_spec()):
                yield from _samples_of_datasets([spec.data] if spec.charge.kind == "public" else [])
                model = spec.base.reference
