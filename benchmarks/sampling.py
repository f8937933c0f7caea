"""Times sampling against transformers' batched `generate`: `python -m benchmarks.sampling`.

Both sides continue the same short prompts to the end of a sentence or a line. A token is *kept* if it comes before its
row's stop, so what a batch computes for rows that have ended counts as time and not as tokens.
"""

import argparse
import functools
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from benchmarks.training.measuring import Verdict, report
from trainer.inference.sampler import Sampler
from trainer.inference.settings import DecodingSettings
from trainer.models.locate import MODEL_FILES, locate
from trainer.models.storage import read_model

MODEL = "distilbert/distilgpt2"
_TARGET = 1.5
_TEMPERATURE = 1.0
_TOP_P = 0.95
_STOP_TEXTS = (".", "\n", "\n\n")
# A prompt has one of each. No two prompts are alike, so the sampler never finds one in its cache.
_PROMPT_PARTS = (
    ("Yesterday", "Last week", "This morning", "As usual,", "In the end,", "Once again", "On Monday", "Sadly,"),
    ("the airline", "my bank", "our teacher", "the council", "a friend", "the new manager", "she", "the team"),
    ("said that", "decided to", "asked", "sent me", "refused to", "found", "told us", "announced"),
)


class Size(NamedTuple):
    """How much to measure."""

    prompts: int = 128
    repeats: int = 3
    max_new_tokens: int = 64
    # The peer tries each of these on the same prompts, as many as the largest holds, and keeps the fastest.
    batch_sizes: tuple[int, ...] = (4, 8, 16, 32, 64)


TINY = Size(prompts=6, repeats=2, max_new_tokens=8, batch_sizes=(2, 4))


class Timing(NamedTuple):
    """One side's work on a list of prompts."""

    # The kept tokens of each answer.
    lengths: list[int]
    seconds: float

    @property
    def rate(self) -> float:
        """Kept tokens a second."""
        return sum(self.lengths) / self.seconds


def timed(sample: Callable[..., list[int]], *arguments: Any) -> Timing:
    """Times a function that returns the answers' lengths."""
    start = time.perf_counter()
    lengths = sample(*arguments)
    return Timing(lengths, time.perf_counter() - start)


def our_lengths(sampler: Sampler, prompts: Sequence[np.ndarray], first_number: int) -> list[int]:
    """Returns the kept tokens of each of our answers."""
    return [len(completion.tokens) for completion in sampler(enumerate(prompts, first_number))]


def peer_lengths(peer: Any, settings: DecodingSettings, prompts: Sequence[np.ndarray], batch_size: int) -> list[int]:
    """Returns the kept tokens of each of transformers' answers. Its prompts are sorted by length, to save padding."""
    stops, by_length, lengths = list(settings.stops), sorted(prompts, key=len), []
    for start in range(0, len(prompts), batch_size):
        batch = [torch.tensor(prompt, dtype=torch.long) for prompt in by_length[start : start + batch_size]]
        tokens_BxS = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1, padding_side="left")
        with torch.inference_mode():
            texts = peer.generate(
                tokens_BxS.clamp(min=0),
                attention_mask=tokens_BxS >= 0,
                do_sample=True,
                temperature=settings.temperature,
                top_p=settings.top_p,
                top_k=settings.top_k,
                max_new_tokens=settings.max_new_tokens,
                eos_token_id=stops,
                pad_token_id=stops[0],
            )
        # A row that has ended is padded with a stop token, so all its other tokens are kept.
        lengths += np.isin(texts[:, tokens_BxS.shape[1] :].numpy(), stops, invert=True).sum(axis=1).tolist()
    return lengths


def run(name: str, size: Size) -> list[Verdict]:
    """Prints each timing, and returns the verdict on the median ratio."""
    location = locate(name, MODEL_FILES)
    model = read_model(location)
    texts = [" ".join(parts) for parts in itertools.product(*_PROMPT_PARTS)]
    prompts = [tokens[:-1] for tokens in model.tokenizer.encode(random.Random(0).sample(texts, size.prompts))]
    stops = {model.tokenizer.end, *(int(tokens[1]) for tokens in model.tokenizer.encode(_STOP_TEXTS))}
    settings = DecodingSettings(size.max_new_tokens, stops, temperature=_TEMPERATURE, seed=0, top_p=_TOP_P)
    print(f"{len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens")

    start = time.perf_counter()
    ours = functools.partial(our_lengths, Sampler(model, settings, max(map(len, prompts))))
    print(f"Not timed below: {time.perf_counter() - start:.1f} s to place our weights and compile")
    peer = transformers.AutoModelForCausalLM.from_pretrained(str(location.folder), dtype=torch.float32)
    theirs = functools.partial(peer_lengths, peer, settings)
    torch.manual_seed(0)
    theirs(prompts[:2], 2)  # The first call pages the weights in.

    trial_prompts = prompts[: max(size.batch_sizes)]
    rates = {batch_size: timed(theirs, trial_prompts, batch_size).rate for batch_size in size.batch_sizes}
    best = max(rates, key=rates.__getitem__)
    print("transformers by batch size:", ", ".join(f"{key}: {rate:.0f}" for key, rate in rates.items()))

    print(f"\n| Repeat | usertune | transformers, in batches of {best} | Ratio | Mean lengths |\n|---|---|---|---|---|")
    ratios, lengths = [], []
    for repeat in range(size.repeats):
        our, their = timed(ours, prompts, repeat * len(prompts)), timed(theirs, prompts, best)
        ratios.append(our.rate / their.rate)
        lengths += our.lengths
        means = f"{statistics.mean(our.lengths):.1f} and {statistics.mean(their.lengths):.1f}"
        print(f"| {repeat + 1} | {our.rate:.0f} | {their.rate:.0f} | {ratios[-1]:.2f} | {means} |", flush=True)
    print("\nOur lengths at 10%, 50%, 90% and 100%:", *np.percentile(lengths, [10, 50, 90, 100]).round().astype(int))
    return [Verdict("Kept tokens a second, over transformers'", statistics.median(ratios), "at least", _TARGET)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder or a hub name")
    parser.add_argument("--tiny", action="store_true", help="rehearse on a few prompts")
    arguments = parser.parse_args()
    return report(run(arguments.model, TINY if arguments.tiny else Size()))


if __name__ == "__main__":
    sys.exit(main())
