"""Divides a chat into its prompt and its response, and collects the responses to each prompt."""

from collections import defaultdict
from typing import NamedTuple

from pipelines.dataset import Example, Message, Split

Prompt = tuple[Message, ...]
_EXAMPLES_PER_READ = 4096


class Exchange(NamedTuple):
    """A chat, divided at the assistant's last reply."""

    prompt: Prompt  # every turn before that one
    response: str


def find_last_exchange(example: Example) -> Exchange | None:
    """Returns the chat's last reply with the turns before it, or None if it has none. A tool call is no reply."""
    turns = example.messages or ()
    for position in reversed(range(len(turns))):
        if turns[position].role == "assistant" and not turns[position].tool_calls:
            return Exchange(turns[:position], turns[position].content)
    return None


def render_prompt(prompt: Prompt) -> str:
    """Returns the prompt as plain text: a lone user turn as it is, and otherwise each turn as "role: content"."""
    if [turn.role for turn in prompt] == ["user"]:
        return prompt[0].content
    return "\n\n".join(f"{role}: {content}" for role, content in prompt)


def collect_references(split: Split) -> dict[Prompt, dict[int, str]]:
    """Returns each distinct prompt's responses, by example number. It reads the whole split."""
    responses_by_prompt: dict[Prompt, dict[int, str]] = defaultdict(dict)
    for start in range(0, split.examples, _EXAMPLES_PER_READ):
        numbers = range(start, min(start + _EXAMPLES_PER_READ, split.examples))
        for number, example in zip(numbers, split.read_flat(numbers), strict=True):
            if exchange := find_last_exchange(example):
                responses_by_prompt[exchange.prompt][number] = exchange.response
    return dict(responses_by_prompt)
