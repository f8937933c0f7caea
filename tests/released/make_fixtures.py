"""Makes tests/released/v1/. It must be run from a checkout of the released commit, a23713e.

Copy this folder into that checkout without v1/, give interface.py that commit's internal names, and run:

    python -m tests.released.make_fixtures

All the text is generated. The runs without a seed come out differently each time.
"""

import contextlib
import json
import os
import random
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from ruamel.yaml import YAML

import tests.conftest  # noqa: F401  It sets the environment that the tests run in.
import usertune
from pipelines.dataset import DataError
from pipelines.fetching import origin
from pipelines.fetching.publications import PUBLICATIONS
from tests import loopback, tiny
from tests.publisher import Publisher
from tests.released import stored
from tests.released.interface import current_interface
from tests.trainer.interruption import interrupt

COMMON = {
    "data": "./datasets/users",
    "model": {"name": "./base", "sequence_length": tiny.LENGTH},
    "training": {"steps": 4, "learning_rate": 0.01},
    "execution": {"mesh": {"data": 1}, "microbatch_size": 4, "buckets": 1},
}
LORA = {"tuning": {"method": "lora", "rank": 2}}
ULS = {"method": "uls", "noise_multiplier": 1.0, "cohort_size": 12, "group_size": 2}
CONFIGS = {
    "finished": LORA | {"privacy": {"method": "uls", "epsilon": 2, "cohort_size": 12, "group_size": 2}},
    "classifier": {
        "data": "./datasets/labels",
        "model": {"name": "./classifier-base", "sequence_length": tiny.LENGTH},
        "task": {"kind": "classification", "labels": tiny.LABELS},
        "tuning": {"method": "adapter", "bottleneck": 2},
        "privacy": {"method": "els", "level": "example", "noise_multiplier": 1.0, "batch_size": 8},
    },
    "seeded-uls": {"privacy": ULS | {"seed": 7}},
    "seeded-els": {
        "tuning": {"method": "lora"},
        "privacy": {"method": "els", "noise_multiplier": 1.0, "batch_size": 12, "group_size": 2, "seed": 7},
    },
    "secret-key": LORA | {"privacy": ULS | {"clipping": "adaptive", "count_noise": 2.0}},
    "pretraining": {
        "data": "./datasets/corpus",
        "model": {"tokenizer": "./vocabulary", "layers": 1, "width": 8, "heads": 1, "sequence_length": tiny.LENGTH},
        "privacy": {"method": "none", "batch_size": 4},
        "training": {"steps": 4, "learning_rate": 0.01, "optimizer": "adafactor"},
    },
    "to-plan": LORA,
    "sweep": LORA | {"sweep": {"epsilons": [2], "budgets": [12], "group_sizes": [2]}},
}
PLAN = "plan datasets/users --epsilon 8 --steps 4 --budget 8 --share 0.5 --config configs/to-plan.yaml"
# What the tests run on the stored files. results.json keeps what each printed.
COMMANDS = [
    *(f"inspect datasets/{name}" for name in ("users", "chats", "labels", "corpus")),
    *(f"rebuild datasets/{name} --out rebuilt/{name}" for name in ("users", "chats", "labels", "corpus")),
    "prepare table raw/users.csv --out prepared --unit person --validation-share 0.15 --test-share 0.15",
    "vocab datasets/corpus --size 160 --out fitted",
    "verify runs/finished",
    "report runs/finished",
    "evaluate runs/finished",
    "generate runs/finished --prompt 'w1 w2' --max-new-tokens 5",
    "train configs/finished.yaml --out runs/finished",
    "train configs/finished.yaml model.name=./runs/finished --out child",
    "verify classifier-release",
    "generate classifier-release --prompt 'w1 w2'",
    "spent runs/seeded-uls",
    "train configs/seeded-uls.yaml --out runs/seeded-uls",
    "evaluate runs/seeded-uls",
    "train configs/seeded-els.yaml --out fresh-els",
    "evaluate fresh-els",
    "train configs/secret-key.yaml --out runs/secret-key --only-copy",
    "evaluate runs/secret-key",
    "train configs/pretraining.yaml --out runs/pretraining",
    "evaluate runs/pretraining",
    "train plan.yaml --out planned",
    PLAN,
    "sweep configs/sweep.yaml --out sweep",
    "report sweep",
    "scaling query scaling --compute 3e8 --epsilon 4 --users 200",
]


def write_raw_inputs():
    rng, people = random.Random(0), tiny.people(60)
    rows = [f"{user},{text}\n" for user, texts in people.items() for text in texts]
    Path("raw").mkdir()
    Path("raw/users.csv").write_text("".join(["user,text\n", *rows, rows[0], ",w1 w2\n"]))

    def chat(number):
        turns = [("user", f"Question {number}: où est ma commande ?"), ("assistant", f"Answer {number}")]
        return {
            "user": f"customer{number // 2}",
            "messages": [{"role": role, "content": content} for role, content in turns],
            "date": f"2024-01-{number + 1:02}T09:30:00Z",
            "url": f"https://example.com/chats/{number}",
            "topic": ["orders", "refunds"][number % 2],
            "channel": "web",
        }

    sentences = sorted({tiny.sentence(rng, rng.randint(1, 20)) for _ in range(30)})
    pages = [" ".join(rng.choices(tiny.WORDS, k=rng.randint(5, 30))) for _ in range(30)]
    pages += [max(people["user0"], key=len), pages[0]]
    sites = ["example.com"] * 7 + ["example.org"]
    files = {
        "chats": map(chat, range(8)),
        "labels": ({"text": text, "label": tiny.for_every_task(text).label} for text in sentences),
        "corpus": ({"text": text, "url": f"https://{sites[-n % 8]}/{n}"} for n, text in enumerate(pages)),
    }
    for name, records in files.items():
        Path(f"raw/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def make_datasets():
    held_out, none_held_out = ({"validation_share": share, "test_share": share} for share in (0.15, 0))
    usertune.prepare("table", "raw/users.csv", "datasets/users", unit="person", **held_out)
    fields = {"messages_field": "messages", "date_field": "date", "label_field": "topic", "keep_field": "channel"}
    usertune.prepare("table", "raw/chats.jsonl", "datasets/chats", shard_bytes=1200, **fields, **none_held_out)
    labelled = {"example_level": True, "label_field": "label"}
    usertune.prepare("table", "raw/labels.jsonl", "datasets/labels", **labelled, **none_held_out)
    filters = {"against": "datasets/users", "exclude_domains": "example.org"}
    usertune.decontaminate("raw/corpus.jsonl", "datasets/corpus", **filters, **held_out)
    usertune.vocab("datasets/corpus", "vocabulary", size=160)


def make_runs():
    for folder in ("base", "classifier-base", "configs"):
        Path(folder).mkdir()
    tiny.write_base(Path("base"))
    tiny.write_base(Path("classifier-base"), "roberta")
    for name, settings in CONFIGS.items():
        YAML(typ="safe", pure=True).dump(COMMON | settings, Path(f"configs/{name}.yaml"))

    usertune.train("configs/finished.yaml", out="runs/finished")
    usertune.evaluate("runs/finished")
    usertune.personalize("runs/finished")
    usertune.audit("runs/finished", canaries=40, secrets=["w1 w{2}"], candidates=4)
    for name in ("seeded-uls", "secret-key", "pretraining"):
        interrupt(f"configs/{name}.yaml", out=f"runs/{name}", after=2)

    # As it is once published, with neither its private/ nor its starting model.
    usertune.train("configs/classifier.yaml", out="classifier")
    shutil.move("classifier/release", "classifier-release")
    shutil.rmtree("classifier")
    shutil.rmtree("classifier-base")
    Path("configs/classifier.yaml").unlink()


def make_plan_sweep_and_grid():
    stored.run(PLAN)
    usertune.sweep("configs/sweep.yaml", out="sweep")
    grid = {
        "model": {"tokenizer": "./base", "layers": 1, "heads": 1, "sequence_length": tiny.LENGTH},
        "training": {"steps": 40, "learning_rate": 0.01},
        "scaling": {
            "models": [{"width": width} for width in (4, 8, 16)],
            "noise_batch_ratios": [0.01, 0.05, 0.25],
            "batch_size": 8,
        },
    }
    usertune.scaling_grid(COMMON | grid, out="scaling")
    shutil.rmtree("scaling/runs")


def make_download():
    """Leaves one file whole, with its receipt, and a second cut off after 100 of its 300 bytes."""
    with (
        mock.patch.dict(os.environ, no_proxy=loopback.HOST),
        mock.patch.multiple(origin, BACKOFF_SECONDS=0, CHUNK_BYTES=10),
        loopback.only_own_servers(),
        Publisher() as publisher,
    ):
        publisher.files = dict.fromkeys(PUBLICATIONS["ccnews"].paths, b"0123456789" * 30)
        usertune.fetch("ccnews", "download", files=1, mirror=publisher.url)
        publisher.cuts = [100] + [0] * origin.RETRIES
        with contextlib.suppress(DataError):
            usertune.fetch("ccnews", "download", files=2, mirror=publisher.url)
    for receipt in Path("download").rglob("*.receipt"):
        receipt.write_text(receipt.read_text().replace(publisher.url, "https://mirror.invalid"))


def store_files(folder):
    as_written = stored.contents(folder)
    stored.relocate(folder, str(folder), stored.PLACEHOLDER)
    shutil.copytree(folder, stored.V1 / "files")
    stored.relocate(folder, stored.PLACEHOLDER, str(folder))
    assert stored.contents(folder) == as_written, "the tests would not get the bytes that usertune wrote"


def store_results(folder):
    results = json.dumps({command: stored.run(command) for command in COMMANDS}, indent=1)
    (stored.V1 / "results.json").write_text(results.replace(str(folder), stored.PLACEHOLDER) + "\n")
    shutil.copy("runs/seeded-uls/release/model.safetensors", stored.V1 / "seeded-uls.safetensors")


def store_interface():
    """Writes JSON with a line for each member."""
    groups = []
    for group, members in current_interface().items():
        lines = ",".join(f"\n    {json.dumps(name)}: {json.dumps(facts)}" for name, facts in members.items())
        groups.append(f"  {json.dumps(group)}: {{{lines}\n  }}")
    (stored.V1 / "interface.json").write_text("{\n" + ",\n".join(groups) + "\n}\n")


def main():
    stored.V1.mkdir()
    store_interface()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_raw_inputs()
        make_datasets()
        make_runs()
        make_plan_sweep_and_grid()
        make_download()
        store_files(Path.cwd())
        store_results(Path.cwd())


if __name__ == "__main__":
    main()
