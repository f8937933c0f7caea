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
from trainer.audit.results import ATTACKS, write_audit_result
from trainer.audit.secrets_file import Phrase, parse_phrases, read_phrases
from trainer.audit.target import NotApplicable, Target
from trainer.audit.user_inference import infer_users
from trainer.config import Config, MeshConfig
from trainer.config_file import override_execution
from trainer.errors import TrainingError
from trainer.evaluation.held_out import open_held_out
from trainer.files import PathLike, as_path
from trainer.limits import check_limits

log = logging.getLogger("usertune")

_NEEDS_ORIGINAL_DATA = (
    "An audit needs the very users that the run was trained on. Put that dataset back, or, if it changed because of "
    "an erasure, train on the new one and audit that run."
)
_RANGES = {
    "users": (5, 100_000),
    "examples_per_user": (1, 10_000),
    "canaries": (20, 100_000),
    "guesses": (1, 100_000),
    "candidates": (2, 100_000),
    "repeats": (1, 100_000),
    "seed": (0, 2**63 - 1),
}


@dataclasses.dataclass(frozen=True)
class AuditOptions:
    """The flags of `usertune audit`, checked before anything is loaded."""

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
        for name, (minimum, maximum) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise TrainingError(f"--{name.replace('_', '-')} runs from {minimum:,} to {maximum:,}.")
        if (self.guesses or 0) > self.canaries:
            raise TrainingError("--guesses cannot exceed --canaries.")
        if self.canary_kind not in ("gradient", "text"):
            raise TrainingError("--canary-kind is gradient or text.")
        if self.attacks is not None and not (self.attacks and set(self.attacks) <= set(ATTACKS)):
            raise TrainingError(f"--attacks takes a list of some of {', '.join(ATTACKS)}.")


def audit(path: PathLike, overrides: Sequence[str], options: AuditOptions) -> dict[str, Any]:
    """Returns each attack's result. One that does not apply is skipped, and it is an error if none applies."""
    known = _known_phrases(options.secrets)
    others = open_dataset(str(options.outsiders)) if options.outsiders else None
    held_out = open_held_out(path, "train", None, if_data_changed=_NEEDS_ORIGINAL_DATA)
    if held_out.dataset.public:
        raise TrainingError(f"{path} was trained on a public corpus, which has no users to attack.")
    target = Target(held_out, _config_for_this_host(held_out.spec.config, overrides), options.seed)
    attacks: dict[str, Callable[[], dict[str, Any]]] = {
        "inference": lambda: infer_users(target, others, options.users, options.examples_per_user),
        "canaries": lambda: audit_canaries(target, options.canary_kind, options.canaries, options.guesses),
        "extraction": lambda: extract(target, known, options.candidates, options.repeats),
    }
    results: dict[str, Any] = dict.fromkeys(ATTACKS)
    skipped = {}
    for name in ATTACKS:
        if name not in (options.attacks or ATTACKS):
            continue
        log.info("Auditing: %s", name)
        try:
            results[name] = attacks[name]()
        except NotApplicable as reason:
            skipped[name] = str(reason)
        else:
            write_audit_result(held_out.run, name, results[name])
    if not any(results.values()):
        raise TrainingError(" ".join(skipped.values()))
    is_refuted = results["canaries"] is not None and results["canaries"]["refuted"]
    return results | {"skipped": skipped, "refuted": is_refuted}


def _known_phrases(secrets: PathLike | Sequence[str] | None) -> list[Phrase] | None:
    """Returns the secrets in a file or in a list of lines."""
    if secrets is None:
        return None
    if isinstance(secrets, str | os.PathLike | UPath):
        return read_phrases(as_path(secrets))
    return parse_phrases(secrets, "secrets")


def _config_for_this_host(config: Config, overrides: Sequence[str]) -> Config:
    """Returns the run's config with the user's `execution`. An audit runs on one host, whatever trained the run."""
    for override in overrides:
        if not override.startswith("execution"):
            raise TrainingError(f"`{override}`: an audit keeps the run's settings, and may change only `execution`.")
    if config.execution.hosts:
        config = config.with_execution(hosts=None, mesh=MeshConfig())
    config = config.model_copy(update={"execution": override_execution(config.execution, overrides)})
    check_limits(config)
    return config
