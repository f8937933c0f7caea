"""A run's folder: `release/` is safe to publish, and `private/` is as sensitive as the data."""

import json
import os
from typing import Any

from upath import UPath

from trainer.errors import TrainingError
from trainer.files import PathLike, is_local, read_json, read_versioned, write_json, write_whole
from trainer.privacy.secret import Secret
from trainer.runs import spec as plans
from trainer.runs.statement import FILE_NAME, read_statement

# What a job leaves when it is killed before its plan is written.
_BEFORE_THE_PLAN = {"claim", "home", "key", "key.partial", "run.json.partial"}


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.root = UPath(path)
        self.release, self.private = self.root / "release", self.root / "private"
        self.checkpoints = self.private / "checkpoints"
        self._plan, self._key = self.private / "run.json", self.private / "key"
        self._home_mark = self.private / "home"

    def is_finished(self) -> bool:
        return (self.release / FILE_NAME).is_file()

    def check_release(self, plan: plans.Plan) -> None:
        if read_statement(self.release).charges[-1].id != plan.charge.id:
            raise TrainingError(f"{self.release} belongs to another run than {self.private}. Train into a new --out.")

    def read_plan(self) -> plans.Plan | None:
        self.root.fs.invalidate_cache()
        if not self._plan.is_file():
            return None
        return read_versioned(self._plan, plans.Plan, plans.FORMAT_VERSION)

    def check_vacant(self) -> None:
        foreign = self.root.is_file() or _names(self.root) - {"private"} or self.private.is_file()
        if foreign or _names(self.private) - _BEFORE_THE_PLAN:
            raise TrainingError(f"{self.root} holds something that is not a run. Choose a new or empty --out.")

    def create(self) -> None:
        self.private.mkdir(parents=True, exist_ok=True)
        if is_local(self.private):
            os.chmod(self.private.path, 0o700)

    def begin(self, plan: plans.Plan) -> None:
        written = plan.model_dump(mode="json")
        if _has_key(plan):
            self._write_key(Secret.fresh(), written)
        write_json(self._plan, written)

    def secret(self, plan: plans.Plan) -> Secret:
        """The key that the run began with."""
        if not _has_key(plan):
            seed = plan.config.privacy.seed
            return Secret.from_seed(plan.config.training.init_seed if seed is None else seed)
        if not self._key.is_file():
            raise TrainingError(f"{self._key} is gone, so the run cannot be replayed. Train into a new --out.")
        stored = read_json(self._key)
        try:
            secret = Secret(bytes.fromhex(stored["key"]))
            intact = stored["seal"] == _seal(secret, read_json(self._plan))
        except (KeyError, TypeError, ValueError):
            intact = False
        if not intact:
            raise TrainingError(f"{self._key} and {self._plan} no longer match. Train into a new --out.")
        return secret

    def check_original(self, plan: plans.Plan, only_copy: bool) -> None:
        """Two copies of a run would cancel each other's noise, so a key is tied to the folder it was made in."""
        secret = self.secret(plan)
        if _has_key(plan) and read_json(self._key).get("home") != self._home():
            if not only_copy:
                raise TrainingError(
                    f"{self.root} is a copy of an unfinished run, and finishing two copies would cancel their "
                    "noise. Resume the original; if it is gone and never finished, pass --only-copy."
                )
            self._write_key(secret, read_json(self._plan))

    def destroy_key(self) -> None:
        if self._key.exists():
            self._key.unlink()

    def _write_key(self, secret: Secret, written_plan: dict[str, Any]) -> None:
        if is_local(self.private):
            self._home_mark.touch()
        content = {"key": secret.key.hex(), "seal": _seal(secret, written_plan), "home": self._home()}
        write_whole(self._key, json.dumps(content).encode(), mode=0o600)

    def _home(self) -> str | None:
        """Renaming a folder keeps its files' inodes and change times. No tool can give a copy that time."""
        if not is_local(self.private):
            return str(self.private)
        if not self._home_mark.is_file():
            return None
        mark = os.stat(self._home_mark.path)
        return f"{mark.st_ino} {mark.st_ctime_ns}"


def _has_key(plan: plans.Plan) -> bool:
    return plan.charge.kind == "training" and not plan.charge.fixed_seed


def _seal(secret: Secret, written_plan: dict[str, Any]) -> str:
    """Ties the key to one plan as it is stored, so that it drives no other run, and no edited one."""
    return secret.subkey("seal", json.dumps(written_plan, sort_keys=True)).hex()


def _names(folder: UPath) -> set[str]:
    return {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
