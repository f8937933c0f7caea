"""Stores the latest result of each attack with the run's private files."""

from typing import Any

from pydantic import BaseModel

from trainer.files import read_versioned, write_json
from trainer.run_paths import RunPaths

ATTACKS = ("inference", "canaries", "extraction")
FORMAT_VERSION = 1


class _StoredResult(BaseModel):
    format_version: int = FORMAT_VERSION
    result: dict[str, Any]


def write_audit_result(run: RunPaths, attack: str, result: dict[str, Any]) -> None:
    """Stores an attack's result in place of its last one."""
    write_json(run.audit_file(attack), _StoredResult(result=result).model_dump())


def read_audit_results(run: RunPaths) -> dict[str, dict[str, Any]]:
    """Returns the result of each attack that has been run, by its name."""
    return {
        attack: read_versioned(run.audit_file(attack), _StoredResult, FORMAT_VERSION).result
        for attack in ATTACKS
        if run.audit_file(attack).is_file()
    }
