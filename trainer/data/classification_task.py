"""The task of labelling a text, or a pair of texts."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from pipelines.dataset import PAIR_FIELD, Example
from trainer.data.base_task import BaseTask, Excerpt, Pick
from trainer.models.encoded import EncodedExample, with_token_type
from trainer.models.tokenizer import Tokenizer


class ClassificationTask(BaseTask):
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
        """Returns each example's tokens as the encoder was pretrained on them.

        A pair is <s> A </s></s> B </s> for RoBERTa, and [CLS] A [SEP] B [SEP] for BERT.
        """
        openings = [self._opening(example) for example in examples]
        firsts = self.tokenizer.encode([example.text for example in openings])
        seconds = self.tokenizer.encode([(example.fields or {})[PAIR_FIELD] for example in openings])
        return [self._join(first[1:-1], second[1:-1]) for first, second in zip(firsts, seconds, strict=True)]

    def _excerpt(self, example: Example, pick: Pick) -> Excerpt:
        return Excerpt(self._opening(example), pick)

    def _opening(self, example: Example) -> Example:
        """Returns the example with only the start of each text, which is all that a classifier reads."""
        second = (example.fields or {}).get(PAIR_FIELD, "")[: self.whole_characters]
        return Example(example.text[: self.whole_characters], label=example.label, fields={PAIR_FIELD: second})

    def _join(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Joins two texts within `length` tokens. As in transformers, the longer one is cut first."""
        begin, end = [self.tokenizer.begin], [self.tokenizer.end]
        layout = self.tokenizer.pair_layout
        room = self.length - 2 - layout.separators
        if not len(second) or room < 0:
            return np.concatenate([begin, first[: self.length - 2], end], dtype=np.int32)
        # If both must be cut, an odd token goes to the longer one.
        half = (room + 1) // 2 if len(first) > len(second) else room // 2
        first = first[: max(room - len(second), half)]
        ending = with_token_type(np.append(second[: room - len(first)], end), layout.second_token_type)
        return np.concatenate([begin, first, end * layout.separators, ending], dtype=np.int32)


def with_label(tokens: np.ndarray, label_number: int) -> EncodedExample:
    """Returns a classifier's example, in which the last token's target is the label."""
    in_loss = np.append(np.zeros(len(tokens), bool), True)
    return EncodedExample(np.append(tokens, np.int32(label_number)), in_loss)
