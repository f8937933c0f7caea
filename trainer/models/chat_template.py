"""Turns a conversation into text with a model's chat template, and says where each turn lies in that text.

The template is rendered with a numbered stand-in for each turn's content, and the contents are put in afterwards. So
the template, which is a program, never runs on a user's words, and the place of each turn is known exactly.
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

USER = "user"
ASSISTANT = "assistant"
_KNOWN_ROLES = (USER, ASSISTANT, "system", "tool")

# The template for a model that has none.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)

# A stand-in is a turn's number between two of Unicode's private-use characters.
_STAND_IN = re.compile("\ue000(\\d+)\ue001")
# {% generation %} and {% endgeneration %}: transformers' own tags, which mark a response and print nothing.
_GENERATION_TAG = re.compile(r"(?<=\{%)(-?\s*)(end)?generation(?=\s*-?%\})")


class TurnRange(NamedTuple):
    """Where one turn's content lies in the rendered text, as character offsets."""

    role: str
    start: int
    end: int


class RenderedChat(NamedTuple):
    """A conversation as the text that the model reads, with the place of each turn in it."""

    text: str
    turns: list[TurnRange]


class ChatTemplate:
    """A compiled Jinja chat template. One that cannot print a question and its answer is refused."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._template = _compile(source, special_tokens)
        self._cached_skeleton = functools.lru_cache(4096)(self._render_skeleton)
        trial = self.render([Message(USER, "?"), Message(ASSISTANT, "!")])
        if not trial or [turn.role for turn in trial.turns] != [USER, ASSISTANT]:
            raise TrainingError("The chat template does not print a question and its answer. Set `task.template`.")

    def render(self, messages: Sequence[Message], to_answer: bool = False) -> RenderedChat | None:
        """Returns the rendered conversation. With `to_answer`, it ends with what opens the assistant's next turn.

        If the template refuses the order of the roles, each speaker's consecutive turns are joined into one. If it
        refuses that too, the result is None.
        """
        # A role is text from the data too, so only the known ones reach the template.
        turns = [Message(role if role in _KNOWN_ROLES else USER, content) for role, content in messages]
        for attempt in (turns, _join_consecutive_turns(turns)):
            roles = tuple(turn.role for turn in attempt)
            if skeleton := self._cached_skeleton(roles, to_answer):
                return _insert_contents(skeleton, attempt)
        return None

    def _render_skeleton(self, roles: tuple[str, ...], to_answer: bool) -> list[str] | None:
        """Returns [text, turn number, text, ..., text], where the texts are the template's own. None if it fails."""
        stand_ins = [{"role": role, "content": f"\ue000{number}\ue001"} for number, role in enumerate(roles)]
        try:
            return _STAND_IN.split(self._template.render(messages=stand_ins, add_generation_prompt=to_answer))
        except Exception:  # A template can raise anything, and no conversation may end a run.
            return None


def _compile(source: str, special_tokens: Mapping[str, str]) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # By default the `tojson` filter would escape the stand-ins' characters.
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
    plain_jinja = _GENERATION_TAG.sub(_replace_generation_tag, source)
    try:
        return environment.from_string(plain_jinja, {**special_tokens, "raise_exception": _raise_template_error})
    except jinja2.TemplateSyntaxError as error:
        raise TrainingError(f"The chat template is not valid Jinja ({error}). Set `task.template`.") from None


def _replace_generation_tag(tag: re.Match[str]) -> str:
    """Returns a plain Jinja tag that does nothing either, and treats the whitespace around it in the same way."""
    spacing, is_end_tag = tag.groups()
    return spacing + ("endif" if is_end_tag else "if true")


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _join_consecutive_turns(turns: list[Message]) -> list[Message]:
    joined = []
    for role, consecutive_turns in itertools.groupby(turns, lambda turn: turn.role):
        joined.append(Message(role, "\n\n".join(turn.content for turn in consecutive_turns)))
    return joined


def _insert_contents(skeleton: list[str], turns: list[Message]) -> RenderedChat:
    parts = [skeleton[0]]
    length = len(skeleton[0])
    turn_ranges = []
    for turn_number, following_text in zip(skeleton[1::2], skeleton[2::2], strict=True):
        role, content = turns[int(turn_number)]
        turn_ranges.append(TurnRange(role, length, length + len(content)))
        parts += [content, following_text]
        length += len(content) + len(following_text)
    return RenderedChat("".join(parts), turn_ranges)
