"""Creates a run's folder, and reads and writes its spec, its key and its held-out results."""

import os
from typing import Any

from upath import UPath

from pipelines.dataset.file_operations import is_file, make_folder, remove_file
from trainer.errors import TrainingError
from trainer.files import PathLike, is_local, read_json, read_versioned, write_atomically, write_json
from trainer.privacy.key_file import KeyFile
from trainer.privacy.secret import Secret
from trainer.run_paths import HeldOutResult, RunPaths
from trainer.runs.spec import FORMAT_VERSION, RunSpec
from trainer.runs.statement import read_statement
from trainer.runs.verification import hash_as_released

# What a job can leave in private/ if it is killed before the spec is written.
_LEFT_BEFORE_THE_SPEC = {"claim", "home", "key", "key.partial", "run.json.partial"}


class RunFolder(RunPaths):
    """The folder of one run, which may not have begun yet."""

    def __init__(self, root: PathLike) -> None:
        super().__init__(root)
        self._key = KeyFile(self)

    def read_spec(self) -> RunSpec | None:
        """Returns the run's spec, or None if no run has begun here."""
        self.root.fs.invalidate_cache()
        if not is_file(self.spec_file):
            return None
        return read_versioned(self.spec_file, RunSpec, FORMAT_VERSION)

    def check_own_release(self, spec: RunSpec) -> None:
        """Refuses a release that another run made, or whose files are no longer as they were written."""
        statement = read_statement(self.release)
        if statement.charges[-1].id != spec.charge.id:
            raise TrainingError(f"{self.release} belongs to another run than {self.private}. Train into a new --out.")
        for name, expected_hash in statement.files.items():
            file = self.release / name
            if not is_file(file) or hash_as_released(self.release, statement, name) != expected_hash:
                raise TrainingError(
                    f"The run is finished, but {file} is missing or has changed. Restore it, or delete "
                    f"{self.release} and repeat this command, which writes it again from the last checkpoint."
                )

    def check_vacant(self) -> None:
        """Refuses a place for a new run that holds anything but the remains of one that never began."""
        is_occupied = (
            self.root.is_file()
            or self.private.is_file()
            or names_in(self.root) - {self.private.name}
            or names_in(self.private) - _LEFT_BEFORE_THE_SPEC
        )
        if is_occupied:
            raise TrainingError(f"{self.root} holds something that is not a run. Choose a new or empty --out.")

    def create(self) -> None:
        """Makes the folders."""
        make_private_folder(self.private)

    def begin(self, spec: RunSpec) -> None:
        """Makes the run's key, if it needs one, and writes its spec. From then on the run can only be resumed."""
        stored_spec = spec.model_dump(mode="json")
        if _has_key(spec):
            self._key.write(Secret.fresh(), stored_spec)
        write_json(self.spec_file, stored_spec)

    def cancel(self) -> None:
        """Undoes `begin`, for a run that has drawn nothing with its key."""
        remove_file(self.spec_file)
        self._key.destroy()

    def secret(self, spec: RunSpec) -> Secret:
        """Returns the key that the run began with. A seeded run, or one without privacy, derives it from its seed."""
        if _has_key(spec):
            return self._key.read()
        seed = spec.config.privacy.seed
        return Secret.from_seed(spec.config.training.init_seed if seed is None else seed)

    def check_original(self, spec: RunSpec, only_copy: bool) -> None:
        """Refuses a copy of an unfinished private run, unless the user vouches that it is the `only_copy`."""
        if _has_key(spec):
            self._key.check_original(only_copy)

    def destroy_key(self) -> None:
        """Deletes the key, if there is one."""
        self._key.destroy()

    def abandon(self) -> None:
        """Ends a run that has diverged. It can no longer be resumed or released."""
        write_atomically(self.diverged_mark, b"")
        self.destroy_key()

    def has_diverged(self) -> bool:
        """Returns whether the run was abandoned."""
        return is_file(self.diverged_mark)

    def write_held_out(self, kind: HeldOutResult, split: str, result: dict[str, Any], fingerprint: str) -> UPath:
        """Stores a result on a split of the dataset with this fingerprint, and returns its file."""
        path = self.held_out_file(kind, split)
        write_json(path, result | {"fingerprint": fingerprint})
        return path

    def read_held_out(self, kind: HeldOutResult, split: str, fingerprint: str) -> dict[str, Any] | None:
        """Returns the stored result on a split, or None if there is none for the dataset with this fingerprint."""
        path = self.held_out_file(kind, split)
        if not path.is_file():
            return None
        result = read_json(path)
        return result if result.get("fingerprint") == fingerprint else None


def make_private_folder(folder: UPath) -> None:
    """Makes a folder that only its owner can open. In a bucket, the bucket's permissions apply."""
    make_folder(folder)
    if is_local(folder):
        os.chmod(folder.path, 0o700)


def names_in(folder: UPath) -> set[str]:
    """Returns the names of a folder's entries, or none if it is not a folder."""
    return {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()


def _has_key(spec: RunSpec) -> bool:
    return spec.charge.kind == "training" and not spec.charge.fixed_seed
