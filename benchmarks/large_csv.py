"""Times `usertune prepare table` on a large CSV of multi-line chat rows, and on a tenth of it.

Each run is a command of its own with default options, so imports count. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import csv
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from chat_rows import ChatRow, chat_rows

MOST_SECONDS, MOST_GIGABYTES, MOST_GROWTH = 600, 3, 12
LAYOUTS = {"row per example": [], "row per turn": ["--conversation-field", "conversation"]}


def generate(path: Path, rows: int) -> dict[str, tuple[int, int]]:
    """Returns the examples and users that each layout must give."""
    users, conversations = set(), set()
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(ChatRow._fields)
        for row in chat_rows(rows):
            writer.writerow(row)
            users.add(row.user)
            conversations.add(row.conversation)
    return {"row per example": (rows, len(users)), "row per turn": (len(conversations), len(users))}


def memory(process: psutil.Process) -> int:
    """The resident bytes of the launcher and its workers. Pages that they share count for each."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_info().rss
    return total


def peak_memory(command: list[Any], stdout: Any, every_seconds: float) -> int:
    """Runs a command to its end."""
    process, peak = psutil.Popen(command, stdout=stdout), 0
    while process.poll() is None:
        peak = max(peak, memory(process))
        time.sleep(every_seconds)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def prepare(path: Path, *options: str) -> dict[str, Any]:
    out = path.with_name("dataset")
    command = [sys.executable, "-m", "usertune", "prepare", "table", str(path), "--out", str(out), "--json", *options]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as printed:
        peak = peak_memory(command, printed, every_seconds=0.05)
        seconds = time.perf_counter() - start
        printed.seek(0)
        result = json.load(printed)
    shutil.rmtree(out)
    counts = {name: result[name] for name in ("kept", "examples", "users")}
    return counts | {"seconds": round(seconds, 1), "gigabytes": round(peak / 1e9, 2)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    whole = parser.parse_args().rows
    runs, passed = {}, True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chats.csv"
        for rows in (whole // 10, whole):
            expected = generate(path, rows)
            for layout, options in LAYOUTS.items():
                run = runs[layout, rows] = prepare(path, *options)
                is_right = (run["kept"], run["examples"], run["users"]) == (rows, *expected[layout])
                passed &= is_right and run["seconds"] < MOST_SECONDS and run["gigabytes"] < MOST_GIGABYTES
                facts = {"layout": layout, "rows": rows, "megabytes": round(path.stat().st_size / 1e6)}
                print(json.dumps(facts | run | {"counts_right": is_right}), flush=True)
    for layout in LAYOUTS:
        growth = runs[layout, whole]["seconds"] / runs[layout, whole // 10]["seconds"]
        passed &= growth <= MOST_GROWTH
        print(json.dumps({"layout": layout, "times_a_tenth": round(growth, 1)}))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
