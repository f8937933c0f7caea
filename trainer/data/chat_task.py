"""The task of answering in a conversation, as the model's chat template lays it out."""

import datetime
import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from pipelines.dataset import Example, Message
from trainer.data import long_chats
from trainer.data.base_task import BaseTask, Excerpt, Pick, pick_first
from trainer.data.chat_layout import ChatLayout, RenderedChat
from trainer.data.tool_preamble import with_tool_use
from trainer.models.chat_template import ASSISTANT, PLAIN_TEMPLATE, ChatTemplate
from trainer.models.encoded import EncodedExample
from trainer.models.tokenizer import Tokenizer


class ChatTask(BaseTask):
    """Conversations in the model's chat template.

    Only the responses are in the loss: the assistant's replies and tool calls, and the token that ends each. Its
    `tokenizer` has the templates as they are used, with any extension for tools. `date` is today's for the template.

    Text that the template adds before a reply, such as an empty <think> block, is not in the loss. A special token that
    a conversation spells out stays text, in arguments, results and definitions too. Added tokens that are not special,
    such as Qwen's <think>, become tokens as they do in transformers. A conversation is not used if the template's own
    edits, such as cutting out /no_think, would join its words into a special token.
    """

    kind: Literal["chat"] = "chat"
    NEEDS = "a response that the chat template accepts"

    def __init__(
        self, tokenizer: Tokenizer, length: int, template: str | None = None, date: datetime.date | None = None
    ) -> None:
        date = date or datetime.date.today()
        source = template or tokenizer.chat_template or PLAIN_TEMPLATE
        default = with_tool_use(ChatTemplate(source, tokenizer.special_tokens, date))
        tool_source = None if template else tokenizer.tool_template
        super().__init__(tokenizer.with_chat_template(default.source, tool_source), length)
        special_ids = tokenizer.special_ids_by_spelling
        self._layout = self._tool_layout = ChatLayout(default, special_ids)
        if tool_source:
            tool_template = ChatTemplate(tool_source, tokenizer.special_tokens, date)
            self._tool_layout = ChatLayout(tool_template, special_ids, needs_tools=True)
        self._encode_as_text = functools.lru_cache(1024)(lambda text: tokenizer.encode([text])[0][1:-1].tolist())
        # The tokens at which a response ends.
        self.stops = {tokenizer.end, *(special_ids[stop] for stop in self._layout.stops | self._tool_layout.stops)}

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample | None]:
        chats = self._tokenize([self._lay_out(example) for example in examples])
        return [None if chat is None else _up_to_last_target(chat) for chat in chats]

    def prompts(self, conversations: Sequence[Example | Sequence[Message]]) -> list[np.ndarray]:
        """Returns each conversation's tokens up to where a new response begins, or none if the template refuses it."""
        examples = [one if isinstance(one, Example) else Example("", messages=tuple(one)) for one in conversations]
        layouts = [self._layout_for(example).prompt(example) for example in examples]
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
        characters = long_chats.character_count(example)
        if characters <= self.whole_characters:
            return Excerpt(example, pick)
        responses = [number for number, turn in enumerate(example.messages or ()) if turn.role == ASSISTANT]
        if not responses:
            return Excerpt(Example(""), pick)
        part, responses_before = long_chats.around_response(example, responses[pick(len(responses))], self.length)
        # There are fewer responses than turns if the template needs consecutive ones joined.
        return Excerpt(part, lambda count: min(responses_before, count - 1), characters)

    def _layout_for(self, example: Example) -> ChatLayout:
        return self._tool_layout if example.tools else self._layout

    def _lay_out(self, example: Example) -> RenderedChat | None:
        if not example.messages:
            return None
        chat = self._layout_for(example).conversation(example)
        if chat and any(turn is long_chats.ELIDED_REPLY for turn in example.messages):
            return chat._replace(responses=chat.responses[:-1])
        return chat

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
        in_response = np.zeros(len(layout.text), bool)
        for start, end in layout.responses:
            in_response[start:end] = True
        tokens: list[int] = []
        in_loss: list[bool] = []
        for token, (start, end) in zip(ids, offsets, strict=True):
            # A user who types a special token has written ordinary text.
            was_typed = token in self.tokenizer.special_token_ids and layout.is_typed[start:end].any()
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
