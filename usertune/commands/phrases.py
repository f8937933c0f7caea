"""Pieces of text that several commands print."""

import re

from usertune.commands import Result

# All but the tab and the newline.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Returns text that cannot steer a terminal. A model's output needs this, since it may repeat what users wrote."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0]).strip("'"), text)


def describe_guarantee(cost: Result) -> str:
    """Returns a sentence with the ε and δ and whom they protect, or with the reasons why there is no guarantee."""
    from accounting import round_up

    if not cost["guarantee"]:
        return f"No guarantee. {' '.join(cost['why_no_guarantee'])}"
    bound = f"ε = {round_up(cost['epsilon']):g}, δ = {round_up(cost['delta']):g}"
    if cost["level"] == "example":
        return f"{bound} for each single example. That is not a guarantee for users."
    return f"{bound} for each user ({escape_control_characters(cost['unit'])})."


def describe_ledger(result: Result) -> list[str]:
    """Returns a line with the total of the ledger that a job was recorded in, if it has one."""
    from trainer.ledger.summary import describe_summary

    return [escape_control_characters(describe_summary(result["ledger"]))] if result["ledger"] else []


def risk_lines(result: Result, field: str = "risk") -> list[str]:
    """Returns the sentence on the risk in a result, or no line if it has none."""
    from trainer.privacy.risk import describe_risk

    return [describe_risk(result[field], result.get("level"))] if result[field] else []
