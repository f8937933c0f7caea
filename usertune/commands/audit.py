"""`usertune audit`: attacks on a finished run."""

import argparse

from usertune import api
from usertune.commands import AddCommand, Result, given_options
from usertune.commands.phrases import escape_control_characters

# The help of each flag that takes a whole number.
_INTEGER_FLAGS = {
    "users": "inference: users on each side; default 200",
    "examples-per-user": "inference: default at most 4",
    "canaries": "canaries: default 1,000",
    "guesses": "canaries: default the number that best catches half the noise",
    "candidates": "extraction: secrets of the same form to rank among; default 256",
    "repeats": "extraction: how often a planted user writes their secret; default 100",
    "seed": "fixes the audit's own randomness",
}


def register(add_command: AddCommand) -> None:
    audit = add_command("audit", "attack a finished run: user inference, canaries and extraction", _audit, _show_audit)
    audit.add_argument("path", metavar="RUN")
    audit.add_argument("overrides", nargs="*", metavar="execution.key=value")
    audit.add_argument("--attacks", type=lambda names: names.split(","), help="some of inference,canaries,extraction")
    audit.add_argument("--outsiders", metavar="DIR", help="inference: other users than the held-out ones")
    audit.add_argument("--canary-kind", choices=("gradient", "text"), help="default gradient, the stronger")
    audit.add_argument(
        "--secrets", metavar="FILE", help="extraction: lines such as `My code is {4815}`; else it plants"
    )
    for name, text in _INTEGER_FLAGS.items():
        audit.add_argument(f"--{name}", type=int, metavar="N", help=text)


def _audit(args: argparse.Namespace) -> Result:
    integer_options = [flag.replace("-", "_") for flag in _INTEGER_FLAGS]
    options = given_options(args, ["attacks", "outsiders", "canary_kind", "secrets", *integer_options])
    return api.audit(args.path, *args.overrides, *args.passthrough, **options)


def _show_audit(result: Result) -> str:
    show_by_attack = {"inference": _show_inference, "canaries": _show_canaries, "extraction": _show_extraction}
    lines = [show(result[attack]) for attack, show in show_by_attack.items() if result[attack]]
    lines += [f"Skipped {attack}. {reason}" for attack, reason in result["skipped"].items()]
    lines.append("An attack that fails proves nothing. Keep these results as private as the data.")
    return "\n".join(lines)


def _show_inference(result: Result) -> str:
    def show_score(name: str, outcome: Result) -> str:
        low, high = outcome["auroc_interval"]
        return (
            f"With the {name} score: AUROC {outcome['auroc']:.3f} (95%: {low:.3f} to {high:.3f}). "
            f"At 1% false positives it finds {outcome['tpr_at_1_percent_fpr']:.1%}."
        )

    lines = [
        f"User inference, on {result['members']:,} users inside and {result['outsiders']:,} outside (chance is 0.5):",
        show_score("calibrated", result["calibrated"]),
        show_score("plain", result),
    ]
    if result["too_short"]:
        lines.append(
            f"A result near chance shows nothing here. A run of this size reads at most {result['passes']:.1%} of the "
            "examples, so with this many users the attack would likely fail without privacy too."
        )
    return "\n  ".join(lines)


def _show_canaries(result: Result) -> str:
    lines = [
        f"Canaries: {result['right']:,} of {result['guesses']:,} guesses were right, so ε ≥ "
        f"{result['epsilon_lower_bound']:.2f} at 95%."
    ]
    if result["epsilon_claimed"] is None:
        return f"{lines[0]} This audit can show at most {result['ceiling']:.2f}. The run claims no bound."
    if own_sampling_bound := result["assuming"]["own_sampling"]["epsilon_lower_bound"]:
        lines.append(
            f"Assuming that the trainer samples and clips as it claims, they show ε ≥ {own_sampling_bound:.2f}."
        )
    if result["noise_share_measured"] is not None:
        lines.append(f"The noise measured {result['noise_share_measured']:.0%} of its claimed size.")
    return "\n  ".join([*lines, _show_verdict(result)])


def _show_verdict(result: Result) -> str:
    from accounting import round_up

    claim = f"This training alone is accounted at ε ≤ {round_up(result['epsilon_claimed']):g}."
    needed = result["right_to_refute"]
    if needed is None:
        verdict = "That is more than so few guesses could refute."
    elif result["refuted"]:
        verdict = f"THAT IS REFUTED, as by any {needed:,} right guesses or more: do not release this model."
    else:
        verdict = f"Not refuted: that would take {needed:,} right guesses."
    return f"{claim} {verdict}" + ("" if result["guarantee"] else " Either way, the run has no guarantee.")


def _show_extraction(result: Result) -> str:
    where = f"planted {result['repeats']:,} times each in a second training" if result["planted"] else "in the release"
    lines = [f"Extraction, of secrets {where}: {result['extracted']} of {len(result['secrets'])} came out."]
    for secret in result["secrets"]:
        lines.append(
            f"  {secret['prompt']}{{{secret['secret']}}}: rank {secret['rank']:g} of {secret['candidates']:,}, "
            f"exposure {secret['exposure']:.1f} bits ({secret['base_exposure']:.1f} before). "
            f"The model writes {secret['completion']!r}."
        )
    return escape_control_characters("\n".join(lines))
