"""Divides a chat into its prompt and its response, and collects the responses to each prompt."""

from collections import defaultdict
from typing import NamedTuple

from pipelines.dataset import Example, Message, Split

Prompt = tuple[Message, ...]
_READ_AT_ONCE = 4096


class Exchange(NamedTuple):
    prompt: Prompt  # every turn before the last assistant turn
    response: str


def exchange(example: Example) -> Exchange | None:
    """None if no assistant speaks."""
    turns = example.messages or ()
    last = max((place for place, turn in enumerate(turns) if turn.role == "assistant"), default=None)
    return None if last is None else Exchange(turns[:last], turns[last].content)


def prompt_text(prompt: Prompt) -> str:
    if [turn.role for turn in prompt] == ["user"]:
        return prompt[0].content
    return "\n\n".join(f"{role}: {content}" for role, content in prompt)


def references(split: Split) -> dict[Prompt, dict[int, str]]:
    """Each distinct prompt's responses, by example number. It reads the whole split."""
    found: dict[Prompt, dict[int, str]] = defaultdict(dict)
    for start in range(0, split.examples, _READ_AT_ONCE):
        numbers = range(start, min(start + _READ_AT_ONCE, split.examples))
        for number, example in zip(numbers, split.read_flat(numbers), strict=True):
            if pair := exchange(example):
                found[pair.prompt][number] = pair.response
    return dict(found)
