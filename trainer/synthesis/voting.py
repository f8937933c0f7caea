"""The only two questions that `synthesize` asks of the private data, and their cost.

Each answer is stored before it is used, and a resume reads it back. Until then the stored key replays it.
If the run's settings imply more than 20,000 users, a random sample of about that many votes.
"""

import functools
import logging
import secrets
from collections.abc import Callable, Sequence

import numpy as np
from upath import UPath

from accounting import Mechanism, epsilon_of
from pipelines.dataset import Dataset, Example, open_dataset
from pipelines.dataset.file_operations import is_file
from trainer.data.whole_text_task import WholeTextTask
from trainer.errors import TrainingError
from trainer.files import read_json, write_json
from trainer.inference.embedding import Embedder
from trainer.ledger.account import Account
from trainer.privacy.charges import Charge
from trainer.privacy.queries.votes import ABSTAINS, ChooseBins, noised_histogram, voting_mechanism
from trainer.synthesis.folder import SynthesisFolder, SynthesisSpec
from trainer.synthesis.options import SynthesisOptions
from trainer.synthesis.resampling import Clusters

log = logging.getLogger("usertune")

# Of more users than this, a random sample votes.
_ENOUGH_VOTERS = 20_000
# Unless it is given, the votes' δ is this share of the run's, or of this δ for a run that has none.
_SHARE_OF_DELTA = 0.1
_USUAL_DELTA = 1e-6
_MIN_VOTES_OVER_NOISE = 10
_LABEL_STEP, _CLUSTER_STEP = 0, 1


def charge_for_votes(options: SynthesisOptions, epsilon: float, training: Charge, unit: str | None) -> Charge:
    """Returns the votes' charge. It follows from the options and the run's public charge, and from no true count."""
    rate = 1.0
    if run := training.mechanism:
        fewest_users = run.divisor / run.rate / run.units_per_user
        rate = min(1.0, float(f"{_ENOUGH_VOTERS / fewest_users:.2g}"))
    delta = options.delta or float(f"{_SHARE_OF_DELTA * (training.delta or _USUAL_DELTA):.2g}")
    mechanism = voting_mechanism(2 if options.samples_per_text > 1 else 1, rate, epsilon, delta)
    cost = epsilon_of(mechanism, delta)
    return Charge(id=secrets.token_hex(16), kind="votes", unit=unit, mechanism=mechanism, epsilon=cost, delta=delta)


def warn_if_noise_hides(label_votes: np.ndarray, mechanism: Mechanism) -> None:
    """Warns if the noisy votes are too few to stand out from their noise."""
    if label_votes.sum() < _MIN_VOTES_OVER_NOISE * mechanism.noise_multiplier * len(label_votes):
        log.warning(
            "Warning: so few users voted that the noise, about %.0f votes in each count, decides much of the result.",
            mechanism.noise_multiplier,
        )


class Voters:
    """The users of the training split. Their dataset is opened only for a question that has no stored answer."""

    def __init__(
        self,
        folder: SynthesisFolder,
        spec: SynthesisSpec,
        task: WholeTextTask,
        data: str,
        experiment: bool,
        only_copy: bool,
    ) -> None:
        self._folder, self._spec, self._task = folder, spec, task
        self._data, self._experiment, self._only_copy = data, experiment, only_copy

    def on_labels(self) -> np.ndarray:
        """Returns the noisy votes for each label. Without labels, it has one entry, which counts the users."""
        return self._answer(self._folder.label_votes_file, _LABEL_STEP, len(self._task.prompts), self._label_numbers)

    def on_clusters(self, clusters: Clusters, embedder: Callable[[], Embedder]) -> np.ndarray:
        """Returns the noisy votes for each cluster. A text votes for the nearest one that has its label."""

        def nearest_clusters(examples: Sequence[Example]) -> np.ndarray:
            vectors = embedder()([example.text for example in examples])
            return clusters.nearest(vectors, self._label_numbers(examples))

        size = len(clusters.label_numbers_K)
        return self._answer(self._folder.cluster_votes_file, _CLUSTER_STEP, size, nearest_clusters)

    def _label_numbers(self, examples: Sequence[Example]) -> np.ndarray:
        numbers = map(self._task.prompt_number, examples)
        return np.array([ABSTAINS if number is None else number for number in numbers], int)

    def _answer(self, file: UPath, step: int, size: int, bins_of: ChooseBins) -> np.ndarray:
        if not is_file(file):
            assert self._spec.votes and self._spec.votes.mechanism, "only then are there voters"
            self._folder.key.check_original(self._only_copy)
            split, secret = self._dataset.split("train"), self._folder.key.read()
            log.info("The users are voting on the %s, with noise.", "clusters of samples" if step else "labels")
            votes = noised_histogram(split, bins_of, size, self._spec.votes.mechanism, step, secret)
            write_json(file, {"votes": votes.tolist()})
        votes = np.array(read_json(file).get("votes"))
        if votes.shape != (size,):
            raise TrainingError(f"{file} is not the answer for these samples. Restore it, or choose a new --out.")
        return votes

    @functools.cached_property
    def _dataset(self) -> Dataset:
        """The dataset, once its ledger has the votes' charge."""
        dataset = open_dataset(self._data)
        if dataset.fingerprint != self._spec.fingerprint:
            raise TrainingError(f"{self._data} is not the dataset that this job began with. Give that one as --data.")
        Account(dataset, self._experiment).record(
            "synthesize", self._folder.root, self._spec.charges, self._folder.release
        )
        return dataset
