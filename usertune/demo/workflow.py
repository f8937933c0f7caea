"""The demo's stages, each through the public API."""

import csv
import logging
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import usertune
from trainer.errors import TrainingError
from usertune.demo import text

log = logging.getLogger("usertune")

_CUSTOMERS = 4000
_ARTICLES = 6000
_SEQUENCE_LENGTH = 48
_EPSILON = 4
_SYNTHESIZED_MESSAGES = 200
# Equal compute: each takes about 20,000 gradients. Without noise, they do more in smaller steps.
_STEPS = {"uls": 80, "els": 80, "none": 320}
_PRIVACY_BY_METHOD: dict[str, dict[str, Any]] = {
    "uls": {"epsilon": _EPSILON, "cohort_size": 128, "group_size": 2},
    "els": {"epsilon": _EPSILON, "batch_size": 256, "group_size": "median"},
    "none": {"batch_size": 64},
}
_TITLES = {"uls": "with ULS", "els": "with ELS", "none": "without privacy"}
_NOTICE_FILE = "SYNTHETIC.txt"
_STARTER_CONFIG = """\
# A start for your own data. Each key can also be set on the command line, as key=value.
data: data/mine
model: {name: distilbert/distilgpt2, sequence_length: 64}
tuning: {method: lora, rank: 4}
privacy: {method: uls, epsilon: 8, cohort_size: 64, group_size: 1, clip_norm: 0.1}
training: {steps: 40, optimizer: adam, learning_rate: 0.01}
"""


def run_demo(out: Path) -> dict[str, Any]:
    """Generates an inbox, fine-tunes three models on it, attacks them and writes a report. The same call resumes."""
    _mark_as_demo_folder(out)
    log.info("1/7 Generating a synthetic support inbox and public articles. None of these people exist.")
    secret, messages_with_secret = text.messages_of_the_regular(random.Random(3))
    customers = text.invent_customers(_CUSTOMERS, random.Random(0))
    _write_csv(out / "inbox.csv", [*text.messages_of(customers, random.Random(1)), *messages_with_secret])
    _write_csv(out / "articles.csv", text.public_articles(_ARTICLES, random.Random(2)))

    log.info("2/7 Partitioning the inbox by customer, with Beam.")
    inbox = usertune.prepare(
        "table", out / "inbox.csv", out / "inbox", user_field="customer", text_field="message", unit="customer"
    )
    usertune.prepare("table", out / "articles.csv", out / "articles", text_field="text", public=True)

    log.info("3/7 Fitting a vocabulary and pretraining a small model, on the public articles alone.")
    if not (out / "vocabulary" / "tokenizer.json").is_file():
        usertune.vocab(out / "articles", out / "vocabulary", size=512)
    shape = {"tokenizer": out / "vocabulary", "layers": 2, "width": 64, "heads": 4, "sequence_length": _SEQUENCE_LENGTH}
    pretraining = {
        "data": out / "articles",
        "model": shape,
        "privacy": {"method": "none", "batch_size": 32},
        "training": {"steps": 300, "learning_rate": 0.003, "warmup_steps": 20, "decay": "cosine"},
    }
    usertune.train(pretraining, out=out / "pretrained")

    results = {}
    for stage, method in enumerate(_PRIVACY_BY_METHOD, start=4):
        log.info("%d/7 Fine-tuning on the inbox %s, and attacking the result.", stage, _TITLES[method])
        results[method] = _fine_tune(out, method) | {"audit": _attack(out / method, secret)}

    log.info("7/7 Writing the report, and synthetic messages.")
    synthesized = usertune.synthesize(out / "uls", count=_SYNTHESIZED_MESSAGES, out=out / "synthesized")
    report = usertune.report(*(out / method for method in ("none", "uls", "els")), out=out / "report.html")
    starter = out / "mine.yaml"
    if not starter.exists():
        starter.write_text(_STARTER_CONFIG)
    return {
        "synthetic": True,
        "out": str(out),
        "report": report["report"],
        "starter_config": str(starter),
        "users": inbox["users"],
        "examples": inbox["examples"],
        "base_loss": results["uls"]["base_loss"],
        "synthesized": {"data": synthesized["data"], "texts": [row["text"] for row in synthesized["first_rows"]]},
        **results,
    }


def _fine_tune(out: Path, method: str) -> dict[str, Any]:
    config = {
        "data": out / "inbox",
        "model": {"name": out / "pretrained", "sequence_length": _SEQUENCE_LENGTH},
        "privacy": {"method": method, **_PRIVACY_BY_METHOD[method]},
        "training": {"steps": _STEPS[method], "learning_rate": 0.006, "decay": "linear"},
        "execution": {"buckets": 1},
    }
    run = out / method
    trained = usertune.train(config, out=run)
    cost = usertune.verify(run) if trained["guarantee"] else trained
    scores = usertune.evaluate(run)
    return {
        "loss": scores["loss"],
        "base_loss": scores["base_loss"],
        "epsilon": cost["epsilon"],
        "delta": cost["delta"],
        "sample": usertune.generate(run, "Hello, my", max_new_tokens=32)["texts"][0],
    }


def _attack(run: Path, secret: str) -> dict[str, Any]:
    return usertune.audit(run, secrets=[secret], candidates=1024, users=400)


def _mark_as_demo_folder(out: Path) -> None:
    """Writes the notice that the data is synthetic. It refuses a folder that holds anything but an earlier demo."""
    if out.exists() and not (out / _NOTICE_FILE).is_file() and (out.is_file() or any(out.iterdir())):
        raise TrainingError(f"{out} holds something other than a demo. Choose a new or empty --out.")
    out.mkdir(parents=True, exist_ok=True)
    (out / _NOTICE_FILE).write_text("`usertune demo` generated everything here. None of these people exist.\n")


def _write_csv(path: Path, rows: Iterable[dict[str, str]]) -> None:
    table = list(rows)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, table[0])
        writer.writeheader()
        writer.writerows(table)
