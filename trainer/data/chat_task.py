"""The task of answering in a conversation, as the model's chat template lays it out."""

import functools
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from pipelines.dataset import Example, Message
from trainer.data import long_records
from trainer.data.base_task import BaseTask, Excerpt, Pick, pick_first
from trainer.errors import TrainingError
from trainer.models.chat_template import ASSISTANT, PLAIN_TEMPLATE, USER, ChatTemplate, RenderedChat
from trainer.models.encoded import EncodedExample
from trainer.models.tokenizer import Tokenizer


class ChatTask(BaseTask):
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

    def _excerpt(self, example: Example, pick: Pick) -> Excerpt:
        turns = example.messages or ()
        characters = sum(len(turn.content) + 1 for turn in turns)
        if characters <= self.whole_characters:
            return Excerpt(example, pick)
        responses = [number for number, turn in enumerate(turns) if turn.role == ASSISTANT]
        if not responses:
            return Excerpt(Example(""), pick)
        chosen = responses[pick(len(responses))]
        before = long_records.last_turns(turns[:chosen], self.length)
        kept = (*before, *long_records.first_turns(turns[chosen:], self.length))
        responses_before = sum(turn.role == ASSISTANT for turn in before)
        # There are fewer responses than turns if the template needs consecutive ones joined.
        return Excerpt(Example("", messages=kept), lambda count: min(responses_before, count - 1), characters)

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
