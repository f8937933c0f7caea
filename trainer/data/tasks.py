"""Turns an example into the tokens and the loss mask that a task trains on, from that example alone.

`Task` is a closed set. Code that must differ by task branches on its `kind`, which is the config's `task.kind`.
"""

import functools
import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple, assert_never

import numpy as np

from pipelines.dataset import PAIR_FIELD, Example, Message
from trainer.config import CoreConfig
from trainer.data import long_records
from trainer.errors import TrainingError
from trainer.models.chat_template import ASSISTANT, PLAIN_TEMPLATE, USER, ChatTemplate, RenderedChat
from trainer.models.encoded import EncodedExample
from trainer.models.tokenizer import Tokenizer

# A number of options -> the index of the one to use.
Pick = Callable[[int], int]

_EXCERPTS_AT_ONCE = 256


def pick_first(option_count: int) -> int:
    """Always picks the first option."""
    return 0


class _Excerpt(NamedTuple):
    """The part of an example that is tokenized, and how to choose the window within it."""

    example: Example
    pick: Pick
    # The size of the whole example, if this is only a part of it.
    characters_in_all: int | None = None
    # Whether a text goes on before and after it.
    is_cut_at_start: bool = False
    is_cut_at_end: bool = False

    def tokens_in_all(self, encoded: EncodedExample) -> float:
        """Returns the whole example's tokens: counted if this is all of it, and otherwise estimated."""
        if self.characters_in_all is None:
            return len(encoded)
        return self.characters_in_all / long_records.USUAL_CHARACTERS_PER_TOKEN

    def without_false_ends(self, encoded: EncodedExample) -> EncodedExample | None:
        """Returns its tokens without a begin or an end token where the text goes on, or None if too few are left."""
        if not (self.is_cut_at_start or self.is_cut_at_end):
            return encoded
        trimmed = encoded.slice(int(self.is_cut_at_start), len(encoded) - int(self.is_cut_at_end))
        return trimmed if trimmed.input_count > 0 else None


class _BaseTask(ABC):
    """What all tasks share. `length` is the most inputs that one example may have in training."""

    # What an example must have for the task to use it, in words for a message.
    NEEDS: ClassVar[str]

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self.tokenizer = tokenizer
        self.length = length
        self.whole_characters = long_records.whole_characters(length)

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> Sequence[EncodedExample | None]:
        """Returns each example whole, however long it is, or None for one that the task cannot use."""

    def window(self, example: EncodedExample, pick: Pick = pick_first) -> EncodedExample:
        """Returns a part of the example with at most `length` inputs. `pick` chooses among the possible parts."""
        excess = example.input_count - self.length
        start = pick(excess + 1) if excess > 0 else 0
        return example.slice(start, start + self.length + 1)

    def windows(self, examples: Iterable[Example], picks: Iterable[Pick]) -> list[EncodedExample | None]:
        """Returns the window of each example that its pick chooses, or None for one that the task cannot use.

        Of a long example, only the part around that window is tokenized.
        """
        return [
            None if encoded is None else self.window(encoded, excerpt.pick)
            for excerpt, encoded in self._encode_excerpts(examples, picks)
        ]

    def first_windows(self, examples: Iterable[Example]) -> list[EncodedExample]:
        """Returns the first window of each example that the task can use."""
        return [window for window in self.windows(examples, itertools.repeat(pick_first)) if window is not None]

    def token_counts(self, examples: Iterable[Example]) -> list[float]:
        """Returns each example's tokens, or NaN for one that the task cannot use. A long one's are estimated."""
        return [
            math.nan if encoded is None else excerpt.tokens_in_all(encoded)
            for excerpt, encoded in self._encode_excerpts(examples, itertools.repeat(pick_first))
        ]

    def _excerpt(self, example: Example, pick: Pick) -> _Excerpt:
        """Returns the part of the example that holds the window which `pick` chooses. A short one stays whole."""
        return _Excerpt(example, pick)

    def _encode_excerpts(
        self, examples: Iterable[Example], picks: Iterable[Pick]
    ) -> Iterator[tuple[_Excerpt, EncodedExample | None]]:
        excerpts = map(self._excerpt, examples, picks)
        while batch := list(itertools.islice(excerpts, _EXCERPTS_AT_ONCE)):
            for excerpt, encoded in zip(batch, self.encode([excerpt.example for excerpt in batch]), strict=True):
                yield excerpt, None if encoded is None else excerpt.without_false_ends(encoded)


class TextTask(_BaseTask):
    """Language modelling: every token of the text is in the loss."""

    kind: Literal["text"] = "text"
    NEEDS = "text"

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        texts = [example.text for example in examples]
        return [EncodedExample.all_in_loss(tokens) for tokens in self.tokenizer.encode(texts)]

    def anchored(self, window: EncodedExample) -> EncodedExample:
        """Returns a window from within a text with the begin token in place of its first, as a whole text has it.

        Otherwise long texts teach the model that the first position is mid-sentence, and it forgets how texts open.
        The token that then follows the begin token opens no text, so it is left out of the loss.
        """
        if window.tokens[0] == self.tokenizer.begin or window.input_count < 2:
            return window
        tokens, in_loss = window.tokens.copy(), window.in_loss.copy()
        tokens[0], in_loss[1] = self.tokenizer.begin, False
        return EncodedExample(tokens, in_loss)

    def _excerpt(self, example: Example, pick: Pick) -> _Excerpt:
        count = long_records.piece_count(example.text, self.whole_characters)
        if count == 1:
            return _Excerpt(example, pick)
        number = pick(count)
        piece = Example(long_records.piece_of(example.text, number, count))
        return _Excerpt(piece, pick, len(example.text), is_cut_at_start=number > 0, is_cut_at_end=number < count - 1)


class ChatTask(_BaseTask):
    """Conversations in the model's chat template. Only the responses, and the token that ends each, are in the loss."""

    kind: Literal["chat"] = "chat"
    NEEDS = "a response that the chat template accepts"

    def __init__(self, tokenizer: Tokenizer, length: int, template: str | None = None) -> None:
        source = template or tokenizer.chat_template or PLAIN_TEMPLATE
        super().__init__(tokenizer.with_chat_template(source), length)
        self._template = ChatTemplate(source, tokenizer.special_tokens)
        self._encode_as_text = functools.lru_cache(1024)(lambda text: tokenizer.encode([text])[0][1:-1].tolist())
        end_of_turn, spelling = self._find_end_of_turn()
        # The tokens at which a response ends.
        self.stops = {end_of_turn, tokenizer.end}
        self._end_of_turn = re.compile(rf"\s*{re.escape(spelling)}")

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample | None]:
        layouts = [self._template.render(example.messages or ()) for example in examples]
        return [None if chat is None else _up_to_last_target(chat) for chat in self._tokenize(layouts)]

    def prompts(self, conversations: Sequence[Sequence[Message]]) -> list[np.ndarray]:
        """Returns each conversation's tokens up to where a new response begins, or none if the template refuses it."""
        layouts = [self._template.render(messages, to_answer=True) for messages in conversations]
        return [np.empty(0, np.int32) if chat is None else chat.tokens for chat in self._tokenize(layouts)]

    def window(self, example: EncodedExample, pick: Pick = pick_first) -> EncodedExample:
        """Returns the response that `pick` chooses, with all that fits before it.

        A response that is too long to fit is cut, and a quarter of the window goes to what precedes it.
        """
        if example.input_count <= self.length:
            return example
        padded_mask = np.r_[False, False, example.target_mask, False]
        responses = np.flatnonzero(np.diff(padded_mask)).reshape(-1, 2)
        response_start, response_end = responses[pick(len(responses))]
        if response_end - response_start <= self.length:
            start = max(0, response_end - self.length - 1)
        else:
            start = max(0, response_start - max(1, self.length // 4))
        window = _up_to_last_target(example.slice(start, start + self.length + 1))
        assert window is not None, "it holds some of the response"
        return window

    def _excerpt(self, example: Example, pick: Pick) -> _Excerpt:
        turns = example.messages or ()
        characters = sum(len(turn.content) + 1 for turn in turns)
        if characters <= self.whole_characters:
            return _Excerpt(example, pick)
        responses = [number for number, turn in enumerate(turns) if turn.role == ASSISTANT]
        if not responses:
            return _Excerpt(Example(""), pick)
        chosen = responses[pick(len(responses))]
        before = long_records.last_turns(turns[:chosen], self.length)
        kept = (*before, *long_records.first_turns(turns[chosen:], self.length))
        responses_before = sum(turn.role == ASSISTANT for turn in before)
        # There are fewer responses than turns if the template needs consecutive ones joined.
        return _Excerpt(Example("", messages=kept), lambda count: min(responses_before, count - 1), characters)

    def _find_end_of_turn(self) -> tuple[int, str]:
        """Returns the first special token that the template puts after a response, and its spelling."""
        trial = self._template.render([Message(USER, "?"), Message(ASSISTANT, "!")])
        assert trial
        after_response = trial.text[trial.turns[-1].end :]
        (encoding,) = self.tokenizer.encode_with_special_tokens([after_response])
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.tokenizer.special_token_ids:
                return token, after_response[start:end].strip()
        raise TrainingError("The chat template ends a response with no marker, such as eos_token. Set `task.template`.")

    def _tokenize(self, layouts: Sequence[RenderedChat | None]) -> list[EncodedExample | None]:
        encodings = iter(self.tokenizer.encode_with_special_tokens([layout.text for layout in layouts if layout]))
        chats: list[EncodedExample | None] = []
        for layout in layouts:
            if layout is None:
                chats.append(None)
                continue
            encoding = next(encodings)
            chats.append(self._mask_all_but_responses(layout, encoding.ids, encoding.offsets))
        return chats

    def _mask_all_but_responses(
        self, layout: RenderedChat, ids: list[int], offsets: list[tuple[int, int]]
    ) -> EncodedExample:
        # For each character: whether it comes from a turn rather than the template, and whether it is in the loss.
        in_turn, in_response = np.zeros((2, len(layout.text) + 1), bool)
        for role, start, end in layout.turns:
            end_of_turn = self._end_of_turn.match(layout.text, end)
            in_turn[start:end] = True
            in_response[start : end_of_turn.end() if end_of_turn else end] = role == ASSISTANT
        tokens: list[int] = []
        in_loss: list[bool] = []
        for token, (start, end) in zip(ids, offsets, strict=True):
            # A user who types a special token has written ordinary text.
            was_typed = token in self.tokenizer.special_token_ids and in_turn[start:end].any()
            parts = self._encode_as_text(layout.text[start:end]) if was_typed else [token]
            tokens += parts
            in_loss += [bool(in_response[start:end].any())] * len(parts)
        return EncodedExample(np.array(tokens, np.int32), np.array(in_loss, bool))


def _up_to_last_target(example: EncodedExample) -> EncodedExample | None:
    """Returns the example without the tokens after its last target, which teach nothing, or None if it has none."""
    inputs_with_target = np.flatnonzero(example.target_mask)
    if not inputs_with_target.size:
        return None
    return example.slice(0, inputs_with_target[-1] + 2)


class ClassificationTask(_BaseTask):
    """A label for a text or a pair of texts. The label's number follows the tokens, and is alone in the loss."""

    kind: Literal["classification"] = "classification"
    NEEDS = "a label among `task.labels`"

    def __init__(self, tokenizer: Tokenizer, length: int, labels: Sequence[str]) -> None:
        super().__init__(tokenizer, length)
        self.labels = tuple(labels)
        self._label_numbers = {label.casefold(): number for number, label in enumerate(labels)}

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample | None]:
        encoded: list[EncodedExample | None] = []
        for example, tokens in zip(examples, self.inputs(examples), strict=True):
            label_number = self._label_numbers.get((example.label or "").casefold())
            encoded.append(None if label_number is None else with_label(tokens, label_number))
        return encoded

    def inputs(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Returns each example's tokens as RoBERTa was pretrained on them: <s> A </s>, or <s> A </s></s> B </s>."""
        openings = [self._opening(example) for example in examples]
        firsts = self.tokenizer.encode([example.text for example in openings])
        seconds = self.tokenizer.encode([(example.fields or {})[PAIR_FIELD] for example in openings])
        return [self._join(first[1:-1], second[1:-1]) for first, second in zip(firsts, seconds, strict=True)]

    def _excerpt(self, example: Example, pick: Pick) -> _Excerpt:
        return _Excerpt(self._opening(example), pick)

    def _opening(self, example: Example) -> Example:
        """Returns the example with only the start of each text, which is all that a classifier reads."""
        second = (example.fields or {}).get(PAIR_FIELD, "")[: self.whole_characters]
        return Example(example.text[: self.whole_characters], label=example.label, fields={PAIR_FIELD: second})

    def _join(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Joins two texts within `length` tokens. As in transformers, the longer one is cut first."""
        begin, end = [self.tokenizer.begin], [self.tokenizer.end]
        if not len(second) or self.length < 4:
            return np.concatenate([begin, first[: self.length - 2], end], dtype=np.int32)
        room = self.length - 4
        # If both must be cut, an odd token goes to the longer one.
        half = (room + 1) // 2 if len(first) > len(second) else room // 2
        first = first[: max(room - len(second), half)]
        return np.concatenate([begin, first, end, end, second[: room - len(first)], end], dtype=np.int32)


def with_label(tokens: np.ndarray, label_number: int) -> EncodedExample:
    """Returns a classifier's example, in which the last token's target is the label."""
    in_loss = np.append(np.zeros(len(tokens), bool), True)
    return EncodedExample(np.append(tokens, np.int32(label_number)), in_loss)


Task = TextTask | ChatTask | ClassificationTask


def task_for(config: CoreConfig, tokenizer: Tokenizer) -> Task:
    """Returns the task that a config asks for."""
    settings, length = config.task, config.model.sequence_length
    match settings.kind:
        case "text":
            return TextTask(tokenizer, length)
        case "chat":
            return ChatTask(tokenizer, length, settings.template)
        case "classification":
            assert settings.labels, "the config requires them"
            return ClassificationTask(tokenizer, length, settings.labels)
        case _:
            assert_never(settings.kind)
