"""A ledger's totals, as JSON and in words."""

from typing import Any

from upath import UPath

from pipelines.dataset.ledger.events import Cap, CapChange, History
from trainer.ledger.balance import NOTHING, Amount, Balance, Entry, amount_of, counted_once, describe_limits, left_under
from trainer.privacy.charges import Charge, added_groups, level_of, total_cost
from trainer.privacy.risk import risk_of


def summarize(folder: UPath, balance: Balance) -> dict[str, Any]:
    """Returns a ledger's totals as JSON. As for a release, ε and δ are null unless they cover all that it lists."""
    total, flaws = balance.total_with(), []
    if numbers := [str(entry.number) for entry in balance.unprotected]:
        entries = f"Entry {numbers[0]} has" if len(numbers) == 1 else f"Entries {', '.join(numbers)} have"
        flaws.append(f"{entries} no guarantee, and may have been published.")
    is_bounded = total is not None and not flaws
    if total is None:
        flaws.append("Its entries protect different units, so their ε cannot be added.")
    elif total.delta >= 1:
        flaws.append("Its δ adds up to 1 or more.")
    return {
        "path": str(folder),
        "guarantee": not flaws,
        "why_no_guarantee": flaws,
        "epsilon": total.epsilon if total and is_bounded else None,
        "delta": total.delta if total and is_bounded else None,
        "spent_by_private_runs": total._asdict() if total else None,
        "jobs": len(balance.entries),
        "cap": balance.cap.model_dump() if balance.cap else None,
        "left": left_under(balance.cap, total).model_dump() if balance.cap and total else None,
    }


def describe_ledger(folder: UPath, history: History) -> dict[str, Any]:
    """Returns the same with the risk, every entry, and every change of the cap."""
    balance = Balance(history)
    summary = summarize(folder, balance)
    return summary | {
        "level": level_of(balance.charges[0].unit) if balance.charges else None,
        "risk": risk_of(balance.charges) if summary["guarantee"] else None,
        "entries": _describe_entries(balance),
        "cap_changes": [
            {"time": time.isoformat(), **change.model_dump(include={"cap", "reason"})}
            for time, change in history.events(CapChange)
        ],
    }


def _describe_entries(balance: Balance) -> list[dict[str, Any]]:
    """Returns each entry with the ε and δ that it added, which leave out what an earlier entry had paid for."""
    described = []
    totals_by_unit: dict[str | None, Amount] = {}
    charges: list[Charge] = []
    for entry in balance.entries:
        charges, own = counted_once([*charges, *entry.charges]), entry.charges[-1]
        same_unit = [charge for charge in charges if charge.unit == own.unit]
        before = totals_by_unit.get(own.unit, NOTHING)
        totals_by_unit[own.unit] = total = amount_of(same_unit) or NOTHING
        is_counted = any(charge.id == own.id for group in added_groups(same_unit) for charge in group)
        paid = {"paid_by_sweep": bool(own.part_of) and entry.has_guarantee and not is_counted}
        described.append(_describe_entry(entry) | total.minus(before)._asdict() | paid)
    return described


def _describe_entry(entry: Entry) -> dict[str, Any]:
    flaws = (flaw for charge in entry.charges for flaw in total_cost([charge]).why_no_guarantee)
    return {
        "number": entry.number,
        "time": entry.time.isoformat(),
        **entry.spend.model_dump(include={"job", "path", "release", "dataset", "fingerprint", "imported"}),
        "unit": entry.charges[-1].unit,
        "guarantee": entry.has_guarantee,
        "why_no_guarantee": list(dict.fromkeys(flaws)),
        "experiment": entry.is_experiment,
    }


def describe_summary(summary: dict[str, Any]) -> str:
    """Returns a few sentences with the total in what `summarize` gives, and what the cap leaves."""
    jobs, spent = summary["jobs"], summary["spent_by_private_runs"]
    sentences = [f"The ledger {summary['path']} lists {jobs:,} {'job' if jobs == 1 else 'jobs'} on these people."]
    if spent:
        which = "In all they have" if summary["epsilon"] is not None else "Those with a guarantee have"
        sentences.append(f"{which} spent {Amount(**spent)}.")
    if summary["left"]:
        cap, left = (describe_limits(Cap(**summary[key])) for key in ("cap", "left"))
        sentences.append(f"Its cap of {cap} leaves {left}.")
    return " ".join([*sentences, *summary["why_no_guarantee"]])
