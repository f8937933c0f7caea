"""Whole runs: how memory and compilations grow, and how long the device waits. Exits 1 if a target is missed.

The model is tiny, so that the input and the cohort weigh as much as they ever can.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.training.measuring import MODEL, Verdict, own_process, peak_gigabytes, report


class Run(NamedTuple):
    gigabytes: float
    compilations: int
    waiting_share: float


def _train(data: str, tokenizer: str, cohort_size: int, steps: int) -> Run:
    import jax

    import usertune

    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    config = {
        "data": data,
        "model": {"tokenizer": tokenizer, "layers": 1, "width": 16, "heads": 1, "sequence_length": 128},
        "privacy": {"method": "uls", "noise_multiplier": 1, "cohort_size": cohort_size},
        "training": {"steps": steps},
        "execution": {"compilation_cache": False, "buckets": 8},
    }
    with tempfile.TemporaryDirectory() as folder:
        usertune.train(config, out=folder)
        files = sorted(Path(folder).glob("private/metrics/*"))
        records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    # Every wait counts, against steps as short as the shortest, so that compiling does not flatter the share.
    waiting = sum(record["seconds_waiting"] for record in records)
    working = sum(record["tokens"] for record in records) * min(one["seconds"] / one["tokens"] for one in records)
    return Run(peak_gigabytes(), sum(event.endswith("backend_compile_duration") for event in events), waiting / working)


def train(data: str, tokenizer: str, cohort_size: int, steps: int) -> Run:
    with own_process() as process:
        run = process.submit(_train, data, tokenizer, cohort_size, steps).result()
    print(f"Cohort {cohort_size:,}, {steps} steps: {run.gigabytes:.2f} GB, {run.compilations} compilations", flush=True)
    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared Stack Exchange dataset")
    data = parser.parse_args().data
    short, long, large = train(data, MODEL, 64, 4), train(data, MODEL, 64, 32), train(data, MODEL, 2048, 1)
    return report(
        [
            Verdict("The share of the time that the device waits", long.waiting_share, "at most", 0.02),
            Verdict("Peak memory at 32 times the cohort", large.gigabytes / short.gigabytes, "at most", 1.1),
            Verdict("Compilations at 8 times the steps", long.compilations / short.compilations, "at most", 1),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
