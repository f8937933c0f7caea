"""private/audit-ATTACK.json: the latest result of each attack."""

from typing import Any

from pydantic import BaseModel

from trainer.files import read_versioned, write_json
from trainer.runs.run_folder import RunFolder

ATTACKS = ("inference", "canaries", "extraction")
FORMAT_VERSION = 1


class _Record(BaseModel):
    format_version: int = FORMAT_VERSION
    result: dict[str, Any]


def keep_result(run: RunFolder, attack: str, result: dict[str, Any]) -> None:
    write_json(run.private / f"audit-{attack}.json", _Record(result=result).model_dump())


def kept_results(run: RunFolder) -> dict[str, dict[str, Any]]:
    paths = {attack: run.private / f"audit-{attack}.json" for attack in ATTACKS}
    return {
        name: read_versioned(path, _Record, FORMAT_VERSION).result for name, path in paths.items() if path.is_file()
    }
