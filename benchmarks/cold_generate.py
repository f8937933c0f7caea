"""Times `usertune generate` from a cold start, against a plain transformers script that does the same.

Each is a whole process, which loads one float32 release and writes 20 tokens greedily. The two take turns, and ours
has an empty compilation cache every time. Exits 1 if ours is slower.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence

from upath import UPath

from benchmarks.training.measuring import Verdict, report, time_process
from trainer.models.locate import MODEL_FILES, locate
from trainer.models.storage import read_model, write_model

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
PROMPT = "The best way to learn a language is"
NEW_TOKENS = 20

# Like usertune, it puts the begin token before the prompt.
_PEER_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

release, prompt, new_tokens = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(release), AutoModelForCausalLM.from_pretrained(release)
inputs = tokenizer(tokenizer.bos_token + prompt, add_special_tokens=False, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens=int(new_tokens), do_sample=False)[0]
print(tokenizer.decode(tokens, skip_special_tokens=True))
"""


def compare(model: str, prompt: str, repeats: int) -> Verdict:
    """Prints the times of each repeat, and returns the median ratio of ours to transformers'."""
    ratios = []
    print(f"\n{model}\n\n| Repeat | usertune, seconds | transformers, seconds | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as release:
        write_model(UPath(release), read_model(locate(model, MODEL_FILES)), {})
        for repeat in range(1, repeats + 1):
            ours, our_text = time_process(
                "-m", "usertune", "generate", release, f"--prompt={prompt}", f"--max-new-tokens={NEW_TOKENS}"
            )
            theirs, their_text = time_process("-c", _PEER_SCRIPT, release, prompt, str(NEW_TOKENS))
            if our_text != their_text:
                raise RuntimeError(f"transformers did other work: it wrote {their_text!r}, and we wrote {our_text!r}")
            ratios.append(ours / theirs)
            print(f"| {repeat} | {ours:.2f} | {theirs:.2f} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nThe ratio runs from {min(ratios):.2f} to {max(ratios):.2f}.")
    return Verdict(f"{model}: a cold `generate`'s time over transformers'", statistics.median(ratios), "at most", 1)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cold_generate", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names or folders")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(arguments)
    return report([compare(model, args.prompt, args.repeats) for model in args.models])


if __name__ == "__main__":
    sys.exit(main())
