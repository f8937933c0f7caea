"""The task of modelling plain text."""

from collections.abc import Sequence
from typing import Literal

from pipelines.dataset import Example
from trainer.data import long_records
from trainer.data.base_task import BaseTask, Excerpt, Pick
from trainer.models.encoded import EncodedExample


class TextTask(BaseTask):
    """Language modelling: every token of the text is in the loss."""

    kind: Literal["text"] = "text"
    NEEDS = "text"
    # Only a `WholeTextTask` has these.
    labels: tuple[str, ...] = ()
    conversations = False

    def encode(self, examples: Sequence[Example]) -> Sequence[EncodedExample | None]:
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

    def _excerpt(self, example: Example, pick: Pick) -> Excerpt:
        count = long_records.piece_count(example.text, self.whole_characters)
        if count == 1:
            return Excerpt(example, pick)
        number = pick(count)
        piece = Example(long_records.piece_of(example.text, number, count))
        return Excerpt(piece, pick, len(example.text), is_cut_at_start=number > 0, is_cut_at_end=number < count - 1)
