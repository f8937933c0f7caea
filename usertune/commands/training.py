"""`usertune train`, `spent`, `compile` and `verify`: making a run, and checking what it cost."""

import argparse

from usertune import api
from usertune.commands import AddCommand, Result, add_experiment_flag
from usertune.commands.phrases import describe_guarantee, describe_ledger, risk_lines


def register(add_command: AddCommand) -> None:
    train = add_command("train", "pretrain or fine-tune a model; the same command resumes", _train, _show_training)
    train.add_argument("config", help="a YAML file")
    train.add_argument("overrides", nargs="*", metavar="key=value", help="such as privacy.epsilon=4")
    train.add_argument("--out", required=True, metavar="RUN", help="the run's folder")
    train.add_argument(
        "--only-copy",
        action="store_true",
        help="resume a copied run: you vouch that no other copy will finish",
    )
    add_experiment_flag(train)

    spent = add_command("spent", "show the ε that a run has spent so far", _spent, _show_spending)
    spent.add_argument("path", metavar="RUN")

    compiler = add_command("compile", "compile a config's step for a TPU slice, without one", _compile, _show_memory)
    compiler.add_argument("config", help="a YAML file")
    compiler.add_argument("overrides", nargs="*", metavar="key=value", help="such as execution.mesh.fsdp=4")
    compiler.add_argument("--topology", required=True, help="a generation and its chips, such as v3:4x4 or v5e:8x8")

    verify = add_command(
        "verify", "recompute ε and check the files' hashes; add up several runs", _verify, _show_verification
    )
    verify.add_argument("paths", nargs="+", metavar="RUN", help="a run or its release")


def _train(args: argparse.Namespace) -> Result:
    overrides = [*args.overrides, *args.passthrough]
    return api.train(args.config, *overrides, out=args.out, only_copy=args.only_copy, experiment=args.experiment)


def _spent(args: argparse.Namespace) -> Result:
    return api.spent(args.path)


def _compile(args: argparse.Namespace) -> Result:
    from trainer.config_file import load_config

    config = load_config(args.config, [*args.overrides, *args.passthrough])
    from trainer.step.tpu_compiler import compile_step

    return compile_step(config, args.topology)


def _verify(args: argparse.Namespace) -> Result:
    return api.verify(*args.paths, *args.passthrough)


def _show_training(result: Result) -> str:
    trained = f"Trained for {result['steps']:,} steps. {describe_guarantee(result)}"
    return "\n".join([trained, *risk_lines(result), *describe_ledger(result), f"The model is in {result['release']}."])


def _show_spending(result: Result) -> str:
    from accounting import round_up

    if result["diverged"]:
        text = f"The run diverged, and all of its budget counts as spent. {describe_guarantee(result)}"
        return "\n".join([text, *risk_lines(result)])
    text = f"Saved after {result['steps_done']:,} of {result['steps']:,} steps. {describe_guarantee(result)}"
    if result["guarantee"] and result["steps_done"] < result["steps"]:
        text += f" At the end ε will be {round_up(result['final_epsilon']):g}."
    return "\n".join([text, *risk_lines(result)])


def _show_memory(result: Result) -> str:
    gibibyte = 2**30
    needed = result["bytes_per_device"] / gibibyte
    capacity = result["capacity_per_device"] / gibibyte
    return (
        f"{result['parameters']:,} parameters on {result['devices']} devices ({result['topology']}), at microbatch "
        f"size {result['microbatch_size']}{', rematerialised' if result['remat'] else ''}.\n"
        f"The step {'fits' if result['fits'] else 'does not fit'}: it needs {needed:.2f} GiB on each device, "
        f"which has {capacity:g} ({result['bytes_per_chip'] / gibibyte:.2f} GiB a chip). It was compiled, not run."
    )


def _show_verification(result: Result) -> str:
    together = f"The {result['runs']} runs together: " if result["runs"] > 1 else ""
    return "\n".join([f"{together}{describe_guarantee(result)}", *risk_lines(result), result["checked"]])
