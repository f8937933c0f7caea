"""Tunes a chat model under ULS on conversations with tool calls, and scores the calls of held-out users.

    python -m benchmarks.tool_calls airline-agent.jsonl.gz --out runs/tool-calls

It prints the loss before and after, on three sets of tokens: the calls with their markup, their names and arguments,
and the arguments' values alone. transformers does the scoring, so it needs PyTorch. It expects calls in Hermes' layout.
"""

import argparse
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from upath import UPath

import usertune
from pipelines.dataset import Split, open_dataset
from pipelines.prepare import prepare
from trainer.data.tasks import ChatTask
from trainer.data.usability import evenly_spaced
from trainer.models.encoded import EncodedExample
from trainer.models.tokenizer import Tokenizer

_CALL = re.compile(r'<tool_call>\n\{"name": "(?P<name>.*?)", "arguments": (?P<arguments>.*)\}\n</tool_call>')
# A JSON string, number or constant. It is a key if a colon follows.
_SCALAR = re.compile(r'(?:"(?P<text>(?:[^"\\]|\\.)*)"|(?P<other>[\w.+-]+))(?P<colon>:)?')
PARTS = ("calls", "names_and_arguments", "argument_values")


class ScoredCall(NamedTuple):
    """A window that ends with a held-out user's call, and which of its tokens belong to each of PARTS."""

    user: int
    tokens: np.ndarray
    masks: dict[str, np.ndarray]


def windows_on_calls(split: Split, task: ChatTask) -> Iterator[tuple[int, EncodedExample]]:
    """Yields each turn that has calls, with its user, as the window that training would take for it."""
    for user, count in enumerate(split.examples_per_user):
        for example in split.read([(user, number) for number in range(count)]):
            (whole,) = task.encode([example])
            responses = [turn for turn in example.messages or () if turn.role == "assistant"]
            for number, turn in enumerate(responses):
                if whole and turn.tool_calls:
                    yield user, task.window(whole, lambda _, number=number: number)  # type: ignore[misc]


def find_parts(user: int, window: EncodedExample, task: ChatTask) -> ScoredCall | None:
    """Returns the window with the masks of its last call, or None if that call is too long to lie whole in it."""
    pieces = [task.tokenizer.decode([token]) for token in window.tokens.tolist()]
    ends = np.cumsum([len(piece) for piece in pieces])
    starts = np.r_[0, ends[:-1]]
    text = "".join(pieces)
    call = _CALL.fullmatch(text, max(text.rfind("<tool_call>"), 0))
    if not call:
        return None
    scalars = _SCALAR.finditer(text, *call.span("arguments"))
    values = [found.span("text" if found["other"] is None else "other") for found in scalars if not found["colon"]]
    spans = [[call.span()], [call.span("name"), call.span("arguments")], values]
    masks = {part: np.zeros(len(pieces), bool) for part in PARTS}
    for part, part_spans in zip(PARTS, spans, strict=True):
        for start, end in part_spans:
            masks[part] |= (starts < end) & (ends > start) & window.in_loss
    return ScoredCall(user, window.tokens, masks)


def summed_losses(model_name: str, calls: list[ScoredCall]) -> dict[str, np.ndarray]:
    """Returns, for each of PARTS, each call's loss in nats."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    sums: dict[str, list[float]] = {part: [] for part in PARTS}
    for call in calls:
        ids = torch.tensor(call.tokens, dtype=torch.long)
        with torch.no_grad():
            losses = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        for part in PARTS:
            sums[part].append(float(losses.numpy()[call.masks[part][1:]].sum()))
    return {part: np.array(values) for part, values in sums.items()}


def compare(base: str, release: str, calls: list[ScoredCall]) -> dict[str, Any]:
    """Returns each part's loss per token before and after, and for how many users it fell."""
    before, after = summed_losses(base, calls), summed_losses(release, calls)
    users = np.array([call.user for call in calls])
    result = {}
    for part in PARTS:
        tokens = sum(int(call.masks[part][1:].sum()) for call in calls)
        result[part] = {
            "tokens": tokens,
            "before": round(before[part].sum() / tokens, 4),
            "after": round(after[part].sum() / tokens, 4),
            "users_improved": int((np.bincount(users, after[part] - before[part]) < 0).sum()),
        }
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("conversations", help="a table with the fields `user` and `messages`")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--gradients", type=int, default=480)
    parser.add_argument("--length", type=int, default=160)
    parser.add_argument("--max-calls", type=int, default=100, help="the most held-out calls to score")
    args = parser.parse_args()

    data = prepare("table", args.conversations, args.out / "data", validation_share=0, test_share=0.2)
    # The settings are the chat recipe's. The private score is left out, since 4 held-out users are too few for one.
    settings = f"model={{name: {args.model}, sequence_length: {args.length}}}", "execution.buckets=1"
    budget = {"epsilon": args.epsilon, "delta": 1e-3, "gradients": args.gradients}
    plan = usertune.plan(args.out / "data", *settings, **budget, out=args.out / "plan.yaml")
    started = time.monotonic()
    release = str(usertune.train(plan["config"], "privacy.score=null", out=args.out / "run")["release"])
    training_seconds = time.monotonic() - started

    task = ChatTask(Tokenizer(UPath(release)), args.length)
    windows = list(windows_on_calls(open_dataset(args.out / "data").split("test"), task))
    whole_calls = [call for user, window in windows if (call := find_parts(user, window, task))]
    calls = [whole_calls[number] for number in evenly_spaced(len(whole_calls), args.max_calls)]
    statement = json.loads((Path(release) / "privacy.json").read_text())
    result = {
        "epsilon": statement["epsilon"],
        "delta": statement["delta"],
        "users": {name: data["splits"][name]["users"] for name in ("train", "test")},
        "held_out_calls": {"all": len(windows), "fit_the_window": len(whole_calls), "scored": len(calls)},
        "training_seconds": round(training_seconds),
        "loss": compare(args.model, release, calls),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
