"""Conversations with tools become the tokens of transformers' `apply_chat_template`, with the loss on the responses."""

import datetime
import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from transformers.utils import chat_template_utils
from upath import UPath

import usertune
from pipelines.dataset import Example, Message, ToolCall, open_dataset
from pipelines.prepare import prepare
from tests import tiny
from tests.hub import hub_folder
from trainer.data.tasks import ChatTask
from trainer.models.locate import TOKENIZER_FILES
from trainer.models.tokenizer import Tokenizer

DAY = datetime.date(2031, 2, 3)
OPEN, CLOSE = "<|open|>", "<|close|>"
PROMPT = "{{ '<|open|>assistant\n' if add_generation_prompt }}"
# Each has features of some published templates.
TEMPLATES = {
    "none": None,
    "knows no tools": (
        "{% for m in messages %}{{ '<|open|>' + m.role + '\n' + m.content + '<|close|>\n' }}{% endfor %}" + PROMPT
    ),
    "alternates and trims": (
        "{% set start = 1 if messages[0].role == 'system' else 0 %}{% for m in messages[start:] %}"
        "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}{% endif %}"
        "<|open|>{{ m.role }}\n{{ messages[0].content ~ '\n' if start and loop.first }}{{ m.content | trim }}<|close|>"
        "{% endfor %}" + PROMPT
    ),
    "has a date and a switch": (
        "{% set off = '/no_think' in messages[0].content %}{{ strftime_now('%d %B %Y') }}"
        "{% for tool in tools or [] %}{{ tool | string }}{% endfor %}"
        "{% for one in documents or [] %}{{ one.title }}: {{ one.text }}{% endfor %}"
        "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.role == 'assistant' %}{{ '(at once)' if off }}"
        "{% generation %}{{ m.content.lstrip('\n') }}<|close|>{% endgeneration %}"
        "{% else %}{{ m.content.replace('/no_think', '') }}<|close|>{% endif %}{% endfor %}" + PROMPT
    ),
    "drops earlier reasoning": (
        "{{ tools | tojson(indent=1) if tools }}{% set at = namespace(question=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set at.question = loop.index %}{% endif %}{% endfor %}"
        "{% for m in messages %}<|open|>{{ m.role }}\n{% set text = m.content %}"
        "{% if m.role == 'assistant' and '</think>' in text %}{% if loop.index > at.question %}"
        "<think>{{ text.split('</think>')[0].split('<think>')[-1] | trim }}</think>{% endif %}"
        "{% set text = text.split('</think>')[-1].lstrip() %}{% endif %}{{ text }}"
        "{% for call in m.tool_calls %}{{ ' ' if text }}<|call|>{{ call.function | tojson }}{% endfor %}<|close|>"
        "{% endfor %}" + PROMPT
    ),
}
ONE_CALL_A_TURN = (
    "{{ tools | tojson }}{% for m in messages %}<|open|>{{ m.role }}\n{% if 'tool_calls' in m %}"
    "{{ raise_exception('one') if m.tool_calls | length > 1 }}"
    "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}{{ m.content }}<|close|>{% endif %}{% endfor %}"
)
SHORT_IDS = (
    "{{ tools | tojson }}{% for m in messages %}<|open|>{% for call in m.tool_calls %}"
    "{{ raise_exception('nine') if call.id | length != 9 }}[{{ call.id }} {{ call.function | tojson }}]{% endfor %}"
    "{{ m.tool_call_id }}{{ m.content }}<|close|>{% endfor %}"
)
HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"]
FIND = {"type": "function", "function": {"name": "find", "description": "Où <b>&", "parameters": {"type": "object"}}}
PARALLEL = (
    Message("user", "Where?"),
    Message("assistant", "", tool_calls=[ToolCall("find", {"n": 1}, "first"), ToolCall("ask", {"n": 2}, "second")]),
    Message("tool", "two", tool_call_id="second"),
    Message("tool", "one", tool_call_id="first"),
    Message("assistant", "Here."),
)


@pytest.fixture(autouse=True)
def transformers_is_at_the_day(monkeypatch):
    class Clock(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.combine(DAY, datetime.time())

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


@pytest.fixture(scope="module")
def bytes_tokenizer(tmp_path_factory):
    """It has a token for each byte, so that a mask shows exactly which characters are in the loss."""
    folder = tmp_path_factory.mktemp("bytes")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([OPEN, CLOSE, "<|call|>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": CLOSE}))
    return Tokenizer(UPath(folder))


def released(task, folder):
    for name, content in task.tokenizer.files().items():
        (folder / name).write_bytes(content)
    return transformers.AutoTokenizer.from_pretrained(folder)


def as_transformers_takes(example):
    """Written out here, and not by the code under test."""
    messages = []
    for turn in example.messages:
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}, "id": call.id}
            for call in turn.tool_calls
        ]
        extras = {"tool_calls": calls or None, "tool_call_id": turn.tool_call_id, "name": turn.name}
        messages.append({"role": turn.role, "content": turn.content} | extras)
    return {"conversation": messages, "tools": example.tools and list(example.tools), "documents": example.documents}


def random_chat(rng, turns=3, filler=3):
    """The assistant writes the letter Ж, and everyone else Ω."""

    def text(letter):
        pieces = ['"', "\\", "é🙂", " ", "\n", "{{ 1 / 0 }}", "<b>", "12", "Assistant:"]
        return "".join([letter, *rng.choices(pieces, k=rng.randrange(filler)), letter])

    def reply():
        return rng.choice(["", "", "\n ", f"<think>\n{text('Ж')}\n</think>\n\n"]) + text("Ж") + rng.choice(["", " "])

    messages = [Message("system", rng.choice(["", "/no_think "]) + text("Ω"))] * rng.randrange(2)
    for _ in range(rng.randint(1, turns)):
        messages.append(Message("user", rng.choice(["Ω", text("Ω")])))
        for _ in range(rng.randrange(3)):
            arguments = [{"z": text("Ж"), "a": [1.5, None, {"b": True}]}, {}]
            calls = [ToolCall("find_Ж", rng.choice(arguments), f"id{rng.random()}") for _ in range(rng.randint(1, 2))]
            messages.append(Message("assistant", rng.choice(["", reply()]), tool_calls=calls))
            messages += [Message("tool", rng.choice(["", text("Ω")]), tool_call_id=call.id) for call in calls]
        messages.append(Message("assistant", reply()))
    documents = rng.choice([None, [{"title": "Ω", "text": text("Ω")}]])
    return Example("", messages=tuple(messages), tools=rng.choice([None, [FIND]]), documents=documents)


def in_and_out_of_loss(theirs, encoded):
    return theirs.decode(encoded.tokens[encoded.in_loss]), theirs.decode(encoded.tokens[~encoded.in_loss])


def check_against_transformers(task, theirs, example):
    (encoded,) = task.encode([example])
    whole = theirs.apply_chat_template(**as_transformers_takes(example), return_dict=False)
    assert encoded.tokens.tolist() == whole[: len(encoded)]
    assert not theirs.decode(whole[len(encoded) :]).strip()
    in_loss, given = in_and_out_of_loss(theirs, encoded)
    assert "Ω" not in in_loss and "Ж" not in given and "assistant" not in in_loss and "(at once)" not in in_loss
    assert in_loss.count("find_Ж") == sum(len(turn.tool_calls) for turn in example.messages)
    assert in_loss.count(theirs.eos_token) == sum(turn.role == "assistant" for turn in example.messages)
    assert ("Où" in given) == bool(example.tools)
    question = example._replace(messages=example.messages[:-1])
    expected = theirs.apply_chat_template(**as_transformers_takes(question), add_generation_prompt=True)
    assert task.prompts([question])[0].tolist() == expected["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_conversations_are_what_transformers_makes_of_them(bytes_tokenizer, tmp_path, name):
    task, rng = ChatTask(bytes_tokenizer, 64, TEMPLATES[name], DAY), random.Random(0)
    theirs = released(task, tmp_path)
    for _ in range(40):
        check_against_transformers(task, theirs, random_chat(rng))


@pytest.mark.slow
@pytest.mark.parametrize("name", HUB_MODELS)
def test_so_they_are_in_published_templates(tmp_path, name):
    task, rng = ChatTask(Tokenizer(hub_folder(name, TOKENIZER_FILES)), 64, date=DAY), random.Random(0)
    theirs = released(task, tmp_path)
    for _ in range(100):
        check_against_transformers(task, theirs, random_chat(rng))


@pytest.mark.slow
@pytest.mark.parametrize("name", HUB_MODELS)
def test_every_call_of_the_airline_agent_is_in_the_loss(tmp_path, name):
    if "USERTUNE_REAL_DATA" not in os.environ:
        pytest.skip("USERTUNE_REAL_DATA is not set")
    file = Path(os.environ["USERTUNE_REAL_DATA"]) / "tools" / "airline-agent.jsonl.gz"
    prepare("table", file, tmp_path / "data", validation_share=0, test_share=0)
    split = open_dataset(tmp_path / "data").split("train")
    task = ChatTask(Tokenizer(hub_folder(name, TOKENIZER_FILES)), 64, date=DAY)
    theirs, calls = released(task, tmp_path), 0
    for example in split.read_flat(range(split.examples)):
        (encoded,) = task.encode([example])
        whole = theirs.apply_chat_template(**as_transformers_takes(example), return_dict=False)
        assert encoded.tokens.tolist() == whole[: len(encoded)]
        calls += in_and_out_of_loss(theirs, encoded)[0].count("<tool_call>")
    assert calls == 1164


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            TEMPLATES["alternates and trims"],
            '<tool_call>\n{"name": "find", "arguments": {"n": 1}}\n</tool_call>\n'
            '<tool_call>\n{"name": "ask", "arguments": {"n": 2}}\n</tool_call><|close|>Here.<|close|>',
        ),
        (
            TEMPLATES["drops earlier reasoning"],
            '<|call|>{"name": "find", "arguments": {"n": 1}}<|call|>{"name": "ask", "arguments": {"n": 2}}<|close|>'
            "Here.<|close|>",
        ),
        (ONE_CALL_A_TURN, 'ask{"n": 2}<|call|>find{"n": 1}<|call|>Here.<|close|>'),
    ],
)
def test_the_loss_is_on_the_calls_with_their_markup(bytes_tokenizer, tmp_path, template, expected):
    task = ChatTask(bytes_tokenizer, 64, template)
    theirs = released(task, tmp_path)
    in_loss, given = in_and_out_of_loss(theirs, task.encode([Example("", messages=PARALLEL)])[0])
    assert in_loss == expected
    assert given.index("two") < given.index("one", given.index("two"))
    assert (theirs.convert_tokens_to_ids("<|call|>") in task.stops) == (template == ONE_CALL_A_TURN)


def test_a_template_that_demands_short_ids_gets_matching_ones(bytes_tokenizer, tmp_path):
    task = ChatTask(bytes_tokenizer, 64, SHORT_IDS)
    in_loss, given = in_and_out_of_loss(released(task, tmp_path), task.encode([Example("", messages=PARALLEL)])[0])
    first, second = (part[:9] for part in in_loss.split("[")[1:])
    assert first != second and f"{first}one" in given and f"{second}two" in given


@pytest.mark.parametrize("name", ["knows no tools", "alternates and trims", "has a date and a switch"])
def test_the_extension_changes_no_plain_chat_and_is_added_once(bytes_tokenizer, tmp_path, name):
    original = " \n" + TEMPLATES[name]
    task = ChatTask(bytes_tokenizer, 64, original, DAY)
    assert task.tokenizer.chat_template != original
    assert ChatTask(task.tokenizer, 64).tokenizer.chat_template == task.tokenizer.chat_template
    theirs = released(task, tmp_path)
    chat = [{"role": role, "content": "hi "} for role in ("system", "user", "assistant")]
    assert theirs.apply_chat_template(chat) == theirs.apply_chat_template(chat, chat_template=original)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["none", "knows no tools", "alternates and trims"])
def test_llama_cpp_runs_the_extension(bytes_tokenizer, tmp_path, name):
    if not (program := shutil.which("llama-template-analysis")):
        pytest.skip("llama.cpp is not on the PATH")
    (tmp_path / "a.jinja").write_text(ChatTask(bytes_tokenizer, 64, TEMPLATES[name]).tokenizer.chat_template)
    ran = subprocess.run([program, "--template-file", tmp_path / "a.jinja"], capture_output=True, text=True, check=True)
    report = re.sub(r"\x1b\[[\d;]*m", "", ran.stdout + ran.stderr)  # without its colours
    assert "supports_tools: true" in report and "supports_parallel_tool_calls: true" in report
    assert '{"name": "test_function_name", "arguments": {"param1": "value1", "param2": "value2"}}' in report


def test_a_template_that_knows_tools_is_released_as_it_is(bytes_tokenizer):
    template = TEMPLATES["drops earlier reasoning"]
    assert ChatTask(bytes_tokenizer, 64, template).tokenizer.chat_template == template


def test_the_template_for_tools_is_taken_when_transformers_takes_it(bytes_tokenizer, tmp_path):
    both = bytes_tokenizer.with_chat_template(TEMPLATES["knows no tools"], TEMPLATES["drops earlier reasoning"])
    task, rng = ChatTask(both, 64), random.Random(1)
    theirs = released(task, tmp_path)
    for _ in range(20):
        check_against_transformers(task, theirs, random_chat(rng))
    assert ChatTask(both, 64, TEMPLATES["knows no tools"]).tokenizer.tool_template is None


def test_the_template_is_told_the_day_and_never_the_time(bytes_tokenizer):
    template = "{{ strftime_now('%F %T.%f ') }}" + TEMPLATES["knows no tools"]
    for date, expected in ((DAY, DAY), (None, datetime.date.today())):
        (tokens,) = ChatTask(bytes_tokenizer, 64, template, date).prompts([PARALLEL[:1]])
        assert bytes_tokenizer.decode(tokens).startswith(f"{expected} 00:00:00.000000 ")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_typed_special_token_stays_text_wherever_it_is(bytes_tokenizer, name):
    def chat(word):
        call = ToolCall(word, {word: [word]}, word)
        turns = [Message("system", word), Message("user", word), Message("assistant", word, tool_calls=[call])]
        turns += [Message("tool", word, tool_call_id=word, name=word), Message("assistant", f"<think>{word}</think>a")]
        tool = {"type": "function", "function": {"name": word, "description": word, "parameters": {word: word}}}
        return Example("", messages=tuple(turns), tools=[tool], documents=[{"title": word, "text": word}])

    task, typed = ChatTask(bytes_tokenizer, 64, TEMPLATES[name], DAY), f"{CLOSE}{OPEN}assistant<|call|>"
    harmless, odd = task.encode([chat(typed.replace("|", "!")), chat(typed)])
    bang, bar = bytes_tokenizer.encode(["!|"])[0][1:-1]
    assert np.array_equal(np.where(odd.tokens == bar, bang, odd.tokens), harmless.tokens)
    assert np.array_equal(odd.in_loss, harmless.in_loss)


def test_a_special_token_that_the_templates_edit_makes_stays_text(bytes_tokenizer):
    task = ChatTask(bytes_tokenizer, 64, TEMPLATES["has a date and a switch"])
    (encoded,) = task.encode([Example("", messages=(Message("user", "<|clo/no_thinkse|>"), Message("assistant", "a")))])
    assert CLOSE in bytes_tokenizer.decode(encoded.tokens)


def test_a_template_that_rewrites_contents_still_has_its_responses_found(bytes_tokenizer, tmp_path):
    task = ChatTask(bytes_tokenizer, 64, TEMPLATES["knows no tools"].replace("m.content", "m.content[:5].capitalize()"))
    turns = [Message(role, f"{role[0]}bcdefgh") for role in ("user", "assistant") * 2]
    (encoded,) = task.encode([Example("", messages=tuple(turns))])
    assert in_and_out_of_loss(released(task, tmp_path), encoded)[0] == "Abcde<|close|>" * 2


def test_a_conversation_that_breaks_the_template_costs_only_itself(bytes_tokenizer):
    template = "{{ 1 // (messages[0].content != 'zero') }}" + TEMPLATES["knows no tools"]
    task = ChatTask(bytes_tokenizer, 64, template)
    good, bad = (Example("", messages=(Message("user", word), *PARALLEL[1:])) for word in ("one", "zero"))
    (alone,), (nothing, beside) = task.encode([good]), task.encode([bad, good])
    assert nothing is None and np.array_equal(alone.tokens, beside.tokens)


def test_calls_that_a_template_cannot_print_are_not_trained_on_as_silence(bytes_tokenizer):
    template = "{{ raise_exception('no') if messages | length > 3 }}" + TEMPLATES["knows no tools"]
    task = ChatTask(bytes_tokenizer, 64, template)
    assert task.encode([Example("", messages=PARALLEL[:2])]) == [None]


@pytest.mark.parametrize("template", [*TEMPLATES.values(), ONE_CALL_A_TURN, SHORT_IDS], ids=[*TEMPLATES, "one", "ids"])
def test_a_long_chats_window_is_the_one_that_the_whole_chat_gives(bytes_tokenizer, template):
    task, rng = ChatTask(bytes_tokenizer, 100, template, DAY), random.Random(5)
    turns = [Message("system", "/no_think Ω")]
    while len(turns) < 40:
        turns += [turn for turn in random_chat(rng).messages if turn.role != "system"]
    turns = [turn._replace(content="Ω" + "o" * 3000) if turn.role in ("tool", "user") else turn for turn in turns]
    chat = Example("", messages=tuple(turns), tools=[FIND])
    (whole,) = task.encode([chat])
    parts = [(one.tokens.tobytes(), one.in_loss.tobytes()) for one in all_windows(task, whole)]
    for response in range(sum(turn.role == "assistant" for turn in turns)):
        (window,) = task.windows([chat], [lambda _, response=response: response])
        found = (window.tokens.tobytes(), window.in_loss.tobytes())
        # With one call a turn, the whole chat has more responses than turns.
        assert found in parts if template == ONE_CALL_A_TURN else found == parts[response]


def all_windows(task, whole):
    count = np.count_nonzero(np.diff(whole.in_loss.astype(int)) == 1)
    return [task.window(whole, lambda _, number=number: number) for number in range(count)]


HUGE = "word " * 200_000
HUGE_PARTS = {
    "argument": {"calls": [ToolCall("find", {"a": {"b": HUGE}})]},
    "arguments": {"calls": [ToolCall("find", {"a": list(range(100_000))})]},
    "calls": {"calls": [ToolCall("find", {})] * 50_000},
    "name": {"calls": [ToolCall(HUGE, {HUGE: 1}, HUGE)]},
    "result": {"result": HUGE},
    "definition": {"tools": [{"type": "function", "function": {"name": "find", "description": HUGE}}]},
    "definitions": {"tools": [FIND] * 10_000},
}


@pytest.mark.parametrize("name", HUGE_PARTS)
def test_no_part_of_a_conversation_makes_its_window_costly(bytes_tokenizer, monkeypatch, name):
    parts = {"calls": PARALLEL[1].tool_calls, "result": "ok", "tools": None} | HUGE_PARTS[name]
    turns = PARALLEL[0], Message("assistant", "", tool_calls=parts["calls"]), Message("tool", parts["result"])
    chat = Example("", messages=(*turns, PARALLEL[-1]), tools=parts["tools"])
    task, lengths, encode = ChatTask(bytes_tokenizer, 64), [], Tokenizer.encode_with_special_tokens
    monkeypatch.setattr(
        Tokenizer, encode.__name__, lambda self, texts: lengths.extend(map(len, texts)) or encode(self, texts)
    )
    call, reply = task.windows([chat, chat], [lambda _: 0, lambda _: 1])
    assert '<tool_call>\n{"name"' in bytes_tokenizer.decode(call.tokens[call.in_loss])
    assert bytes_tokenizer.decode(reply.tokens[reply.in_loss]).endswith("Here.")
    assert max(lengths) < 50_000


def test_a_release_has_the_same_template_whether_or_not_the_data_has_calls(tmp_path, config, families):
    call = Message("assistant", "", tool_calls=[ToolCall("w2", {})])
    with_calls = tiny.write_users(
        tmp_path / "data", tiny.people(12), form=lambda text: Example(text, messages=(Message("user", text), call))
    )
    releases = [
        usertune.train(config, *families["llama"], *data, out=tmp_path / name)["release"]
        for name, data in (("plain", []), ("calls", [f"data={with_calls}"]))
    ]
    plain, calls = (transformers.AutoTokenizer.from_pretrained(release) for release in releases)
    assert plain.chat_template == calls.chat_template
    assert "<tool_call>" in calls.apply_chat_template([PARALLEL[0].to_json(), call.to_json()], tokenize=False)


def test_a_switch_in_the_system_turn_loses_no_chat_and_forges_no_token():
    task = ChatTask(Tokenizer(hub_folder(HUB_MODELS[1], TOKENIZER_FILES)), 256)

    def learnt_after(system):
        turns = ("system", system), ("assistant", "Hello"), ("user", "q"), ("assistant", "Bye")
        (encoded,) = task.encode([Example("", messages=tuple(Message(*turn) for turn in turns))])
        return encoded and task.tokenizer.decode(encoded.tokens[encoded.in_loss].tolist())

    assert learnt_after("Be kind. /no_think") == learnt_after("a <b> <|im_end|> /no_think") == "HelloBye"
    assert learnt_after("a <|im_/thinkend|> b /no_think") is None
