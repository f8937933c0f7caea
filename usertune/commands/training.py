"""train, spent, compile and verify."""

import argparse
import re

from usertune import api
from usertune.commands import Add, Result

# Model output may repeat users' text, which must not steer the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def register(add: Add) -> None:
    train = add("train", "pretrain or fine-tune a model; the same command resumes", _train, _show_training)
    train.add_argument("config", help="a YAML file")
    train.add_argument("overrides", nargs="*", metavar="key=value", help="such as privacy.epsilon=4")
    train.add_argument("--out", required=True, metavar="RUN", help="the run's folder")
    train.add_argument(
        "--only-copy",
        action="store_true",
        help="resume a copied run: you vouch that no other copy will finish",
    )

    spent = add("spent", "show the ε that a run has spent so far", _spent, _show_spending)
    spent.add_argument("path", metavar="RUN")

    compiler = add("compile", "compile a config's step for a TPU slice, without one", _compile, _show_memory)
    compiler.add_argument("config", help="a YAML file")
    compiler.add_argument("overrides", nargs="*", metavar="key=value", help="such as execution.mesh.fsdp=4")
    compiler.add_argument("--topology", required=True, help="a generation and its chips, such as v3:4x4 or v5e:8x8")

    verify = add("verify", "recompute ε and check the files' hashes; add up several runs", _verify, _show_proof)
    verify.add_argument("paths", nargs="+", metavar="RUN", help="a run or its release")


def _train(args: argparse.Namespace) -> Result:
    return api.train(args.config, *args.overrides, *args.passthrough, out=args.out, only_copy=args.only_copy)


def _spent(args: argparse.Namespace) -> Result:
    return api.spent(args.path)


def _compile(args: argparse.Namespace) -> Result:
    from trainer.config_file import load_config

    config = load_config(args.config, [*args.overrides, *args.passthrough])
    from trainer.step.tpu_compiler import compile_step

    return compile_step(config, args.topology)


def _verify(args: argparse.Namespace) -> Result:
    return api.verify(*args.paths, *args.passthrough)


def inert(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def guarantee_of(result: Result) -> str:
    from accounting import round_up

    if not result["guarantee"]:
        return f"No guarantee. {' '.join(result['why_no_guarantee'])}"
    epsilon, delta = round_up(result["epsilon"]), round_up(result["delta"])
    if result["level"] == "example":
        return f"ε = {epsilon:g}, δ = {delta:g} for each single example. That is not a guarantee for users."
    return f"ε = {epsilon:g}, δ = {delta:g} for each user ({inert(result['unit'])})."


def _show_training(result: Result) -> str:
    return f"Trained for {result['steps']:,} steps. {guarantee_of(result)}\nThe model is in {result['release']}."


def _show_spending(result: Result) -> str:
    from accounting import round_up

    unfinished = result["guarantee"] and result["steps_done"] < result["steps"]
    end = f" At the end ε will be {round_up(result['final_epsilon']):g}." if unfinished else ""
    return f"Saved after {result['steps_done']:,} of {result['steps']:,} steps. {guarantee_of(result)}{end}"


def _show_memory(result: Result) -> str:
    needed, capacity = (result[name] / 2**30 for name in ("bytes_per_device", "capacity_per_device"))
    return (
        f"{result['parameters']:,} parameters on {result['devices']} devices ({result['topology']}), at microbatch "
        f"size {result['microbatch_size']}{', rematerialised' if result['remat'] else ''}.\n"
        f"The step {'fits' if result['fits'] else 'does not fit'}: it needs {needed:.2f} GiB on each device, "
        f"which has {capacity:g} ({result['bytes_per_chip'] / 2**30:.2f} GiB a chip). It was compiled, not run."
    )


def _show_proof(result: Result) -> str:
    together = f"The {result['runs']} runs together: " if result["runs"] > 1 else ""
    return f"{together}{guarantee_of(result)}\n{result['checked']}"
