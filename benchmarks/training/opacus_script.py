"""A whole private LoRA run as a careful user of Opacus would write it: the peer of `cold_start`.

It samples texts by Poisson, sorts each batch by length, and saves the merged model. Opacus cannot account for users,
so it is given its noise. It imports nothing from usertune.
"""

import argparse
import json
import warnings
from pathlib import Path

import opacus
import peft
import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, help="a JSON list")
    parser.add_argument("out")
    for name in ("--steps", "--batch-size", "--microbatch-size", "--length", "--rank"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    texts = json.loads(args.texts.read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, **no_dropout)
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=args.rank))
    model = opacus.GradSampleModule(tuned.train(), loss_reduction="sum")
    adam = torch.optim.Adam([weight for weight in tuned.parameters() if weight.requires_grad], 0.01)
    optimizer = opacus.optimizers.DPOptimizer(
        adam, noise_multiplier=1.0, max_grad_norm=0.1, expected_batch_size=None, loss_reduction="sum"
    )

    for _ in range(args.steps):
        drawn = torch.nonzero(torch.rand(len(texts)) < args.batch_size / len(texts))[:, 0]
        marked = (tokenizer.eos_token + texts[index] + tokenizer.eos_token for index in drawn)
        rows = sorted((torch.tensor(tokenizer.encode(text)[: args.length + 1]) for text in marked), key=len)
        for start in range(0, len(rows), args.microbatch_size):
            tokens = torch.nn.utils.rnn.pad_sequence(rows[start : start + args.microbatch_size], True, -100)
            inputs, targets = tokens[:, :-1].clamp(min=0), tokens[:, 1:]
            positions = torch.arange(inputs.shape[1]).repeat(len(inputs), 1)
            logits = model(input_ids=inputs, position_ids=positions, use_cache=False).logits
            losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            (losses.view_as(targets).sum(1) / (targets >= 0).sum(1)).sum().backward()
            optimizer.signal_skip_step(start + args.microbatch_size < len(rows))
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

    tuned.merge_and_unload().save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
