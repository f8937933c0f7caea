import json

import pytest
import sacrebleu
import transformers

import usertune
from pipelines.dataset import Example, Message
from tests import tiny
from trainer.errors import TrainingError
from usertune.cli import main


def test_accuracy_agrees_with_evaluate(tmp_path, config, families, capfd):
    usertune.train(
        config, *families["roberta"], "privacy.seed=0", "task.labels=[long, middling, short]", out=tmp_path / "run"
    )
    assert main(["score", str(tmp_path / "run"), "--json"]) == 0
    scores, expected = json.loads(capfd.readouterr().out), usertune.evaluate(tmp_path / "run")
    assert [scores[name] for name in ("accuracy", "base_accuracy")] == pytest.approx(
        [expected["accuracy"], expected["base_accuracy"]]
    )
    predictions = json.loads((tmp_path / "run/private/predictions-validation.json").read_text())
    assert predictions["release"] != predictions["base"]


def test_bleu_is_that_of_transformers_beam_search_against_all_references(tmp_path, config, families, capfd):
    release = usertune.train(config, *families["llama"], out=tmp_path / "run")["release"]
    model = transformers.AutoModelForCausalLM.from_pretrained(release)
    tokenizer = transformers.AutoTokenizer.from_pretrained(release)

    def respond(prompt):
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**chat, max_new_tokens=8, num_beams=2)[0, chat.input_ids.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    answers = {prompt: respond(prompt) for prompt in ("w1 w2", "w9", "w20 w4 w4")}
    references = {prompt: [f"{answer} w3 w5", "w8 w9"] for prompt, answer in answers.items()}
    users = {
        prompt: [Example(text, messages=(Message("user", prompt), Message("assistant", text))) for text in texts]
        for prompt, texts in references.items()
    }
    data = tiny.write_users(tmp_path / "data", users)
    options = ["--data", str(data), "--split", "train", "--beams", "2", "--max-new-tokens", "8"]
    assert main(["score", str(tmp_path / "run"), *options]) == 0
    expected = sacrebleu.corpus_bleu(list(answers.values()), list(zip(*references.values(), strict=True))).score
    assert 0 < expected < 100
    shown = capfd.readouterr().out
    assert "On 3 of 3 train inputs" in shown
    assert f"release         BLEU {expected:.1f}" in shown
    predictions = json.loads((tmp_path / "run/private/predictions-train.json").read_text())
    assert list(predictions["release"].values()) == list(answers.values())


def test_a_run_on_plain_text_has_nothing_to_score(tmp_path, config):
    usertune.train(config, out=tmp_path / "run")
    with pytest.raises(TrainingError, match="plain text"):
        usertune.score(tmp_path / "run")
