"""The folder of one `usertune synthesize`, and its *spec*: all that it fixes before it samples or spends."""

import datetime

from pydantic import BaseModel, ConfigDict

from pipelines.dataset.file_operations import is_file, remove_file
from pipelines.dataset.paths import locate
from trainer.errors import TrainingError
from trainer.files import PathLike, is_local, read_versioned, write_json
from trainer.privacy.charges import Charge
from trainer.privacy.key_file import KeyFile
from trainer.privacy.secret import Secret
from trainer.run_paths import STATEMENT_FILE, RunPaths
from trainer.runs.run_folder import names_in
from trainer.synthesis.options import SynthesisOptions

FORMAT_VERSION = 1

# What a job can leave in private/ if it is killed before the spec is written.
_LEFT_BEFORE_THE_SPEC = {"claim", "home", "key", "key.partial", "synthesis.json.partial"}


class SynthesisSpec(BaseModel):
    """The contents of private/synthesis.json. It is written once."""

    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    date: datetime.date
    options: SynthesisOptions
    # The seed of the samples: the one that was given, or a random one.
    seed: int
    # Where the model was found.
    run: str
    # The model's charges, and last that of the votes, if there are any.
    charges: list[Charge]
    not_covered: list[str]
    # The dataset whose users vote.
    data: str | None = None
    fingerprint: str | None = None

    @property
    def votes(self) -> Charge | None:
        """The charge for the users' votes, if they vote."""
        return self.charges[-1] if self.options.epsilon else None


class SynthesisFolder(RunPaths):
    """The folder, which may be new. As in a run, `release` is safe to publish, and `private` is not."""

    def __init__(self, root: PathLike) -> None:
        super().__init__(root)
        self.spec_file = self.private / "synthesis.json"
        self.samples = self.private / "samples"
        self.label_votes_file = self.private / "label-votes.json"
        self.clusters_file = self.private / "clusters.npz"
        self.cluster_votes_file = self.private / "cluster-votes.json"
        self.key = KeyFile(self)

    def read_spec(self) -> SynthesisSpec | None:
        """Returns the spec, or None if nothing has begun here."""
        self.root.fs.invalidate_cache()
        return read_versioned(self.spec_file, SynthesisSpec, FORMAT_VERSION) if is_file(self.spec_file) else None

    def check_vacant(self) -> None:
        """Refuses a place that holds anything but the remains of a job that never began."""
        if any(is_file(folder / STATEMENT_FILE) for folder in locate(self.root).parents if is_local(folder)):
            raise TrainingError(f"{self.root} lies in a release, which is meant to be published. Choose another --out.")
        foreign = (names_in(self.root) - {self.private.name}) | (names_in(self.private) - _LEFT_BEFORE_THE_SPEC)
        if foreign or self.root.is_file() or self.private.is_file():
            raise TrainingError(
                f"{self.root} holds something that `synthesize` did not write. Choose a new or empty --out."
            )

    def begin(self, spec: SynthesisSpec) -> None:
        """Makes the key for the votes' noise, if there are votes, and writes the spec."""
        stored_spec = spec.model_dump(mode="json")
        if spec.votes:
            self.key.write(Secret.fresh(), stored_spec)
        write_json(self.spec_file, stored_spec)

    def cancel(self) -> None:
        """Undoes `begin`, for a job that has drawn nothing with its key."""
        remove_file(self.spec_file)
        self.key.destroy()
