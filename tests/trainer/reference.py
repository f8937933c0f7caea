"""Each unit's gradient from transformers' own models, an example at a time, in float64.

The tuning methods are written out again here from their definitions.
"""

import functools

import numpy as np


def gradients(job, weights, units):
    import torch
    import transformers

    architecture, names = job.base.architecture, job.network.trainable_names
    loader = getattr(transformers, architecture.TRANSFORMERS_CLASS)
    model = loader.from_pretrained(job.config.model.name).double().eval()
    # The tiny vocabulary has no padding token, and uses that number for a word.
    model.get_input_embeddings().padding_idx = None
    leaves = {name: torch.tensor(np.asarray(one, np.float64), requires_grad=True) for name, one in weights.items()}
    for name, module in model.named_modules():
        if any(leaf.startswith(f"{name.removeprefix(architecture.PREFIX)}.adapter.") for leaf in leaves):
            module.register_forward_hook(functools.partial(_adapted, leaves, name.removeprefix(architecture.PREFIX)))
    for unit in units:
        tuned = {architecture.stored_name(name): _tuned(job, leaves, name) for name in job.base.weights}
        forward = functools.partial(torch.func.functional_call, model, tuned)
        loss = sum(_loss(forward, example, architecture) for example in unit) / len(unit)
        found = torch.autograd.grad(loss, [leaves[name] for name in names])
        yield {name: gradient.numpy() for name, gradient in zip(names, found, strict=True)}


def _loss(forward, example, architecture):
    import torch

    inputs = torch.tensor([example.tokens[:-1].tolist()])
    targets = torch.tensor(np.where(example.in_loss[1:], example.tokens[1:], -100).tolist())
    if architecture.labels:
        first_position = 2 if architecture.model_type.endswith("roberta") else 0
        logits = forward(inputs, {"position_ids": first_position + torch.arange(len(targets))[None]}).logits
        return torch.nn.functional.cross_entropy(logits, targets[-1:])
    return torch.nn.functional.cross_entropy(forward(inputs).logits[0], targets)


def _tuned(job, leaves, name):
    layer, tuning = name.removesuffix(".weight"), job.config.tuning
    if f"{layer}.lora.down" in leaves:
        update = leaves[f"{layer}.lora.down"] @ leaves[f"{layer}.lora.up"] * tuning.alpha / tuning.rank
        update = update * (tuning.scales[layer] if tuning.scales else 1)
    elif f"{layer}.rgp.change" in leaves:
        left, right, by_left, by_right = (leaves[f"{layer}.rgp.{part}"] for part in ("L", "R", "dL", "dR"))
        update = leaves[f"{layer}.rgp.change"] - left @ right + (left + by_left) @ (right + by_right)
    else:
        return leaves[name]
    return leaves[name] + (update if job.base.architecture.model_type == "gpt2" else update.T)


def _adapted(leaves, layer, module, inputs, x):
    import torch

    def matrix(name):
        if name in leaves:
            return leaves[name]
        factors = zip(leaves["compacter.rules"], leaves[f"{name}.left"], leaves[f"{name}.right"], strict=True)
        return sum(torch.kron(rule, left @ right) for rule, left, right in factors)

    return x + torch.nn.functional.gelu(x @ matrix(f"{layer}.adapter.down")) @ matrix(f"{layer}.adapter.up")
