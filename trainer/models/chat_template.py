"""Lays a conversation out with a model's chat template.

The template sees stand-ins for the turns' texts, so that it runs on no user's words and their places are known.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipelines.dataset import Message
from trainer.errors import TrainingError

USER, ASSISTANT = "user", "assistant"
_ROLES = (USER, ASSISTANT, "system", "tool")

# For a model that brings none.
PLAIN = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)

_STAND_IN = re.compile("\ue000(\\d+)\ue001")
# transformers' own tags, which mark a response and print nothing.
_GENERATION_TAG = re.compile(r"(?<=\{%)(-?\s*)(end)?generation(?=\s*-?%\})")


class Span(NamedTuple):
    """Where one turn's text lies."""

    role: str
    start: int
    end: int


class Layout(NamedTuple):
    text: str
    turns: list[Span]


class ChatTemplate:
    def __init__(self, source: str, markers: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False}  # It would spoil the stand-ins.
        plain_jinja = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
        try:
            self._template = environment.from_string(plain_jinja, {**markers, "raise_exception": _refuse})
        except jinja2.TemplateSyntaxError as error:
            raise TrainingError(f"The chat template is not valid Jinja ({error}). Set `task.template`.") from None
        self._pieces = functools.lru_cache(4096)(self._render)
        trial = self.lay_out([Message(USER, "?"), Message(ASSISTANT, "!")])
        if not trial or [turn.role for turn in trial.turns] != [USER, ASSISTANT]:
            raise TrainingError("The chat template does not print a question and its answer. Set `task.template`.")

    def lay_out(self, messages: Sequence[Message], to_answer: bool = False) -> Layout | None:
        """None if the template refuses the order of the roles, even with each speaker's runs of turns joined."""
        # A role is text from the data too, so only the known ones reach the template.
        turns = [Message(role if role in _ROLES else USER, content) for role, content in messages]
        runs = itertools.groupby(turns, lambda turn: turn.role)
        joined = [Message(role, "\n\n".join(turn.content for turn in run)) for role, run in runs]
        for attempt in (turns, joined):
            if pieces := self._pieces(tuple(turn.role for turn in attempt), to_answer):
                return _filled(pieces, attempt)
        return None

    def _render(self, roles: tuple[str, ...], to_answer: bool) -> list[str] | None:
        """The template's own text, alternating with the numbers of the turns."""
        stand_ins = [{"role": role, "content": f"\ue000{number}\ue001"} for number, role in enumerate(roles)]
        try:
            return _STAND_IN.split(self._template.render(messages=stand_ins, add_generation_prompt=to_answer))
        except Exception:  # A template is a program, and no conversation may end a run.
            return None


def _filled(pieces: list[str], turns: list[Message]) -> Layout:
    parts, spans, length = [pieces[0]], [], len(pieces[0])
    for number, following in zip(pieces[1::2], pieces[2::2], strict=True):
        role, content = turns[int(number)]
        spans.append(Span(role, length, length + len(content)))
        parts += [content, following]
        length += len(content) + len(following)
    return Layout("".join(parts), spans)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
