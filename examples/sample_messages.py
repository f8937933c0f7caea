"""Writes the tutorial's CSV: support messages from 2,000 invented customers. It is the same every time.

python examples/sample_messages.py data/messages.csv
"""

import argparse
import csv
import random
from pathlib import Path

from usertune.demo.text import invent_customers, messages_of

CUSTOMERS = 2000


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a CSV of support messages from invented customers.")
    parser.add_argument("out", type=Path, help="the file to write, which must not exist")
    out = parser.parse_args().out
    if out.exists():
        parser.error(f"{out} already exists. Delete it, or name another file.")

    rng = random.Random(0)
    rows = list(messages_of(invent_customers(CUSTOMERS, rng), rng))
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["customer", "message"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {len(rows):,} messages from {CUSTOMERS:,} invented customers to {out}.")


if __name__ == "__main__":
    main()
