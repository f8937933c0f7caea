"""`usertune demo`: its flag, and the table and next steps that it prints."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

from usertune.commands import AddCommand, Result


def register(add_command: AddCommand) -> None:
    demo = add_command("demo", "run everything on a synthetic support inbox, with no download", _run, _show)
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="default runs/demo")


def _run(args: argparse.Namespace) -> Result:
    from trainer.hardware.devices import configure_allocator

    configure_allocator()
    from usertune.demo.workflow import run_demo

    return run_demo(args.out)


def _show(result: Result) -> str:
    from accounting import round_up

    (secret,) = result["none"]["audit"]["extraction"]["secrets"]

    messages = "\n".join(f"  {' '.join(text.split())}" for text in result["synthesized"]["texts"])
    # Under `make demo`, the environment is not active.
    command = "usertune" if shutil.which("usertune") else shlex.quote(sys.argv[0])
    return f"""
A synthetic inbox: {result["examples"]:,} messages from {result["users"]:,} invented customers, in {result["out"]}.
One of them keeps writing "{secret["prompt"]}{secret["secret"]}".

  model        loss    ε       user inference        "{secret["prompt"]}..."
  pretrained   {result["base_loss"]:.3f}
{_model_row("none", result["none"])}
{_model_row("uls", result["uls"])}
{_model_row("els", result["els"])}

The loss is on customers that training never saw; lower is better. δ is {round_up(result["uls"]["delta"]):g}.
User inference guesses whose messages were trained on: its AUROC is 0.5 by chance, and 1 with certainty.
A model this small forgets ordinary customers even without privacy. An attack that fails proves nothing.

The ULS model has written synthetic messages, which are as private as it is, in {result["synthesized"]["data"]}:
{messages}

Open the report in a browser: {result["report"]}

To do the same with your own CSV and a model from the hub:

  {command} prepare table mine.csv --user-field customer --text-field message --out data/mine
  {command} train {shlex.quote(result["starter_config"])} data=data/mine --out runs/mine
  {command} evaluate runs/mine
  {command} verify runs/mine"""


def _model_row(method: str, model: Result) -> str:
    """Returns the table's row for one fine-tuned model: its loss, its ε, and how the two attacks fared."""
    from accounting import round_up

    title = method.upper() if model["epsilon"] else "not private"
    epsilon = f"{round_up(model['epsilon']):g}" if model["epsilon"] else "∞"
    inference = model["audit"]["inference"]["calibrated"]
    low, high = inference["auroc_interval"]
    auroc = f"{inference['auroc']:.2f} ({low:.2f} to {high:.2f})"
    (secret,) = model["audit"]["extraction"]["secrets"]
    leak_mark = "   <- the secret" if secret["extracted"] else ""
    return f"  {title:<13}{model['loss']:<8.3f}{epsilon:<8}{auroc:<22}{secret['completion']}{leak_mark}"
