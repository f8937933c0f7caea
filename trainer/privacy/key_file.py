"""Stores an unfinished run's key, so that a resume replays the same samples and the same noise.

One key must yield one release. Two releases with the same noise could be subtracted, which would cancel it. So the
key is sealed to the run's settings, tied to the folder that it was made in, and deleted before the release.
"""

import json
import os
from typing import Any

from pipelines.dataset.file_operations import is_file, remove_file
from trainer.errors import TrainingError
from trainer.files import is_local, read_json, write_atomically
from trainer.privacy.secret import Secret
from trainer.run_paths import RunPaths


class KeyFile:
    """The key of one run, in a file that only its owner can read."""

    def __init__(self, run: RunPaths) -> None:
        self._run = run

    def write(self, secret: Secret, stored_spec: dict[str, Any]) -> None:
        """Stores the key for this folder, and for the run's spec exactly as it is stored."""
        content = {"key": secret.key.hex(), "seal": _seal(secret, stored_spec), "home": mark_home(self._run)}
        write_atomically(self._run.key_file, json.dumps(content).encode(), mode=0o600)

    def read(self) -> Secret:
        """Returns the key. It is refused if it, or the run's spec, has been changed since it was written."""
        key_file, spec_file = self._run.key_file, self._run.spec_file
        if not is_file(key_file):
            raise TrainingError(f"{key_file} is gone, so the run cannot be replayed. Train into a new --out.")
        stored = read_json(key_file)
        try:
            secret = Secret(bytes.fromhex(stored["key"]))
            is_intact = stored["seal"] == _seal(secret, read_json(spec_file))
        except (KeyError, TypeError, ValueError):
            is_intact = False
        if not is_intact:
            raise TrainingError(f"{key_file} and {spec_file} no longer match. Train into a new --out.")
        return secret

    def check_original(self, only_copy: bool) -> None:
        """Refuses a copy of the run. With `only_copy` the user vouches for it, and it becomes the original."""
        secret = self.read()
        if read_json(self._run.key_file).get("home") == folder_identity(self._run):
            return
        if not only_copy:
            raise TrainingError(
                f"{self._run.root} is a copy of an unfinished run, and finishing two copies would cancel their "
                "noise. Resume the original; if it is gone and never finished, pass --only-copy."
            )
        self.write(secret, read_json(self._run.spec_file))

    def destroy(self) -> None:
        """Deletes the key, after which nobody can compute the run's noise."""
        remove_file(self._run.key_file)


def folder_identity(run: RunPaths) -> str | None:
    """Returns a value that survives renaming the folder, and differs in any copy of it.

    A rename keeps a file's inode and change time, and no tool can give a copy that time. A bucket cannot rename,
    so there the path serves.
    """
    if not is_local(run.private):
        return str(run.private)
    if not run.home_mark.is_file():
        return None
    mark = os.stat(run.home_mark.path)
    return f"{mark.st_ino} {mark.st_ctime_ns}"


def mark_home(run: RunPaths) -> str | None:
    """Gives the folder a new identity, and returns it."""
    if is_local(run.private):
        run.home_mark.touch()
    return folder_identity(run)


def _seal(secret: Secret, stored_spec: dict[str, Any]) -> str:
    """Returns a keyed hash of the spec, so that the key drives no other run, and no edited one."""
    return secret.subkey("seal", json.dumps(stored_spec, sort_keys=True)).hex()
