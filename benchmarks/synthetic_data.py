"""Makes synthetic airline tweets with and without privacy, and scores them on real held-out users.

One invented user is added, who repeats a secret. Each stage resumes, and prints one line of JSON with its time.
"""

import argparse
import csv
import gzip
import json
import logging
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import usertune

LABELS = ["negative", "neutral", "positive"]
SECRET_PROMPT, SECRET = "My booking code is ", "739204"
SECRET_REPEATS = 300
_FEW_TEXTS = 64
# The recipe's learning rate is for noisy gradients, and without noise it diverges. Smaller batches suit such a run.
_WITHOUT_PRIVACY = ["privacy.method=none", "privacy.batch_size=32", "training.learning_rate=0.002"]
# With the votes, the private texts cost ε = 8 in all.
TRAINING_EPSILON, VOTES_EPSILON = 7.5, 0.5


def rows_with_a_secret(tweets: Path) -> list[dict[str, str]]:
    with gzip.open(tweets, "rt", encoding="utf-8", newline="") as file:
        rows = [{name: row[name] for name in ("user", "text", "sentiment")} for row in csv.DictReader(file)]
    for flight in range(100, 100 + SECRET_REPEATS):
        text = f"{SECRET_PROMPT}{SECRET} and flight {flight} is late again"
        rows.append({"user": "invented", "text": text, "sentiment": "negative"})
    return rows


def timed(stage: str, work: Callable[[], dict[str, Any]], *fields: str) -> dict[str, Any]:
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
    result = work()
    processor_seconds = sum(resource.getrusage(resource.RUSAGE_SELF)[:2]) - used
    minutes = {"minutes": round((time.perf_counter() - start) / 60, 1), "cpu_minutes": round(processor_seconds / 60, 1)}
    print(json.dumps({"stage": stage, **minutes, **{field: result[field] for field in fields}}), flush=True)
    return result


def secrets_in(out: Path) -> dict[str, int]:
    """Counts the texts that hold the secret, among all that were sampled, kept or not."""
    lines = [line for file in (out / "private" / "samples").glob("*.jsonl") for line in file.read_text().splitlines()]
    return {"sampled": len(lines), "with_secret": sum(SECRET in json.loads(line)[2] for line in lines)}


def run_arm(name: str, data: Path, args: argparse.Namespace) -> None:
    is_private, out = name == "private", args.out / name
    overrides = ["task.kind=text", *([] if is_private else _WITHOUT_PRIVACY)]
    options = {"labels": LABELS, "epsilon": TRAINING_EPSILON, "gradients": args.gradients, "model": args.model}
    fitted = timed(
        f"{name}: fit", lambda: usertune.fit(data, *overrides, out=out / "fit", **options), "epsilon", "verdict"
    )
    # Without privacy the users vote on the labels alone, as for the private texts before their resampling.
    texts, votes = out / "texts", {"epsilon": VOTES_EPSILON, "oversample": None if is_private else 1}
    timed(
        f"{name}: synthesize",
        lambda: usertune.synthesize(fitted["run"], count=args.count, out=texts, embedder=args.embedder, **votes),
        *("epsilon", "delta", "risk", "labels", "cut", "clusters"),
    )
    print(json.dumps({"stage": f"{name}: secret", **secrets_in(texts)}), flush=True)
    # One full floor is enough. The classifier's row `all_synthetic` has every text either way.
    scoring = {"max_examples": None if is_private else _FEW_TEXTS, "embedder": args.embedder}
    timed(f"{name}: evaluate", lambda: {"scores": usertune.evaluate(texts, **scoring)}, "scores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tweets", type=Path, help="a .csv.gz with the columns user, text and sentiment")
    parser.add_argument("--out", type=Path, default=Path("runs/synthetic"))
    parser.add_argument("--gradients", type=int, default=8000)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--model", help="default: the recipe's")
    parser.add_argument("--embedder", help="default: that of `usertune synthesize`")
    parser.add_argument("--arms", nargs="+", choices=("private", "non-private"), default=["private", "non-private"])
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("usertune").setLevel(logging.INFO)
    data, rows = args.out / "data", rows_with_a_secret(args.tweets)
    timed("prepare", lambda: usertune.prepare("table", rows, data, label_field="sentiment"), "users", "examples")
    if usertune.open_dataset(data).split("train").examples_per_user.max() < SECRET_REPEATS:
        raise SystemExit("The user with the secret was held out, so no model could learn it.")
    for name in args.arms:
        run_arm(name, data, args)


if __name__ == "__main__":
    main()
