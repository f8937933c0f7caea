"""Runs the attacks that were asked for, and keeps each result with the run's private files."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import open_dataset
from trainer.audit.canaries import audit_canaries
from trainer.audit.extraction import extract
from trainer.audit.inference import infer_users
from trainer.audit.records import ATTACKS, keep_result
from trainer.audit.secrets_file import Phrase, parse_phrases, read_phrases
from trainer.audit.subject import NotApplicable, Subject
from trainer.config import Config
from trainer.config_file import load_config
from trainer.errors import TrainingError
from trainer.evaluation.held_out import open_held_out
from trainer.files import PathLike

log = logging.getLogger("usertune")

_LIMITS = {
    "users": (5, 100_000),
    "examples_per_user": (1, 10_000),
    "canaries": (20, 100_000),
    "guesses": (1, 100_000),
    "candidates": (2, 100_000),
    "repeats": (1, 100_000),
    "seed": (0, 2**63 - 1),
}


@dataclasses.dataclass(frozen=True)
class Options:
    attacks: Sequence[str] | None
    users: int
    examples_per_user: int
    outsiders: PathLike | None
    canary_kind: str
    canaries: int
    guesses: int | None
    secrets: PathLike | Sequence[str] | None
    candidates: int
    repeats: int
    seed: int | None

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise TrainingError(f"--{name.replace('_', '-')} runs from {least:,} to {most:,}.")
        if (self.guesses or 0) > self.canaries:
            raise TrainingError("--guesses cannot exceed --canaries.")
        if self.canary_kind not in ("gradient", "text"):
            raise TrainingError("--canary-kind is gradient or text.")
        if self.attacks is not None and not (self.attacks and set(self.attacks) <= set(ATTACKS)):
            raise TrainingError(f"--attacks takes a list of some of {', '.join(ATTACKS)}.")


def audit(path: PathLike, overrides: Sequence[str], options: Options) -> dict[str, Any]:
    """An attack that does not apply is skipped, unless no other was asked for."""
    known = _phrases(options.secrets)
    others = open_dataset(str(options.outsiders)) if options.outsiders else None
    held_out = open_held_out(path, "train", None)
    if held_out.dataset.public:
        raise TrainingError(f"{path} was trained on a public corpus, which has no users to attack.")
    subject = Subject(held_out, _executed_here(held_out.plan.config, overrides), options.seed)
    attacks: dict[str, Callable[[], dict[str, Any]]] = {
        "inference": lambda: infer_users(subject, others, options.users, options.examples_per_user),
        "canaries": lambda: audit_canaries(subject, options.canary_kind, options.canaries, options.guesses),
        "extraction": lambda: extract(subject, known, options.candidates, options.repeats),
    }
    results: dict[str, Any] = dict.fromkeys(ATTACKS)
    skipped = {}
    for name in filter((options.attacks or ATTACKS).__contains__, ATTACKS):
        log.info("Auditing: %s", name)
        try:
            results[name] = attacks[name]()
        except NotApplicable as reason:
            skipped[name] = str(reason)
        else:
            keep_result(held_out.run, name, results[name])
    if not any(results.values()):
        raise TrainingError(" ".join(skipped.values()))
    return results | {"skipped": skipped, "refuted": bool(results["canaries"] and results["canaries"]["refuted"])}


def _phrases(secrets: PathLike | Sequence[str] | None) -> list[Phrase] | None:
    if secrets is None:
        return None
    if isinstance(secrets, str | os.PathLike | UPath):
        return read_phrases(UPath(secrets))
    return parse_phrases(secrets, "secrets")


def _executed_here(config: Config, overrides: Sequence[str]) -> Config:
    """An audit runs on one host, whatever trained the run."""
    for override in overrides:
        if not override.startswith("execution"):
            raise TrainingError(f"`{override}`: an audit keeps the run's settings, and may change only `execution`.")
    alone = ["execution.hosts=null", *(["execution.mesh={}"] if config.execution.hosts else [])]
    return load_config(config.model_dump(mode="json"), [*alone, *overrides])
