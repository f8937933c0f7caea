"""`usertune scaling run` and `usertune scaling query`."""

import argparse

from usertune import api
from usertune.commands import AddCommand, Result, add_experiment_flag, given_options

_REQUIRED_BY_QUERY = ("compute", "epsilon", "users")
_LEFT_OUT_PARTS = {
    "size": "each inner size",
    "ratio": "each inner ratio",
    "later_steps": "the second half of the steps",
}


def register(add_command: AddCommand) -> None:
    parser = add_command(
        "scaling", "run a grid of models and noise, or ask it for the best use of compute", _scaling, _show
    )
    parser.add_argument("action", choices=("run", "query"))
    parser.add_argument("path", metavar="CONFIG|GRID", help="to run, a YAML file; to query, the folder that it made")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--out", metavar="GRID", help="run: the grid's folder; the same command resumes")
    parser.add_argument("--compute", type=float, metavar="FLOPS", help="query: 6 × parameters × tokens")
    parser.add_argument("--epsilon", type=float, metavar="E", help="query: the privacy budget")
    parser.add_argument("--users", type=int, metavar="N", help="query: the training users")
    parser.add_argument("--delta", type=float, metavar="D", help="query: default users^-1.1")
    parser.add_argument("--extrapolate", action="store_true", help="query: up to ten times past the grid's steps")
    add_experiment_flag(parser)


def _scaling(args: argparse.Namespace) -> Result:
    from trainer.errors import TrainingError

    required_flags = ("out",) if args.action == "run" else _REQUIRED_BY_QUERY
    for name in required_flags:
        if getattr(args, name) is None:
            raise TrainingError(f"`usertune scaling {args.action}` needs --{name}.")
    if args.action == "run":
        return api.scaling_grid(args.path, *args.overrides, *args.passthrough, out=args.out, experiment=args.experiment)
    if args.overrides:
        raise TrainingError(f"`usertune scaling query` takes no {args.overrides[0]}. Use its options.")
    options = given_options(args, [*_REQUIRED_BY_QUERY, "delta", "extrapolate"])
    return api.scaling_query(args.path, **options)


def _show(result: Result) -> str:
    errors = [
        f"Leaving out {_LEFT_OUT_PARTS[name]} ({error['runs']} curves), the fit is off by "
        f"{error['rms']:.3f} nats (RMS), and at worst by {error['worst']:.3f}."
        for name, error in result["left_out_error"].items()
    ]
    if "grid" in result:
        return "\n".join([f"The curves are in {result['grid']}, which is as sensitive as the data.", *errors])
    lines = [f"{'parameters':>14}{'batch':>9}{'steps':>10}{'σ':>9}{'loss':>8}"]
    for candidate in result["candidates"]:
        remark = "  extrapolated" if candidate["extrapolated"] else ""
        lines.append(
            f"{candidate['parameters']:>14,}{candidate['batch_size']:>9,}{candidate['steps']:>10,}"
            f"{candidate['noise_multiplier']:>9g}{candidate['loss']:>8.3f}{remark}"
        )
    lines.append(f"The first is best. {sum(result['outside_the_grid'].values())} other choices lie outside the grid.")
    lines += errors
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n".join(lines)
