"""What a release keeps of its starting model for other tools, and what it leaves out."""

import hashlib
import shutil

import huggingface_hub
import pytest
import sentencepiece
import transformers
from upath import UPath

import usertune
from tests import tiny
from tests.trainer.interruption import interrupt
from tests.trainer.saved_models import change_json, folder_of, read_json, save_adapter, write_sentencepiece
from trainer.errors import TrainingError
from trainer.models.sample_text import SENTENCES
from trainer.models.storage import Model, read_model, write_model
from trainer.models.storage.writing import write_tokenizer
from trainer.models.tokenizer import Tokenizer

LORA = "tuning={method: lora, rank: 2}"


def test_a_release_keeps_public_settings_and_stops_where_a_response_ends(tmp_path, config, families):
    base = shutil.copytree(folder_of(families["llama"]), tmp_path / "base")
    private = {"_name_or_path": str(base), "name_or_path": str(base), "vocab_file": str(base / "vocabulary")}
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    change_json(base / "generation_config.json", pad_token_id=28, top_k=str(base), **sampling, **private)
    change_json(base / "tokenizer_config.json", model_max_length=20, padding_side="left", **private)
    change_json(base / "config.json", **private)
    words = read_json(base / "tokenizer.json")
    end_of_turn = words["added_tokens"][0] | {"id": 29, "content": "[UNK]"}
    change_json(base / "tokenizer.json", added_tokens=[end_of_turn, *words["added_tokens"]])
    config["task"] = {"kind": "chat", "template": tiny.TEMPLATE.replace("eos_token", "'[UNK]'")}
    usertune.train(config, *families["llama"], f"model.name={base}", LORA, out=tmp_path / "run")

    release = tmp_path / "run/release"
    assert str(tmp_path).encode() not in b"".join(tiny.snapshot(release).values())
    assert transformers.AutoConfig.from_pretrained(release).pad_token_id == 28
    for folder in (release, release / "adapter"):
        generation = transformers.GenerationConfig.from_pretrained(folder).to_dict()
        assert (
            generation.items()
            >= (sampling | {"bos_token_id": 30, "eos_token_id": [29, 31], "pad_token_id": 28}).items()
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.model_max_length, tokenizer.padding_side) == (20, "left")
        assert tokenizer.apply_chat_template([{"role": "assistant", "content": "w5"}], tokenize=False).endswith("[UNK]")


@pytest.mark.parametrize(("stated", "expected"), [(None, 24), (10**30, 24)])
def test_a_tokenizer_allows_no_more_than_the_models_positions(tmp_path, base, stated, expected):
    copy = shutil.copytree(base, tmp_path / "base")
    change_json(copy / "tokenizer_config.json", model_max_length=stated)
    write_model(UPath(tmp_path), read_model(UPath(copy)), {})
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).model_max_length == expected
    assert read_json(tmp_path / "config.json")["n_ctx"] == expected


def test_sentencepieces_file_is_kept_without_its_paths_and_samples(tmp_path):
    original = write_sentencepiece(tmp_path / "base")
    write_tokenizer(UPath(tmp_path), Model(tiny.architecture_of("llama"), Tokenizer(UPath(tmp_path / "base")), {}), {})
    files = [folder / "tokenizer.model" for folder in (tmp_path / "base", tmp_path)]
    for private in (str(tmp_path), SENTENCES[0]):
        assert [private.encode() in file.read_bytes() for file in files] == [True, False]
    before, after = (sentencepiece.SentencePieceProcessor(str(file)) for file in files)
    assert before.encode(list(SENTENCES)) == after.encode(list(SENTENCES))
    text = f"{SENTENCES[1]}<added>"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == original(text).input_ids
    assert read_json(tmp_path / "tokenizer_config.json")["added_tokens_decoder"]["300"]["content"] == "<added>"


class Hub:
    """Stands in for the hub's client. Each repository has commits, the last of which is its main branch."""

    def __init__(self, cache):
        self.cache, self.commits = cache, {}

    def push(self, name, folder):
        commit = hashlib.sha1(f"{name} {folder}".encode()).hexdigest()
        self.commits.setdefault(name, {})[commit] = folder
        return commit

    def download(self, name, revision, allow_patterns, **_):
        commit = revision or list(self.commits[name])[-1]
        source, snapshot = self.commits[name][commit], self.cache / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        names = [file.name for file in source.iterdir() if file.is_file()]
        for file in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(source / file, snapshot)
        return str(snapshot)

    def has_file(self, name, file, revision):
        return (self.commits[name][revision] / file).is_file()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "file_exists", hub.has_file)
    return hub


def test_a_published_adapter_finds_its_base_at_its_revision_and_brings_its_cost(tmp_path, config, base, families, hub):
    commit = hub.push("someone/base", base)
    first = usertune.train(config, "model.name=someone/base", LORA, out=tmp_path / "first")
    release = tmp_path / "first/release"
    assert read_json(release / "privacy.json")["settings"]["model"]["revision"] == commit
    assert commit in (release / "README.md").read_text()
    hub.push("someone/base", UPath(folder_of(families["llama"])))
    hub.push("us/adapter", release / "adapter")
    assert usertune.generate("us/adapter", "w1", max_new_tokens=5) == usertune.generate(release, "w1", max_new_tokens=5)
    second = usertune.train(config, "model.name=us/adapter", LORA, "release.weights=adapter", out=tmp_path / "second")
    assert second["epsilon"] == pytest.approx(2 * first["epsilon"])
    named = read_json(tmp_path / "second/release/adapter_config.json")
    assert (named["base_model_name_or_path"], named["revision"]) == ("someone/base", commit)


def test_a_run_keeps_the_base_of_an_adapter_that_names_no_revision(tmp_path, config, base, families, hub):
    adapter = save_adapter(base, tmp_path / "adapter", fan_in_fan_out=True)
    change_json(adapter / "adapter_config.json", base_model_name_or_path="someone/base")
    hub.push("someone/base", base)
    run = interrupt(config, f"model.name={adapter}", LORA, "release.weights=adapter", out=tmp_path / "run")
    hub.push("someone/base", UPath(folder_of(families["llama"])))
    usertune.train(config, f"model.name={adapter}", LORA, "release.weights=adapter", out=run)
    assert usertune.evaluate(run)["base_loss"] > 0


def test_a_repository_of_pickles_is_named_without_downloading_them(tmp_path, base, hub):
    folder = shutil.copytree(base, tmp_path / "old")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.push("someone/old", folder)
    with pytest.raises(TrainingError, match=r"(?s)someone/old .*pytorch_model\.bin.*from_pretrained\('someone/old'\)"):
        usertune.generate("someone/old")
    assert not list(hub.cache.rglob("*.bin"))
