"""Fine-tune language models with user-level differential privacy.

Most functions are the command of the same name, and docs/reference/python.md lists them all. Bad input raises a
ValueError whose message names the cause and the remedy. Nothing heavy is imported until a function is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accounting import calibrate, delta, epsilon, steps
    from accounting.accountant import risk
    from pipelines.dataset import open_dataset
    from pipelines.decontamination import decontaminate
    from pipelines.fetching import fetch
    from pipelines.partitioning.inspection import inspect
    from pipelines.prepare import prepare
    from pipelines.presets import preset
    from pipelines.rebuild import rebuild
    from pipelines.seqio_bridge.registry import seqio_task, seqio_vocabulary
    from usertune.api import (
        audit,
        describe,
        evaluate,
        fit,
        generate,
        ledger,
        personalize,
        plan,
        report,
        scaling_grid,
        scaling_query,
        score,
        spent,
        sweep,
        synthesize,
        train,
        verify,
        vocab,
    )

_MODULE_OF_EXPORT = {
    "audit": "usertune.api",
    "calibrate": "accounting",
    "decontaminate": "pipelines.decontamination",
    "delta": "accounting",
    "describe": "usertune.api",
    "epsilon": "accounting",
    "evaluate": "usertune.api",
    "fetch": "pipelines.fetching",
    "fit": "usertune.api",
    "generate": "usertune.api",
    "inspect": "pipelines.partitioning.inspection",
    "ledger": "usertune.api",
    "open_dataset": "pipelines.dataset",
    "personalize": "usertune.api",
    "plan": "usertune.api",
    "prepare": "pipelines.prepare",
    "preset": "pipelines.presets",
    "rebuild": "pipelines.rebuild",
    "report": "usertune.api",
    "risk": "accounting.accountant",
    "scaling_grid": "usertune.api",
    "scaling_query": "usertune.api",
    "score": "usertune.api",
    "seqio_task": "pipelines.seqio_bridge.registry",
    "seqio_vocabulary": "pipelines.seqio_bridge.registry",
    "spent": "usertune.api",
    "steps": "accounting",
    "sweep": "usertune.api",
    "synthesize": "usertune.api",
    "train": "usertune.api",
    "verify": "usertune.api",
    "vocab": "usertune.api",
}

__all__ = [
    "audit",
    "calibrate",
    "decontaminate",
    "delta",
    "describe",
    "epsilon",
    "evaluate",
    "fetch",
    "fit",
    "generate",
    "inspect",
    "ledger",
    "open_dataset",
    "personalize",
    "plan",
    "prepare",
    "preset",
    "rebuild",
    "report",
    "risk",
    "scaling_grid",
    "scaling_query",
    "score",
    "seqio_task",
    "seqio_vocabulary",
    "spent",
    "steps",
    "sweep",
    "synthesize",
    "train",
    "verify",
    "vocab",
]


def __getattr__(name: str) -> Any:
    """Imports an exported function when it is first used."""
    if name not in _MODULE_OF_EXPORT:
        raise AttributeError(f"module 'usertune' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF_EXPORT[name]), name)


def __dir__() -> list[str]:
    return __all__
