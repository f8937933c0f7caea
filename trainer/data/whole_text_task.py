"""The task of writing whole texts or conversations, perhaps to a label, as synthetic data needs."""

import re
from collections.abc import Sequence

import numpy as np

from pipelines.dataset import Example, Message
from pipelines.dataset.example import KNOWN_ROLES
from trainer.data.base_task import Excerpt, Pick, pick_first
from trainer.data.text_task import TextTask
from trainer.errors import TrainingError
from trainer.models.chat_template import USER
from trainer.models.encoded import EncodedExample
from trainer.models.tokenizer import Tokenizer

# What precedes a labelled text, after the begin token. Releases were trained with it, so it must stay.
LABEL_PREFIX = "Label: {label}\n"
# A conversation's text has "role: content" for each turn.
_START_OF_TURN = re.compile(rf"^({'|'.join(KNOWN_ROLES)}): ?", re.MULTILINE)


class WholeTextTask(TextTask):
    """Language modelling from the start of each text, so that the model learns how texts begin and end.

    With `labels`, a text follows its label, which is not in the loss. With `conversations`, the texts are transcripts,
    and every speaker's turns are in the loss.
    """

    def __init__(
        self, tokenizer: Tokenizer, length: int, labels: Sequence[str] | None, conversations: bool = False
    ) -> None:
        super().__init__(tokenizer, length)
        self.labels, self.conversations = tuple(labels or ()), conversations
        needs = {"turns": conversations, "a label among `task.labels`": bool(labels)}
        self.NEEDS = " and ".join(need for need, applies in needs.items() if applies) or TextTask.NEEDS
        self._label_numbers = {label.casefold(): number for number, label in enumerate(self.labels)}
        prefixes = [LABEL_PREFIX.format(label=label) for label in self.labels] or [""]
        # For each label, or for none, the tokens that a text follows.
        self.prompts = [tokens[:-1] for tokens in tokenizer.encode(prefixes)]
        if (longest := max(map(len, self.prompts))) >= length:
            raise TrainingError(
                f"The longest of `task.labels` takes {longest} tokens, and `model.sequence_length` is {length}, which "
                "leaves no room for text. Raise it, or shorten the label."
            )

    def prompt_number(self, example: Example) -> int | None:
        """Returns the place of the example's prompt among `prompts`, or None if the task cannot use the example."""
        if self.conversations and not example.messages:
            return None
        return self._label_numbers.get((example.label or "").casefold()) if self.labels else 0

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample | None]:
        encoded: list[EncodedExample | None] = []
        for example, tokens in zip(examples, self.tokenizer.encode([each.text for each in examples]), strict=True):
            number = self.prompt_number(example)
            encoded.append(None if number is None else _after_prompt(self.prompts[number], tokens[1:]))
        return encoded

    def window(self, example: EncodedExample, pick: Pick = pick_first) -> EncodedExample:
        """Returns the start of the example, whatever the pick."""
        return super().window(example)

    def _excerpt(self, example: Example, pick: Pick) -> Excerpt:
        if len(example.text) <= self.whole_characters:
            return Excerpt(example, pick)
        opening = Example(example.text[: self.whole_characters], messages=example.messages, label=example.label)
        return Excerpt(opening, pick, len(example.text), is_cut_at_end=True)


def turns_of(transcript: str) -> list[Message]:
    """Returns the turns of a conversation's text, without the empty ones. What precedes any role is the user's."""
    roles_and_contents = [USER, *_START_OF_TURN.split(transcript)]
    turns = zip(roles_and_contents[::2], roles_and_contents[1::2], strict=True)
    return [Message(role, content.strip()) for role, content in turns if content.strip()]


def _after_prompt(prompt: np.ndarray, tokens: np.ndarray) -> EncodedExample:
    return EncodedExample(np.concatenate([prompt, tokens]), np.arange(len(prompt) + len(tokens)) >= len(prompt))
