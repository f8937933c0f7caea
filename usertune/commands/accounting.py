"""`usertune epsilon`, `calibrate`, `delta` and `steps`: any one of ε, σ, δ and T from the other three."""

import argparse
import math
from typing import Any

from usertune.commands import AddCommand, Result
from usertune.commands.phrases import risk_lines

# Each command computes one of these four, and takes the other three as flags.
_QUANTITY_FLAGS: dict[str, dict[str, Any]] = {
    "steps": {"type": int, "metavar": "T", "help": "the number of training steps"},
    "noise": {"type": float, "metavar": "S", "help": "the noise multiplier σ", "dest": "noise_multiplier"},
    "epsilon": {"type": float, "metavar": "E", "help": "the target ε"},
    "delta": {"type": float, "metavar": "D", "help": "δ, well below 1 / users"},
}
# What --compare adds, by the name of the accountant's function, which is also its JSON field.
_LOOSER_BOUNDS = {"renyi_epsilon": "the Rényi bound", "generic_epsilon": "generic group privacy"}


def register(add_command: AddCommand) -> None:
    epsilon = add_command("epsilon", "compute the user-level ε of a run", _epsilon, _show_epsilon)
    _add_options(epsilon, unknown="epsilon")
    epsilon.add_argument("--compare", action="store_true", help="also the looser Rényi and group-privacy bounds")
    calibrate = add_command("calibrate", "find the least noise multiplier that meets an ε", _calibrate, _show_epsilon)
    _add_options(calibrate, unknown="noise")
    delta = add_command("delta", "compute the user-level δ of a run at an ε", _delta, _show_delta)
    _add_options(delta, unknown="delta")
    steps = add_command("steps", "find the most steps that an ε allows", _steps, _show_steps)
    _add_options(steps, unknown="steps")


def _add_options(parser: argparse.ArgumentParser, unknown: str) -> None:
    parser.add_argument("--method", choices=("els", "uls"), required=True, help="sample examples or users")
    parser.add_argument("--rate", type=float, required=True, metavar="Q", help="each unit's chance of being in a step")
    parser.add_argument("--group-size", type=int, metavar="G", help="the most examples kept per user; required for ELS")
    parser.add_argument("--bands", type=int, default=1, metavar="B", help="of banded noise; --rate stays the average")
    for name, details in _QUANTITY_FLAGS.items():
        if name != unknown:
            parser.add_argument(f"--{name}", required=True, **details)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags as keywords for the accountant's functions."""
    from accounting import AccountingError, sampling_method

    if args.group_size is None and sampling_method(args.method).group_size_affects_epsilon:
        raise AccountingError("--group-size is missing: ELS needs the most examples that one user keeps.")
    names = "method", "rate", "steps", "delta", "noise_multiplier", "epsilon", "bands"
    given = {name: getattr(args, name) for name in names if name in args}
    return given | {"group_size": 1 if args.group_size is None else args.group_size}


def _cost(settings: dict[str, Any]) -> Result:
    """Returns the ε and the risk of a run."""
    from accounting.accountant import epsilon, risk

    return {"epsilon": epsilon(**settings), "risk": risk(**settings)}


def _epsilon(args: argparse.Namespace) -> Result:
    import accounting

    settings = _settings(args)
    result = settings | _cost(settings)
    if args.compare:
        delta = settings.pop("delta")
        bands = settings.pop("bands")
        coefficients = accounting.best_coefficients(bands, args.steps) if bands > 1 else ()
        (mechanism,) = accounting.Mechanism(divisor=1, band_coefficients=coefficients, **settings).segments()
        for name in _LOOSER_BOUNDS:
            bound = getattr(accounting, name)(mechanism, delta)
            result[name] = bound if math.isfinite(bound) else None
    return result


def _calibrate(args: argparse.Namespace) -> Result:
    from accounting import calibrate

    settings = _settings(args)
    settings["noise_multiplier"] = calibrate(**settings)
    target = settings.pop("epsilon")
    return settings | _cost(settings) | {"target_epsilon": target}


def _delta(args: argparse.Namespace) -> Result:
    from accounting import delta

    settings = _settings(args)
    return settings | {"delta": delta(**settings)}


def _steps(args: argparse.Namespace) -> Result:
    from accounting import steps
    from accounting.risk import curve_of_point

    settings = _settings(args)
    settings["steps"] = steps(**settings)
    target = settings.pop("epsilon")
    cost = _cost(settings) if settings["steps"] else {"epsilon": 0.0, "risk": curve_of_point(0, 0).risk()}
    return settings | cost | {"target_epsilon": target}


def _show_epsilon(result: Result) -> str:
    from accounting import round_up

    # σ and δ are printed in full: σ is the user's own, or one that `calibrate` has already rounded up.
    lines = [
        f"ε = {round_up(result['epsilon']):g} at δ = {result['delta']}, "
        f"with noise multiplier σ = {result['noise_multiplier']}",
        *risk_lines(result),
    ]
    for name, title in _LOOSER_BOUNDS.items():
        if name in result:
            bound = "no value at this σ" if result[name] is None else f"ε = {round_up(result[name]):g}"
            lines.append(f"For comparison, {title} gives {bound}")
    return "\n".join(lines)


def _show_delta(result: Result) -> str:
    from accounting import round_up

    return (
        f"δ = {round_up(result['delta']):g} at ε = {result['epsilon']}, "
        f"with noise multiplier σ = {result['noise_multiplier']}"
    )


def _show_steps(result: Result) -> str:
    if not result["steps"]:
        return f"Even one step costs more than ε = {result['target_epsilon']:g}. Raise the noise, or lower the rate."
    return f"{result['steps']:,} steps: {_show_epsilon(result)}"
