"""Runs a model's chat template as transformers' `apply_chat_template` does, in Jinja's sandbox."""

import datetime
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trainer.errors import TrainingError

USER = "user"
ASSISTANT = "assistant"
SYSTEM = "system"
TOOL = "tool"

# The template for a model that has none.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)

# Stands for the date of a run that began before templates were told one. Its template is still told none.
NO_DATE = datetime.date.min

# A conversation as a template takes it: its `messages`, `tools` and `documents`, as JSON values.
ChatInput = Mapping[str, Any]


class ChatTemplate:
    """A compiled Jinja chat template. For it the time is always the start of `date`, so that its output is fixed."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], date: datetime.date) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._date = date
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        functions: dict[str, Callable[[str], str]] = {"raise_exception": _raise_template_error}
        if date != NO_DATE:
            functions["strftime_now"] = lambda pattern: date.strftime(pattern)
        try:
            self._template = environment.from_string(source, {**special_tokens, **functions})
        except jinja2.TemplateSyntaxError as error:
            raise TrainingError(f"The chat template is not valid Jinja ({error}). Set `task.template`.") from None

    def with_preamble(self, preamble: str) -> "ChatTemplate":
        """Returns the template with more Jinja put before it."""
        return ChatTemplate(preamble + self.source, self._special_tokens, self._date)

    def render(self, chat: ChatInput, to_answer: bool = False) -> str | None:
        """Returns the conversation's text, or None if the template refuses it.

        With `to_answer`, the text ends with what opens the assistant's next turn.
        """
        try:
            text = self._template.render({"tools": None, "documents": None, **chat}, add_generation_prompt=to_answer)
            text.encode()  # The tokenizer would fail on a lone surrogate.
        except Exception:  # A template can raise anything, and no conversation may end a run.
            return None
        return text


class _GenerationTag(Extension):
    """transformers' {% generation %} block, which marks a response and prints its body unchanged."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print_body"), [], [], body).set_lineno(line)

    def _print_body(self, caller: Callable[[], str]) -> str:
        return caller()


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Sequence[str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter of transformers. Jinja's own sorts the keys, and escapes HTML and all that is not ASCII."""
    pair = (separators[0], separators[1]) if separators else None
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=pair, sort_keys=sort_keys)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
