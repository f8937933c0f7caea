"""Samples and reads cohorts from a generated dataset of a million users. Exits 1 if a target is missed."""

import argparse
import random
import statistics
import string
import sys
import tempfile
import time

from accounting import Mechanism
from benchmarks.training.measuring import Verdict, own_process, peak_gigabytes, report
from pipelines.dataset import open_dataset
from pipelines.dataset.writer import write_dataset
from trainer.privacy.sampling import private_sampler
from trainer.privacy.secret import Secret

COHORT, GROUP_SIZE, STEPS = 4096, 8, 20


def generate(folder: str, users: int) -> None:
    """Users have 1 to 39 examples, 20 on average, of about 100 bytes."""
    rng = random.Random(0)
    texts = ["".join(rng.choices(string.ascii_lowercase + "     ", k=rng.randint(20, 180))) for _ in range(39)]
    histories = [texts[:count] for count in range(1, 40)]
    write_dataset(folder, {"train": {str(user): histories[user % 39] for user in range(users)}}, "person", shards=64)


def read_cohorts(folder: str) -> tuple[float, float]:
    began = time.perf_counter()
    split = open_dataset(folder).split("train")
    print(f"{split.users:,} users and {split.examples:,} examples open in {time.perf_counter() - began:.1f} s")
    sampler = private_sampler(
        split, Mechanism("uls", COHORT / split.users, COHORT, GROUP_SIZE, 1, STEPS), Secret.fresh()
    )
    seconds = []
    for step in range(STEPS):
        began = time.perf_counter()
        examples = split.read([(draw.user, example) for draw in sampler(step) for example in draw.examples])
        seconds.append(time.perf_counter() - began)
    print(f"A cohort has about {len(examples):,} examples, and takes {min(seconds):.2f} to {max(seconds):.2f} s")
    return statistics.median(seconds), peak_gigabytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    users = parser.parse_args().users
    with tempfile.TemporaryDirectory() as folder:
        with own_process() as writer:
            writer.submit(generate, folder, users).result()
        with own_process() as reader:
            seconds, gigabytes = reader.submit(read_cohorts, folder).result()
    return report(
        [
            Verdict(f"Seconds to sample and read a cohort of {COHORT:,}", seconds, "at most", 0.5),
            Verdict("The reader's peak memory, in GB", gigabytes, "at most", 1),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
