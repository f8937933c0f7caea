"""Turns a record into the tokens that a task trains on, from that record alone.

An encoded example is one array. Each entry but the last is an input, and each but the first is the target of the
one before, unless it is marked as `given`. A record that the task cannot use becomes an empty array.
"""

import functools
import logging
import re
from collections.abc import Callable, Sequence

import numpy as np

from pipelines.dataset import PAIR_FIELD, Example, Message, Split
from trainer.config import Config
from trainer.errors import TrainingError
from trainer.models.chat_template import ASSISTANT, PLAIN, USER, ChatTemplate, Layout
from trainer.models.tokenizer import Tokenizer
from trainer.privacy.batching import given, unmarked

log = logging.getLogger("usertune")

# Takes a number of options, and gives the one to use.
Pick = Callable[[int], int]

_UNUSABLE = np.empty(0, np.int32)
_SAMPLED = 256


def first(_: int) -> int:
    return 0


class Text:
    """Every token of the text is predicted."""

    NEEDS = "text"

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length

    def encode(self, examples: Sequence[Example]) -> list[np.ndarray]:
        return self.tokenizer.encode([example.text for example in examples])

    def window(self, tokens: np.ndarray, pick: Pick = first) -> np.ndarray:
        """A part with at most `length` inputs."""
        spare = len(tokens) - self.length - 1
        start = pick(spare + 1) if spare > 0 else 0
        return tokens[start : start + self.length + 1].copy()

    def check(self, split: Split, name: str) -> None:
        """Refuses data that would teach nothing, before any budget is spent on it."""
        # One from each of many users, so that no user decides.
        pairs = [(user, user % split.examples_per_user[user]) for user in spread(split.users, _SAMPLED)]
        sample = split.read(pairs) if pairs else split.read_flat(spread(split.examples, _SAMPLED))
        unusable = sum(not len(tokens) for tokens in self.encode(sample))
        if unusable == len(sample):
            raise TrainingError(f"None of {len(sample)} examples from all over {name} has {self.NEEDS}. Check `task`.")
        if unusable:
            log.warning(
                "Warning: %d of %d sampled examples lack %s, and count for nothing.", unusable, len(sample), self.NEEDS
            )
        if type(self) is Text and sample[0].messages:
            log.info(
                "These are conversations. Set task.kind=chat to learn only the responses, in the model's template."
            )


class Chat(Text):
    """Only the responses are predicted, each with the marker that ends it."""

    NEEDS = "a response that the chat template accepts"

    def __init__(self, tokenizer: Tokenizer, length: int, template: str | None = None) -> None:
        source = template or tokenizer.chat_template or PLAIN
        super().__init__(tokenizer.with_chat_template(source), length)
        self._as_text = functools.lru_cache(1024)(lambda marker: tokenizer.encode([marker])[0][1:-1].tolist())
        self._template = ChatTemplate(source, tokenizer.markers)
        trial = self._template.lay_out([Message(USER, "?"), Message(ASSISTANT, "!")])
        assert trial
        after = trial.text[trial.turns[-1].end :]
        (encoding,) = tokenizer.encode_with_markers([after])
        ends = [pair for pair in zip(encoding.ids, encoding.offsets, strict=True) if pair[0] in tokenizer.marker_ids]
        if not ends:
            raise TrainingError(
                "The chat template ends a response with no marker, such as eos_token. Set `task.template`."
            )
        end_of_turn, (start, end) = ends[0]
        self.stops = {end_of_turn, tokenizer.end}
        self._closing = re.compile(rf"\s*{re.escape(after[start:end].strip())}")

    def encode(self, examples: Sequence[Example]) -> list[np.ndarray]:
        encoded = []
        for tokens in self._marked([self._template.lay_out(example.messages or ()) for example in examples]):
            predicted = np.flatnonzero(tokens[1:] >= 0)
            encoded.append(tokens[: predicted[-1] + 2] if predicted.size else _UNUSABLE)
        return encoded

    def prompts(self, conversations: Sequence[Sequence[Message]]) -> list[np.ndarray]:
        """Each up to where the model's response begins."""
        layouts = [self._template.lay_out(messages, to_answer=True) for messages in conversations]
        return [unmarked(tokens) for tokens in self._marked(layouts)]

    def window(self, tokens: np.ndarray, pick: Pick = first) -> np.ndarray:
        """One response, with all that fits before it. A response too long for that gets a quarter for its context."""
        if len(tokens) <= self.length + 1:
            return tokens
        edges = np.flatnonzero(np.diff(np.r_[False, False, tokens[1:] >= 0, False])).reshape(-1, 2)
        begin, end = edges[pick(len(edges))]
        fits = end - begin <= self.length
        start = max(0, end - self.length - 1 if fits else begin - max(1, self.length // 4))
        part = tokens[start : start + self.length + 1]
        return part[: np.flatnonzero(part >= 0)[-1] + 1].copy()

    def _marked(self, layouts: Sequence[Layout | None]) -> list[np.ndarray]:
        encodings = iter(self.tokenizer.encode_with_markers([layout.text for layout in layouts if layout]))
        return [
            self._mark(layout, (one := next(encodings)).ids, one.offsets) if layout else _UNUSABLE for layout in layouts
        ]

    def _mark(self, layout: Layout, ids: list[int], offsets: list[tuple[int, int]]) -> np.ndarray:
        typed, response = np.zeros((2, len(layout.text) + 1), bool)
        for role, start, end in layout.turns:
            closing = self._closing.match(layout.text, end)
            typed[start:end] = True
            response[start : closing.end() if closing else end] = role == ASSISTANT
        tokens: list[int] = []
        for token, (start, end) in zip(ids, offsets, strict=True):
            spelling, parts = layout.text[start:end], [token]
            # A user who types a marker has written text.
            if token in self.tokenizer.marker_ids and typed[start:end].any():
                parts = self._as_text(spelling)
            tokens += parts if response[start:end].any() else map(given, parts)
        return np.array(tokens, np.int32)


class Classification(Text):
    """The tokens are given, and the last one's target is the label's number."""

    NEEDS = "a label among `task.labels`"

    def __init__(self, tokenizer: Tokenizer, length: int, labels: Sequence[str]) -> None:
        super().__init__(tokenizer, length)
        self._numbers = {label.casefold(): number for number, label in enumerate(labels)}

    def encode(self, examples: Sequence[Example]) -> list[np.ndarray]:
        numbers = [self._numbers.get((example.label or "").casefold()) for example in examples]
        pairs = zip(self.inputs(examples), numbers, strict=True)
        return [_UNUSABLE if number is None else np.append(given(tokens), np.int32(number)) for tokens, number in pairs]

    def inputs(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """As RoBERTa was pretrained: <s> A </s>, or <s> A </s></s> B </s>. The longer text is cut first."""
        firsts = super().encode(examples)
        seconds = self.tokenizer.encode([(example.fields or {}).get(PAIR_FIELD, "") for example in examples])
        return [self._joined(one[1:-1], two[1:-1]) for one, two in zip(firsts, seconds, strict=True)]

    def _joined(self, one: np.ndarray, two: np.ndarray) -> np.ndarray:
        begin, end = [self.tokenizer.begin], [self.tokenizer.end]
        if not len(two) or self.length < 4:
            return np.concatenate([begin, one[: self.length - 2], end], dtype=np.int32)
        room = self.length - 4
        one = one[: max(room - len(two), (room + (len(one) > len(two))) // 2)]
        return np.concatenate([begin, one, end, end, two[: room - len(one)], end], dtype=np.int32)


def task_for(config: Config, tokenizer: Tokenizer) -> Text:
    task, length = config.task, config.model.sequence_length
    if task.labels:
        return Classification(tokenizer, length, task.labels)
    return Chat(tokenizer, length, task.template) if task.kind == "chat" else Text(tokenizer, length)


def spread(total: int, most: int) -> list[int]:
    """Up to `most` of range(total), evenly spaced."""
    count = min(total, most)
    return [number * total // count for number in range(count)]
