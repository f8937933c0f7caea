"""`score` answers a conversation's last reply in words, which is also the reference that the metrics take."""

import pytest

import usertune
from pipelines.dataset import Example, Message, ToolCall
from pipelines.seqio_bridge.prompts import collect_references
from tests import tiny
from trainer.errors import TrainingError
from trainer.evaluation import prediction
from trainer.evaluation.held_out import open_held_out

CALL = Message("assistant", "", tool_calls=[ToolCall("find", {})])
TOOLS = [{"type": "function", "function": {"name": "find", "description": "a w7 b"}}]


def test_a_reply_is_predicted_with_the_tools_in_its_prompt_and_a_call_is_not(tmp_path, config, families, monkeypatch):
    usertune.train(config, *families["llama"], out=tmp_path / "run")
    question, prompts = Message("user", "w1"), []
    only_call = Example("-", messages=(question, CALL))
    reply_then_call = Example("-", messages=(question, Message("assistant", "w2"), question, CALL), tools=TOOLS)
    monkeypatch.setattr(prediction, "decode", lambda model, given, search: [[3]] * len(given))
    monkeypatch.setattr(prediction, "ending_of", lambda example, length: prompts.append(example) or example)

    held_out = open_held_out(
        tmp_path / "run", "train", tiny.write_users(tmp_path / "a", {"a": [only_call, reply_then_call]})
    )
    assert prediction.predict(held_out, 10, 1, 1).release == {1: "w3"}
    assert (prompts[0].messages, prompts[0].tools) == ((question,), tuple(TOOLS))
    assert collect_references(held_out.split) == {(question,): {1: "w2"}}

    held_out = open_held_out(tmp_path / "run", "train", tiny.write_users(tmp_path / "b", {"a": [only_call]}))
    with pytest.raises(TrainingError, match="no replies in words"):
        prediction.predict(held_out, 10, 1, 1)
