"""A tiny model, tiny datasets and the settings that go with them."""

import json
import random

import numpy as np

WORDS = [f"w{number}" for number in range(29)]
VOCABULARY = [*WORDS, "[UNK]", "[BOS]", "[EOS]"]
LENGTH = 16
LABELS = ["short", "middling", "long"]
# It starts a response with w0 and ends it with the end marker.
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{{ ' w0 ' + turn.content + ' ' + eos_token if turn.role == 'assistant' else ' ' + turn.content }}"
    "{% endfor %}{{ ' w0' if add_generation_prompt }}"
)


def architecture_of(family):
    from trainer.models.families import FAMILIES

    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 26}
    decoder = shape | {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    encoder = shape | {"num_attention_heads": 2, "id2label": LABELS}
    # Every window is shorter than an example, and where a family's layers can differ, they do.
    windows = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    shapes = {
        "gpt2": {"n_positions": 24, "n_embd": 16, "n_layer": 2, "n_head": 2},
        "llama": decoder,
        "qwen2": decoder | windows,
        "qwen3": decoder | windows | {"head_dim": 8, "tie_word_embeddings": False},
        "mistral": decoder | {"sliding_window": 5, "tie_word_embeddings": False},
        "smollm3": decoder | windows | {"no_rope_layer_interval": 2, "pad_token_id": None},
        "gemma3_text": decoder
        | {"head_dim": 8, "query_pre_attn_scalar": 5, "sliding_window": 5, "sliding_window_pattern": 2}
        | {"final_logit_softcapping": 2.0},
        "bert": encoder,
        "roberta": encoder,
        "xlm-roberta": encoder,
        "modernbert": encoder
        | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 6}
        | {"classifier_pooling": "mean", "pad_token_id": None, "cls_token_id": 30, "sep_token_id": 31},
    }
    return FAMILIES[family](vocab_size=len(VOCABULARY), **shapes[family])


def write_base(folder, family="gpt2"):
    """Its weights are larger than at initialisation, so that every parameter matters."""
    import tokenizers
    from upath import UPath

    from trainer.models.network import Network
    from trainer.models.storage import Model, write_model
    from trainer.models.tokenizer import Tokenizer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if family != "gpt2":
        words.add_special_tokens(["[BOS]", "[EOS]"])
    if family == "bert":
        words.post_processor = tokenizers.processors.BertProcessing(("[EOS]", 31), ("[BOS]", 30))
    if family.endswith("roberta"):
        words.post_processor = tokenizers.processors.RobertaProcessing(("[EOS]", 31), ("[BOS]", 30))
    if family == "modernbert":
        words.post_processor = tokenizers.processors.TemplateProcessing(
            "[BOS] $A [EOS]", "[BOS] $A [EOS] $B [EOS]", [("[BOS]", 30), ("[EOS]", 31)]
        )
    words.save(str(folder / "tokenizer.json"))
    architecture = architecture_of(family)
    declared = {"bos_token": "[BOS]", "eos_token": "[EOS]"}
    if family != "gpt2" and not architecture.is_classifier:
        declared["chat_template"] = TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(declared))
    network, rng = Network(architecture), np.random.default_rng(0)
    weights = {
        name: weight + 0.15 * rng.standard_normal(weight.shape, np.float32)
        for name, weight in network.initial_weights(network.base_names, 0).items()
    }
    write_model(UPath(folder), Model(architecture, Tokenizer(UPath(folder)), weights), {})
    return folder


def sentence(rng, words):
    """Counts upward from a random word, which a model can learn."""
    start = rng.randrange(len(WORDS))
    return " ".join(WORDS[(start + place) % len(WORDS)] for place in range(words))


def people(count, seed=0, prefix="user"):
    rng = random.Random(seed)
    return {
        f"{prefix}{user}": list({sentence(rng, rng.randint(1, 25)): None for _ in range(rng.choice([1, 2, 3, 9]))})
        for user in range(count)
    }


def for_every_task(text):
    """Its first third asks and the rest answers, and its length is its label."""
    from pipelines.dataset import Example, Message

    words = text.split()
    cut = len(words) // 3
    turns = Message("user", " ".join(words[:cut]) or "w1"), Message("assistant", " ".join(words[cut:]))
    return Example(text, messages=turns, label=LABELS[min(len(words) // 8, 2)])


def write_users(folder, train, unit="person", form=lambda text: text):
    from pipelines.dataset.writer import write_dataset

    splits = {"train": train, "validation": people(12, seed=1, prefix="held-out")}
    formed = {name: {user: list(map(form, texts)) for user, texts in users.items()} for name, users in splits.items()}
    write_dataset(folder, formed, unit)
    return folder


def prepare_users(folder, count):
    """Goes through `prepare`, so the dataset has test users too."""
    import usertune

    rows = [{"user": user, "text": text} for user, texts in people(count).items() for text in texts]
    table = folder.with_suffix(".jsonl")
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    usertune.prepare("table", table, folder)


def write_public(folder, documents=80):
    from pipelines.dataset.writer import write_corpus

    rng = random.Random(2)
    texts = list({sentence(rng, rng.randint(1, 40)): None for _ in range(documents)})
    write_corpus(folder, {"train": texts[5:], "validation": texts[:5]})
    return folder


def settings(base, data):
    return {
        "data": str(data),
        "model": {"name": str(base), "sequence_length": LENGTH},
        "privacy": {"method": "uls", "noise_multiplier": 1.0, "cohort_size": 12, "clip_norm": 1.0},
        "training": {"steps": 4, "learning_rate": 0.01},
        "execution": {"mesh": {"data": 1}, "microbatch_size": 4, "buckets": 1},
    }


def released_weights(run):
    from safetensors.numpy import load_file

    return load_file(f"{run}/release/model.safetensors")


def flat(tree):
    return np.concatenate([np.asarray(tree[name], np.float64).ravel() for name in sorted(tree)])


def snapshot(folder):
    return {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
