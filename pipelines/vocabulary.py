"""`vocab`: fits a cased WordPiece vocabulary on a public corpus.

It starts with the special tokens, covers all of printable ASCII, and splits numbers into digits. A word becomes [UNK]
if it has over 100 characters, or a character that is too rare to have a token. A small corpus may give fewer tokens
than were asked for.
"""

import functools
import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from upath import UPath

from pipelines.dataset import DataError, Split
from pipelines.dataset.file_operations import make_folder
from pipelines.dataset.manifest import Shard, read_manifest
from pipelines.dataset.mistakes import SAMPLE_FILE, sample_of
from pipelines.dataset.paths import PathLike, locate
from pipelines.dataset.storage import check_sizes

SPECIAL_TOKENS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "bos_token": "[BOS]", "eos_token": "[EOS]"}
# A key in tokenizer_config.json, so that what the corpus must disclose goes wherever the vocabulary does.
NOT_COVERED_KEY = "usertune_not_covered"
# In the order written. tokenizer.json is what gets loaded, so it comes last.
_FILE_NAMES = ("vocab.txt", "tokenizer_config.json", "tokenizer.json")
MAX_DOCUMENTS = 1_000_000
MAX_SIZE = 1_000_000
_ASCII_CHARACTERS = [char for char in string.printable if not char.isspace()]
# "##" marks a token that continues a word. Digits and punctuation always stand alone, so only letters need it.
_ASCII_TOKENS = [*_ASCII_CHARACTERS, *(f"##{letter}" for letter in string.ascii_letters)]
MIN_SIZE = len(SPECIAL_TOKENS) + len(_ASCII_TOKENS)
_DOCUMENTS_PER_BATCH = 1024
# A match includes the ASCII character before it, since a combining accent may belong to that letter.
_NOT_ASCII = re.compile(r"[\x00-\x7f]?[^\x00-\x7f]+")


def fit_vocabulary(corpus: PathLike, out: PathLike, size: int) -> dict[str, Any]:
    """Writes a tokenizer of at most `size` tokens to `out`, and describes it. The same corpus gives the same files.

    The corpus must be public, since fitting a vocabulary has no privacy guarantee.
    """
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise DataError(f"--size is {size}. Set it from {MIN_SIZE}, which ASCII needs, to {MAX_SIZE:,}.")
    corpus_folder = locate(corpus)
    manifest = read_manifest(corpus_folder)
    if not manifest.public:
        raise DataError(
            f"{corpus_folder} holds users' text, and a vocabulary fitted on it would reveal their words. "
            "Fit it on a corpus made with `usertune decontaminate` or `usertune prepare table --public`."
        )
    check_sizes(corpus_folder, manifest.files)
    shards = manifest.splits["train"]
    document_count = min(sum(shard.examples for shard in shards), MAX_DOCUMENTS)
    if not document_count:
        raise DataError(f"{corpus_folder} has no training documents. Prepare a larger corpus.")

    folder = locate(out)
    _check_output(folder, dict.fromkeys(_FILE_NAMES))  # a first check before the fit, which takes minutes
    read_batches = functools.partial(_read_batches, corpus_folder, shards, document_count)
    tokens = _fit_tokens(read_batches, size)
    files = _encode_files(tokens, manifest.not_covered)
    _check_output(folder, files)
    make_folder(folder)
    # With this, a run can warn if its private text is in the vocabulary's corpus.
    (folder / SAMPLE_FILE).write_text(sample_of(corpus_folder, manifest).model_dump_json())
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return {
        "path": str(folder),
        "size": len(tokens),
        "documents": document_count,
        "not_covered": list(manifest.not_covered),
    }


def _read_batches(corpus: UPath, shards: Sequence[Shard], document_count: int) -> Iterator[list[str]]:
    """Yields batches of the first `document_count` texts, opening one shard at a time.

    Documents are stored in order of hash, so the first ones are a random sample.
    """
    remaining = document_count
    for shard in shards:
        numbers = range(min(shard.examples, remaining))
        if not numbers:
            continue
        remaining -= len(numbers)
        split = Split(corpus, [shard])
        for start in numbers[::_DOCUMENTS_PER_BATCH]:
            yield [example.text for example in split.read_flat(numbers[start : start + _DOCUMENTS_PER_BATCH])]


def _make_tokenizer(tokens: Iterable[str]) -> Tokenizer:
    """Returns a WordPiece tokenizer with these tokens. It keeps case and accents, and splits numbers into digits."""
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=SPECIAL_TOKENS["unk_token"]))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.BertNormalizer(lowercase=False, strip_accents=False)]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Digits(individual_digits=True)]
    )
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _fit_tokens(read_batches: Callable[[], Iterator[list[str]]], size: int) -> list[str]:
    """Returns the vocabulary's tokens, in order of id. It reads the corpus twice."""
    tokenizer = _make_tokenizer([])
    # Each character takes two tokens, with and without "##", and most of the room is kept for words.
    max_characters = (size - MIN_SIZE) // 8
    non_ascii = _rank_non_ascii_characters(read_batches(), tokenizer)[:max_characters]
    # The trainer numbers "##" characters in a random order, and breaks ties by number. Reserving
    # them fixes the order, and keeps a letter that the corpus lacks from making a word unknown.
    reserved = [*SPECIAL_TOKENS.values(), *_ASCII_TOKENS, *non_ascii, *(f"##{char}" for char in non_ascii)]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=reserved,
        initial_alphabet=[*_ASCII_CHARACTERS, *non_ascii],
        limit_alphabet=len(_ASCII_CHARACTERS) + len(non_ascii),
        show_progress=False,
    )
    tokenizer.train_from_iterator(read_batches(), trainer)
    id_by_token = tokenizer.get_vocab(with_added_tokens=False)
    return sorted(id_by_token, key=id_by_token.__getitem__)


def _rank_non_ascii_characters(batches: Iterable[list[str]], tokenizer: Tokenizer) -> list[str]:
    """Returns the characters outside ASCII in the normalised texts, most common first, leaving out whitespace."""
    counts: Counter[str] = Counter()
    for batch in batches:
        matches = []
        for text in batch:
            if not text.isascii():
                matches += _NOT_ASCII.findall(text)
        counts.update(tokenizer.normalizer.normalize_str(" ".join(matches)))
    return [char for char, _ in counts.most_common() if not char.isascii() and not char.isspace()]


def _encode_files(tokens: list[str], not_covered: Sequence[str]) -> dict[str, bytes]:
    """Returns the content of each of the vocabulary's files, by name."""
    tokenizer = _make_tokenizer(tokens)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL_TOKENS, NOT_COVERED_KEY: list(not_covered)}
    token_lines = "".join(f"{token}\n" for token in tokens)
    texts = [token_lines, json.dumps(config, indent=2), tokenizer.to_str(pretty=True)]
    return {name: text.encode() for name, text in zip(_FILE_NAMES, texts, strict=True)}


def _check_output(folder: UPath, files: Mapping[str, bytes | None]) -> None:
    """Raises DataError unless the folder is new, or holds only these files, whole or cut short.

    A model is useless without its vocabulary, so a different one is never overwritten. A file whose content is None,
    because it is not known yet, is judged by its name alone.
    """
    if not folder.exists():
        return
    if not folder.is_dir():
        raise DataError(f"{folder} is a file. Choose a new or empty folder for --out.")
    for existing in folder.iterdir():
        if existing.name == SAMPLE_FILE:
            continue
        content = files.get(existing.name)
        if existing.name not in files or (content and not content.startswith(existing.read_bytes())):
            raise DataError(
                f"{folder} holds another vocabulary or something else ({existing.name!r}). "
                "Choose a new or empty folder for --out."
            )
