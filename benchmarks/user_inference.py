"""Attacks three models of real users with user inference, and prints the table of docs/results/methods.md. It resumes.

All three compute about as many gradients. Two are trained on a few hundred users, without privacy and with it. The
third has no privacy either, but spreads its steps over all the users, and so reads little of anyone's text.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

import usertune
from pipelines.dataset import open_dataset
from pipelines.dataset.writer import write_dataset
from trainer.privacy.risk import risk_of
from trainer.runs.run_folder import RunFolder

EPSILON = 8
_BATCH_SIZE = 16
_COHORT_SIZE = 32
# As many as the attack scores by default.
_MAX_EXAMPLES_PER_USER = 4
_EXAMPLES_FOR_LOSS = 300
_COLUMNS = (
    "Model",
    "Passes",
    "Held-out loss",
    "AUROC, plain",
    "AUROC, calibrated",
    "Found at 1%",
    "Found at 10%",
    "Risk bound at 1%, 10%",
)


def write_datasets(data: Path, out: Path, users: int) -> None:
    """Writes the datasets `few` and `all`, which hold out the same users. Chance alone decides who is in which part."""
    dataset, rng = open_dataset(str(data)), np.random.default_rng(0)
    split = dataset.split("train")
    people = []
    for user in rng.permutation(split.users).tolist():
        numbers = rng.permutation(split.examples_per_user[user])[:_MAX_EXAMPLES_PER_USER]
        people.append((str(user), list(split.stream_user(user, numbers))))
    outsiders, others = dict(people[:users]), people[users:]
    for name, members in {"few": others[:users], "all": others}.items():
        if not (out / name).exists():
            write_dataset(out / name, {"train": dict(members), "validation": outsiders}, "user")


def configs(out: Path, model: str, length: int) -> dict[str, dict[str, Any]]:
    """Returns each run's config by its name. Their gradients are those of one pass over the few users' examples."""
    gradients = open_dataset(str(out / "few")).split("train").examples
    steps = math.ceil(gradients / _BATCH_SIZE)
    shared = {"data": out / "few", "model": {"name": model, "sequence_length": length}, "execution": {"buckets": 1}}
    without_privacy = shared | {
        "tuning": {"method": "lora", "rank": 8, "targets": ["c_attn", "c_proj", "c_fc"]},
        "privacy": {"method": "none", "batch_size": _BATCH_SIZE},
        "training": {"steps": steps, "learning_rate": 0.003, "warmup_steps": steps // 10, "decay": "linear"},
    }
    private = shared | {
        "tuning": {"method": "lora", "rank": 4},
        "privacy": {"method": "uls", "epsilon": EPSILON, "cohort_size": _COHORT_SIZE, "clip_norm": 0.1},
        "training": {"steps": math.ceil(gradients / _COHORT_SIZE), "learning_rate": 0.01},
    }
    return {
        "no-privacy": without_privacy,
        "private": private,
        "no-privacy-all-users": without_privacy | {"data": out / "all"},
    }


def measure(config: dict[str, Any], run: Path, users: int) -> dict[str, Any]:
    """Trains, scores and attacks one run, unless its results lie beside it already."""
    stored = run.with_suffix(".json")
    if not stored.is_file():
        usertune.train(config, out=run)
        results = {
            "inference": usertune.audit(run, attacks=["inference"], users=users, seed=0)["inference"],
            "scores": usertune.evaluate(run, max_examples=_EXAMPLES_FOR_LOSS),
            "risk": risk_of(RunFolder(run).read_spec().charges),
        }
        stored.write_text(json.dumps(results))
    return json.loads(stored.read_text())


def table_row(name: str, results: dict[str, Any]) -> str:
    """Returns a run's row. The shares found are those of the calibrated score."""
    inference, scores, risk = results["inference"], results["scores"], results["risk"]

    def auroc(attack: dict[str, Any]) -> str:
        low, high = attack["auroc_interval"]
        return f"{attack['auroc']:.3f} ({low:.3f} to {high:.3f})"

    calibrated = inference["calibrated"]
    cells = [
        name,
        f"{inference['passes']:.2f}",
        f"{scores['loss']:.3f}, from {scores['base_loss']:.3f}",
        auroc(inference),
        auroc(calibrated),
        f"{calibrated['tpr_at_1_percent_fpr']:.1%}",
        f"{calibrated['tpr_at_10_percent_fpr']:.1%}",
        f"{risk['0.01']:.1%}, {risk['0.1']:.1%}" if risk else "none",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a prepared dataset of texts")
    parser.add_argument("--out", type=Path, default=Path("runs/user-inference"))
    parser.add_argument("--users", type=int, default=400, help="the members, and as many outsiders")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="one of the GPT-2 family")
    parser.add_argument("--length", type=int, default=32, help="the tokens of an example that are trained and scored")
    args = parser.parse_args()
    write_datasets(args.data, args.out, args.users)
    print(f"| {' | '.join(_COLUMNS)} |\n" + "|---" * len(_COLUMNS) + "|")
    for name, config in configs(args.out, args.model, args.length).items():
        print(table_row(name, measure(config, args.out / name, args.users)), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
