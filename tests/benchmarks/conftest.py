import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Runs `python benchmarks/NAME ARGUMENTS` in this process, and returns what it printed.

    Exit status 1 means a missed target, which says nothing at a tiny size.
    """

    def run(name, *arguments):
        monkeypatch.syspath_prepend(BENCHMARKS)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(BENCHMARKS / name), run_name="__main__")
        except SystemExit as stop:
            assert stop.code in (0, 1)
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """A tiny model with a token for each byte, for the benchmarks that need to spell their own text."""
    import tokenizers
    from upath import UPath

    from trainer.models.families import FAMILIES
    from trainer.models.network import Network
    from trainer.models.storage import Model, write_model
    from trainer.models.tokenizer import Tokenizer

    folder = UPath(tmp_path_factory.mktemp("bytes"))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|end|>", "eos_token": "<|end|>"}')
    architecture = FAMILIES["gpt2"](vocab_size=257, n_positions=256, n_embd=16, n_layer=1, n_head=2)
    network = Network(architecture)
    weights = {name: np.asarray(weight) for name, weight in network.initial_weights(network.base_names, 0).items()}
    write_model(folder, Model(architecture, Tokenizer(folder), weights), {})
    return folder
