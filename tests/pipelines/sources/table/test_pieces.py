import random

import pytest

from pipelines.dataset import open_dataset
from pipelines.prepare import prepare
from pipelines.sources.table.pieces import cut_into_pieces


@pytest.mark.parametrize("seed", range(20))
def test_the_pieces_laid_end_to_end_are_the_document(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices(["word", "x" * 90, " ", ". ", "\n", "\n\n", "語。", "🙂"], k=400))
    limit = rng.randint(20, 300)
    *full, last = cut_into_pieces(text, limit)
    assert "".join([*full, last]) == text
    assert all(limit // 2 < len(piece) <= limit for piece in full)
    assert 0 < len(last) <= limit


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("A first paragraph.\n\nMore. And more to come", "A first paragraph.\n\n"),
        ("The first sentence. And a second one", "The first sentence. "),
        ("no end of a sentence is anywhere", "no end of a sentence is "),
    ],
)
def test_a_cut_falls_on_the_strongest_break(text, first):
    assert next(cut_into_pieces(text, 30)) == first


def test_a_book_is_one_user_and_keeps_even_its_repeated_passages(save, tmp_path):
    books = {"rounds": "Row, row, row your boat.\n\n" * 50 + "End.", "counts": " ".join(map(str, range(900)))}
    path, options = save("a.jsonl", list(books.items())), {"piece_chars": 60, "validation_share": 0, "test_share": 0}
    result = prepare("table", path, tmp_path / "out", **options)
    train = open_dataset(tmp_path / "out").split("train")
    pieces = [train.read([(user, n) for n in range(count)]) for user, count in enumerate(train.examples_per_user)]
    assert sorted("".join(piece.text for piece in book) for book in pieces) == sorted(books.values())
    assert (result["read"], result["kept"], result["users"], result["capped"]) == (2, 2, 2, {})

    capped = prepare("table", path, tmp_path / "capped", max_examples_per_user=10, **options)
    assert capped["examples"] == 20
    assert capped["capped"] == {"users": 2, "examples_cut_from_kept_records": result["examples"] - 20}
