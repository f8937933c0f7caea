"""Lays out a conversation with a chat template, and says where the assistant's responses lie in the text.

The text is what the template prints for the real conversation. To find the responses, the template runs again on a copy
with marks in it (see `chat_marks`), and the marks count only if the text around them is the same.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipelines.dataset import Example, Message
from trainer.data import tool_preamble as trial
from trainer.data.chat_forms import forms_of
from trainer.data.chat_marks import Mark, Marker, Place
from trainer.errors import TrainingError
from trainer.models.chat_template import ASSISTANT, USER, ChatInput, ChatTemplate

_NEVER = "(?!)"
_QUESTION, _ANSWER = Message(USER, trial.QUESTION), Message(ASSISTANT, trial.ANSWER)


class TextRange(NamedTuple):
    """A part of a text, as character offsets."""

    start: int
    end: int


class RenderedChat(NamedTuple):
    """A conversation as the text that the model reads."""

    text: str
    # For each character: whether it is known to be the conversation's own, and so no part of a special token.
    is_typed: np.ndarray
    # The assistant's turns, each with its calls and the special token that ends it. A prompt lists none.
    responses: Sequence[TextRange] = ()


class ChatLayout:
    """One chat template, with what made-up conversations show of how it opens and ends a response.

    A template that cannot print a question and its answer is refused. `needs_tools` says that it is one for
    conversations with tool definitions alone.
    """

    def __init__(self, template: ChatTemplate, special_tokens: Collection[str], needs_tools: bool = False) -> None:
        self._template = template
        self._special_token = _any_of(special_tokens)
        self._start_of_special_token = _any_of({spelling[0] for spelling in special_tokens})
        exchange = trial.render_trial(template, [_QUESTION, _ANSWER], needs_tools)
        if not re.search(f"{trial.QUESTION}.*{trial.ANSWER}", exchange, re.DOTALL | re.IGNORECASE):
            raise TrainingError("The chat template does not print a question and its answer. Set `task.template`.")
        end_of_reply = self._special_token.search(_split_at(exchange, trial.ANSWER)[1])
        if not end_of_reply:
            raise TrainingError(
                "The chat template ends a response with no marker, such as eos_token. Set `task.template` to one "
                "that prints a marker, and check that tokenizer.json lists the marker as a special token."
            )
        # What stands between a question and its answer, when that is not the last turn.
        longer = trial.render_trial(template, [_QUESTION, _ANSWER, Message(USER, "?")], needs_tools) or exchange
        self._opening = _split_at(_split_at(longer, trial.ANSWER)[0], trial.QUESTION)[1]
        self._call_opening, end_of_call = self._find_call_markup(end_of_reply[0])
        # The spellings of the special tokens that end a response.
        self.stops = {end_of_reply[0], end_of_call}
        self._stop = _any_of(self.stops)
        self._stop_at_once = re.compile(rf"\s*(?:{self._stop.pattern})")

    def conversation(self, example: Example) -> RenderedChat | None:
        """Returns the conversation with its responses, or None if the template refuses it or they cannot be found."""
        for chat, marker, rendered in self._renderings(example, to_answer=False):
            if with_responses := self._with_responses(chat, marker, rendered):
                return with_responses
        return None

    def prompt(self, example: Example) -> RenderedChat | None:
        """Returns the conversation up to where a new response begins, or None if the template refuses it."""
        for chat, marker, rendered in self._renderings(example, to_answer=True):
            return _with_others_typed(rendered, self._turn_marks(chat, marker, rendered.text, to_answer=True) or [])
        return None

    def _find_call_markup(self, end_of_reply: str) -> tuple[str | None, str]:
        """Returns what precedes the first call's name, or None if no call is printed, and the token after calls."""
        called = trial.render_trial(self._template, [_QUESTION, trial.TRIAL_CALL])
        if trial.CALL_NAME not in called:
            return None, end_of_reply
        replied = trial.render_trial(self._template, [_QUESTION, _ANSWER])
        before_name, before_answer = _split_at(called, trial.CALL_NAME)[0], _split_at(replied, trial.ANSWER)[0]
        markup = before_name[_shared_length(before_name, before_answer) :]
        tokens_after = self._special_token.findall(_split_at(called, trial.ARGUMENT)[1])
        end_of_call = end_of_reply if end_of_reply in tokens_after or not tokens_after else tokens_after[-1]
        return markup.partition(trial.CALL_ID)[0], end_of_call

    def _renderings(self, example: Example, to_answer: bool) -> Iterator[tuple[ChatInput, Marker, RenderedChat]]:
        """Yields each form of the conversation that the template takes, with its marker and its text."""
        if self._call_opening is None and any(turn.tool_calls for turn in example.messages or ()):
            return
        for form in forms_of(example):
            marker = Marker(form)
            chat = marker.mark_typed(form, self._special_token)
            if printed := self._template.render(chat, to_answer):
                text, marks = marker.read(printed)
                is_typed = np.zeros(len(text), bool)
                is_typed[[mark.offset - 1 for mark in marks if mark.offset]] = True
                yield chat, marker, RenderedChat(text, is_typed)

    def _turn_marks(self, chat: ChatInput, marker: Marker, text: str, to_answer: bool = False) -> list[Mark] | None:
        """Returns the marks of the turns in `text`, or None if marks change what the template prints."""
        for with_system, within_whitespace in itertools.product((True, False), (False, True)):
            printed = self._template.render(marker.mark_turns(chat, within_whitespace, with_system), to_answer)
            unmarked, marks = marker.read(printed or "")
            if unmarked == text:
                return [mark for mark in marks if mark.place != Place.TYPED]
        return None

    def _with_responses(self, chat: ChatInput, marker: Marker, rendered: RenderedChat) -> RenderedChat | None:
        marks = self._turn_marks(chat, marker, rendered.text)
        rendered = _with_others_typed(rendered, marks or [])
        own_text = _without_typed(rendered)
        marked_others = sum(mark.place == Place.OTHER_START for mark in marks or ())
        has_unmarked_others = marked_others < sum(turn["role"] != ASSISTANT for turn in chat["messages"])
        if has_unmarked_others and self._has_forged_token(chat, marker, own_text):
            return None
        if marks is None:
            responses = self._responses_by_openings(chat["messages"], own_text)
        else:
            responses = self._responses_by_marks(chat["messages"], own_text, marks)
        return None if responses is None else rendered._replace(responses=responses)

    def _has_forged_token(self, chat: ChatInput, marker: Marker, own_text: str) -> bool:
        """Returns whether the template's edits made a special token out of words that are not the assistant's."""
        turns = [
            turn if turn["role"] == ASSISTANT else marker.mark_typed(turn, self._start_of_special_token)
            for turn in chat["messages"]
        ]
        unforgeable = self._template.render({**chat, "messages": turns}) or own_text
        return len(self._special_token.findall(own_text)) > len(self._special_token.findall(unforgeable))

    def _responses_by_marks(self, turns: Sequence[dict], text: str, marks: list[Mark]) -> list[TextRange] | None:
        """Returns the responses, or None if the template left out a call."""
        printed_calls = {(mark.turn, mark.call) for mark in marks if mark.place == Place.CALL}
        if len(printed_calls) < sum(len(turn.get("tool_calls", ())) for turn in turns):
            return None
        # Each run holds the marks of one assistant's turn, or of the others' turns between two.
        runs = [list(run) for _, run in itertools.groupby(marks, _assistant_turn_of)]
        responses: dict[int, TextRange] = {}
        for number, run in enumerate(runs):
            turn = _assistant_turn_of(run[0])
            # A template may repeat a call's name in its result.
            if turn is not None and turn not in responses:
                earliest = runs[number - 1][-1].offset if number else 0
                latest = runs[number + 1][0].offset if number + 1 < len(runs) else len(text)
                start = self._start_of(turns[turn], text, run[0], earliest)
                responses[turn] = TextRange(start, self._end_of(turns[turn], text, run, latest))
        return list(responses.values())

    def _start_of(self, turn: dict, text: str, first: Mark, earliest: int) -> int:
        """Returns where a response starts, given the first of its marks that the template printed."""
        if first.place == Place.START:
            return first.offset
        # The template cut off the start of the content, as when it moves or drops reasoning.
        if turn["content"] and self._opening and (found := text.rfind(self._opening, earliest, first.offset)) >= 0:
            return found + len(self._opening)
        if first.place == Place.CALL:
            found = text.rfind(self._call_opening or "", earliest, first.offset)
            return found if found >= 0 else first.offset
        # What is left of the content ends at the mark.
        return first.offset - _shared_length(turn["content"].rstrip()[::-1], text[earliest : first.offset][::-1])

    def _end_of(self, turn: dict, text: str, run: list[Mark], latest: int) -> int:
        """Returns where a response ends: after its special token, if that comes before anyone else's words."""
        calls = [mark for mark in run if mark.place == Place.CALL][: len(turn.get("tool_calls", ()))]
        last = calls[-1] if calls else run[-1]
        search = self._stop_at_once.match if last.place == Place.END else self._stop.search
        stop = search(text, last.offset, latest)
        return stop.end() if stop else last.offset

    def _responses_by_openings(self, turns: Sequence[dict], text: str) -> list[TextRange] | None:
        """Returns the text from each opening of a response to the next stop, or None unless each turn has one."""
        starts = [found.end() for found in re.finditer(re.escape(self._opening) or _NEVER, text)]
        if len(starts) != sum(turn["role"] == ASSISTANT for turn in turns):
            return None
        responses = []
        for start, latest in itertools.pairwise([*starts, len(text)]):
            if not (stop := self._stop.search(text, start, latest)):
                return None
            responses.append(TextRange(start, stop.end()))
        return responses


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of these at each place, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=lambda one: (-len(one), one)))) or _NEVER)


def _split_at(text: str, word: str) -> tuple[str, str]:
    """Returns the text before and after the word's first occurrence, in whatever case the template printed it."""
    before, *after = re.split(word, text, maxsplit=1, flags=re.IGNORECASE)
    return before, "".join(after)


def _shared_length(first: str, second: str) -> int:
    """Returns the number of characters with which both texts begin."""
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, first, second)))


def _assistant_turn_of(mark: Mark) -> int | None:
    return mark.turn if mark.place in (Place.START, Place.END, Place.CALL) else None


def _with_others_typed(rendered: RenderedChat, marks: Sequence[Mark]) -> RenderedChat:
    """Returns it with the others' contents as typed, since a template's edits may make a special token of them."""
    is_typed = rendered.is_typed.copy()
    for first, second in itertools.pairwise(marks):
        if (first.place, second.place) == (Place.OTHER_START, Place.OTHER_END):
            is_typed[first.offset : second.offset] = True
    return rendered._replace(is_typed=is_typed)


def _without_typed(rendered: RenderedChat) -> str:
    """Returns the text with NUL for each typed character, so that a search finds only the template's own markup."""
    characters = np.frombuffer(rendered.text.encode("utf-32-le"), "<u4")
    return np.where(rendered.is_typed, 0, characters).astype("<u4").tobytes().decode("utf-32-le")
