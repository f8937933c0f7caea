"""A sweep's results: one row for each run, and a summary of the chosen ones."""

import csv
import io
import statistics
from typing import Any

from trainer.runs.statement import total_cost
from usertune.sweeps.grid import Setting
from usertune.sweeps.ledger import Entry, Ledger

NOT_COVERED = (
    "The composed ε covers the private runs' releases, and not the scores, which have no noise. Publishing the chosen "
    "runs or their repeats shows what the validation text preferred, and that is outside every guarantee."
)


def rows_of(ledger: Ledger) -> list[dict[str, Any]]:
    chosen = ledger.choices()

    def row(entry: Entry) -> dict[str, Any]:
        mechanism = entry.charge and entry.charge.mechanism
        return {
            "run": entry.name,
            **_described(ledger, entry),
            "repeat": entry.repeat,
            "noise_multiplier": mechanism and mechanism.noise_multiplier,
            **entry.model_dump(include={"tokens", "seconds", "validation_loss"}),
            "chosen": entry.setting in chosen,
            "test_loss": entry.test_loss,
            # A message may quote a path, which a spreadsheet must not take for a formula.
            "status": f"failed: {entry.error}" if entry.error else "waiting" if entry.tokens is None else "done",
        }

    return [row(entry) for entry in ledger.entries.values()]


def as_csv(ledger: Ledger) -> bytes:
    rows, text = rows_of(ledger), io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def summary_of(ledger: Ledger) -> dict[str, Any]:
    entries = ledger.entries.values()

    def choice(setting: Setting, runs: list[Entry]) -> dict[str, Any]:
        losses = [run.test_loss for run in runs if run.test_loss is not None]
        return {
            **_described(ledger, runs[0]),
            "settings_tried": len({entry.setting for entry in entries if entry.setting.contest == setting.contest}),
            "validation_loss": statistics.fmean(run.validation_loss or 0.0 for run in runs),
            "test_loss": statistics.fmean(losses) if losses else None,
            "test_deviation": statistics.stdev(losses) if len(losses) > 1 else None,
            "tokens": round(statistics.fmean(run.tokens or 0 for run in runs)),
            "runs": [run.name for run in runs],
        }

    chosen = [choice(*pair) for pair in ledger.choices().items()]
    return {
        "runs": len(entries),
        "failed": {entry.name: entry.error for entry in entries if entry.error},
        "chosen": sorted(chosen, key=lambda one: (one["budget"], one["target_epsilon"] or float("inf"), one["method"])),
        "base_loss": ledger.base_losses,
        "spent": ledger.cost().model_dump(),
        "spent_by_private_runs": ledger.cost(of_private_runs=True).model_dump(),
        "not_covered": NOT_COVERED,
    }


def _described(ledger: Ledger, entry: Entry) -> dict[str, Any]:
    """`epsilon` is the release's. A private starting model or a `population_factor` lifts it above the target."""
    mechanism, setting = entry.charge and entry.charge.mechanism, entry.setting
    cost = total_cost([*ledger.inherited, entry.charge] if entry.charge else [])
    return {
        "method": setting.method,
        "target_epsilon": setting.epsilon,
        **cost.model_dump(include={"guarantee", "epsilon", "delta"}),
        "budget": setting.budget,
        "group_size": mechanism.group_size if mechanism else setting.group_size,
        "size": setting.size,
        "learning_rate": setting.learning_rate,
        "clip_norm": setting.clip_norm,
    }
