"""Models and adapters as transformers and PEFT save and compute them."""

import json
import shutil

import jax
import numpy as np
from upath import UPath

from trainer.models.network import Network
from trainer.models.sample_text import SENTENCES
from trainer.models.storage import read_model

TOKENS = np.array([30, 3, 4, 9, 2, 17, 5, 31])


def folder_of(overrides):
    """The model's folder, among a family's overrides."""
    return overrides[0].removeprefix("model.name=")


def load(folder, **options):
    import transformers

    (loader,) = read_json(f"{folder}/config.json")["architectures"]
    return getattr(transformers, loader).from_pretrained(folder, **{"dtype": "float32"} | options)


def copy_in_dtype(source, target, dtype):
    """Has transformers save the model again, in shards."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    load(source, dtype=dtype).save_pretrained(target, max_shard_size="6KB")
    return target


def save_adapter(base, folder, loading=None, **settings):
    """Saves an adapter in which every weight that PEFT trains has moved."""
    import peft
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(load(base, **loading or {}), peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * weight.requires_grad * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def with_peft(base, adapter, **loading):
    import peft

    return peft.PeftModel.from_pretrained(load(base, **loading), adapter)


def their_logits(model):
    import torch

    return model.eval()(input_ids=torch.tensor(TOKENS[None])).logits[0].detach().numpy()


def our_logits(folder, labels=None):
    """A classifier's are those of the whole example, as transformers gives them."""
    model = read_model(UPath(folder), labels)
    logits = jax.jit(Network(model.architecture).logits)(model.weights, TOKENS, np.arange(len(TOKENS)))
    return np.asarray(logits[-1] if model.architecture.is_classifier else logits)


def write_sentencepiece(folder):
    """Trains and saves a tokenizer of Llama 2's kind, with one token added afterwards. Returns transformers' own."""
    import sentencepiece
    import transformers

    folder.mkdir(exist_ok=True)
    corpus = folder.parent / "corpus.txt"
    corpus.write_text("\n".join(SENTENCES))
    like_llama = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        input=corpus,
        model_prefix=folder / "tokenizer",
        vocab_size=300,
        character_coverage=1,
        self_test_sample_size=len(SENTENCES),
        minloglevel=2,
        **like_llama,
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, add_prefix_space=True)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<added>"]})
    tokenizer.save_pretrained(folder)
    return tokenizer


def read_json(path):
    return json.loads(UPath(path).read_text())


def change_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))
