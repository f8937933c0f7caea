"""A vocabulary from `usertune vocab` as a `seqio.Vocabulary`."""

from collections.abc import Sequence

import numpy as np
import seqio
import tensorflow as tf
from tokenizers import Tokenizer

from pipelines.dataset import DataError
from pipelines.dataset.paths import PathLike, locate
from pipelines.vocabulary import SPECIAL_TOKENS


class WordPieceVocabulary(seqio.Vocabulary):
    """A seqio vocabulary that runs the same tokenizer as the trainer, so that both give the same ids.

    seqio's BertWordPieceVocabulary would not: it keeps the digits of a number together.
    """

    def __init__(self, folder: PathLike) -> None:
        super().__init__()
        file = locate(folder) / "tokenizer.json"
        remedy = "Name a folder that `usertune vocab` wrote, or the release of a model that uses one."
        if not file.is_file():
            raise DataError(f"{file} does not exist. {remedy}")
        try:
            self._tokenizer = Tokenizer.from_buffer(file.read_bytes())
        except Exception as error:  # The library raises the base class.
            raise DataError(f"{file} cannot be read ({error}). {remedy}") from None
        id_by_role = {role: self._tokenizer.token_to_id(token) for role, token in SPECIAL_TOKENS.items()}
        self._special_ids = {role: token_id for role, token_id in id_by_role.items() if token_id is not None}
        if None in id_by_role.values() or self._special_ids["pad_token"] != self.pad_id:
            raise DataError(f"{file} lacks a marker, or its id 0 is not [PAD] as seqio requires. {remedy}")
        # If a user typed "[EOS]", that is encoded as ordinary text and not as the special token.
        self._tokenizer.encode_special_tokens = True

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._tokenizer.encode_special_tokens = True  # pickling loses this setting

    def __eq__(self, other: object) -> bool:
        """Compares by content, since a seqio Mixture checks that its tasks' vocabularies are equal."""
        return isinstance(other, WordPieceVocabulary) and self._tokenizer.to_str() == other._tokenizer.to_str()

    def __hash__(self) -> int:
        return self._base_vocab_size

    @property
    def bos_id(self) -> int:
        """The id of [BOS], which starts a text."""
        return self._special_ids["bos_token"]

    @property
    def eos_id(self) -> int:
        """The id of [EOS], which ends a text."""
        return self._special_ids["eos_token"]

    @property
    def unk_id(self) -> int:
        """The id of [UNK], which stands for a word that the vocabulary cannot spell."""
        return self._special_ids["unk_token"]

    @property
    def _base_vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def _encode(self, s: str | bytes) -> list[int]:
        return self._tokenizer.encode(tf.compat.as_text(s), add_special_tokens=False).ids

    def _decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Returns the text of the ids. It shows [UNK], and leaves out the other special tokens."""
        hidden_ids = (self.pad_id, self.bos_id, self.eos_id)
        shown_ids = [int(token_id) for token_id in ids if token_id not in hidden_ids]
        return self._tokenizer.decode(shown_ids, skip_special_tokens=False)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        s = tf.convert_to_tensor(s)
        if s.shape.rank:
            row_spec = tf.RaggedTensorSpec([None] * s.shape.rank, tf.int32, ragged_rank=s.shape.rank - 1)
            return tf.map_fn(self._encode_tf, s, fn_output_signature=row_spec)
        return tf.ensure_shape(tf.numpy_function(self._encode_array, [s], tf.int32, stateful=False), [None])

    def _encode_array(self, text: bytes | np.ndarray) -> np.ndarray:
        """Encodes one text, which TensorFlow passes as bytes in a graph, and as a 0-d array outside one."""
        return np.array(self._encode(np.asarray(text, object).item()), np.int32)

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        if len(ids.shape) > 1:
            return tf.map_fn(self._decode_tf, ids, fn_output_signature=tf.string)
        return tf.ensure_shape(tf.numpy_function(self._decode, [ids], tf.string, stateful=False), [])
