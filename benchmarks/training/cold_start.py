"""Whole runs of `usertune train`, from a new process and an empty compilation cache. Exits 1 if a target is missed.

A short LoRA run takes turns with a plain Opacus script of the same work. Then a deep model takes two steps with all
its weights, which is nearly all loading and compiling. The models are downloaded beforehand.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.training import opacus_script
from benchmarks.training.measuring import MODEL, Verdict, median_at_least, ratios, report, time_process
from pipelines.dataset import open_dataset
from trainer.hardware import allocator
from trainer.models.locate import MODEL_FILES, locate

_CONFIGS = Path(__file__).parents[2] / "configs"
_DEEP_MODEL = "HuggingFaceTB/SmolLM2-135M"
_GROUP_SIZE, _RANK = 2, 4
# At a batch of 16 on 2 cores, 8 is as fast, and 2 and 16 are slower.
_PEER_MICROBATCH_SIZE = 4


def seconds_to_train(config: str, *overrides: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = time_process("-m", "usertune", "train", str(_CONFIGS / config), *overrides, f"--out={folder}/run")
    return seconds


def seconds_with_opacus(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = time_process(opacus_script.__file__, *arguments, folder, variables=allocator.ENVIRONMENT)
    return seconds


def race_short_run(data: str, model: str, steps: int, batch_size: int, length: int, repeats: int) -> Verdict:
    """Returns the speed of a whole ELS run over the Opacus script's, which gets our setting of glibc's allocator."""
    ours = [f"data={data}", f"model.name={model}", f"model.sequence_length={length}", f"tuning.rank={_RANK}"]
    ours += [f"privacy.batch_size={batch_size}", f"privacy.group_size={_GROUP_SIZE}", f"training.steps={steps}"]
    sizes = {"steps": steps, "batch-size": batch_size, "microbatch-size": _PEER_MICROBATCH_SIZE, "length": length}
    flags = [f"--{name}={value}" for name, value in (sizes | {"rank": _RANK}).items()]
    our_seconds, their_seconds = [], []
    with tempfile.NamedTemporaryFile("w", suffix=".json") as texts:
        json.dump(_capped_texts(data), texts)
        texts.flush()
        for _ in range(repeats):
            our_seconds.append(seconds_to_train("els.yaml", *ours))
            their_seconds.append(seconds_with_opacus(*flags, model, texts.name))
            print(f"{steps} steps: usertune {our_seconds[-1]:.0f} s, Opacus {their_seconds[-1]:.0f} s", flush=True)
    what = f"A whole run of {steps} steps of {batch_size}: speed over the Opacus script's"
    return median_at_least(what, ratios(their_seconds, our_seconds), 1.3)


def _capped_texts(data: str) -> list[str]:
    """Returns a pool like the one that ELS samples from: a few texts of each user."""
    split = open_dataset(data).split("train")
    counts = split.examples_per_user.clip(max=_GROUP_SIZE)
    places = [(user, index) for user, count in enumerate(counts) for index in range(count)]
    return [example.text for example in split.read(places)]


def time_deep_model(data: str, model: str, length: int) -> Verdict:
    """Returns the seconds of two steps of 8 users that tune all the weights."""
    settings = [f"model.name={model}", f"model.sequence_length={length}", "tuning={method: full}"]
    settings += ["privacy.cohort_size=8", "privacy.group_size=4", "training.steps=2", "training.learning_rate=1e-4"]
    seconds = seconds_to_train("uls.yaml", f"data={data}", *settings)
    return Verdict("Seconds for two steps of 8 users, with all of a deep model's weights", seconds, "at most", 120)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared Stack Exchange dataset")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for model in (MODEL, _DEEP_MODEL):
        locate(model, MODEL_FILES)
    short_run = race_short_run(args.data, MODEL, 40, args.batch_size, 64, args.repeats)
    return report([short_run, time_deep_model(args.data, _DEEP_MODEL, 128)])


if __name__ == "__main__":
    sys.exit(main())
