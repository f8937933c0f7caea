"""The benchmark of tool calls, on a tiny model."""

import json
import math
import shutil

import pytest

from tests.trainer.saved_models import change_json

HERMES = (
    "{% for m in messages %}{{ m.role + '\n' + m.content }}{% for call in m.tool_calls %}"
    """{{ '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}"""
    "{{ call.function.arguments | tojson }}{{ '}\n</tool_call>' }}"
    "{% endfor %}<|end|>{% endfor %}{{ 'assistant\n' if add_generation_prompt }}"
)


def conversation(user):
    call = {"type": "function", "function": {"name": "find", "arguments": {"seat": f"{user:03}"}}}
    turns = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"user": f"user{user}", "messages": turns}


@pytest.mark.slow
def test_it_scores_each_part_of_the_held_out_calls(tmp_path, byte_model, run_script):
    model, table = shutil.copytree(byte_model, tmp_path / "model"), tmp_path / "calls.jsonl"
    change_json(model / "tokenizer_config.json", chat_template=HERMES)
    table.write_text("".join(json.dumps(conversation(user)) + "\n" for user in range(200)))
    options = f"--out={tmp_path / 'out'}", f"--model={model}", "--length=112", "--gradients=200", "--max-calls=5"
    result = json.loads(run_script("tool_calls.py", table, *options))
    held_out = result["users"]["test"]
    assert result["epsilon"] <= 8 and result["held_out_calls"] == {
        "all": held_out,
        "fit_the_window": held_out,
        "scored": 5,
    }
    # A token is a byte.
    parts = '<tool_call>\n{"name": "find", "arguments": {"seat": "000"}}\n</tool_call>', 'find{"seat": "000"}', "000"
    assert [part["tokens"] for part in result["loss"].values()] == [5 * len(part) for part in parts]
    calls = result["loss"]["calls"]
    assert calls["after"] < calls["before"] == pytest.approx(math.log(257), abs=0.2)
