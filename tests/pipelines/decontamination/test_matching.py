import random
from collections import defaultdict

import numpy as np
import pytest

from pipelines.dataset import DataError
from pipelines.decontamination.buckets import MAX_IDS_PER_BUCKET, KeyBuckets, gather, scatter
from pipelines.decontamination.matching import band_keys, passage_keys, profile_texts
from pipelines.decontamination.urls import find_excluded_domain, normalise_url, parse_domain
from pipelines.decontamination.words import hash_words
from tests.pipelines.decontamination import plain


def hashes(text):
    return hash_words([text]).values.tolist()


def test_words_share_a_hash_exactly_when_they_are_equal():
    rng = random.Random(0)
    stems = ["", "x" * 7, "x" * 8, "x" * 15, "ab" * 40]
    pool = [
        rng.choice(stems) + "".join(rng.choices("aB1", k=rng.randint(1, 3))) + rng.choice(stems) for _ in range(900)
    ]
    texts = [rng.choice(["", " "]) + rng.choice(" .\n_").join(rng.sample(pool, rng.randint(1, 30))) for _ in range(200)]
    found = hash_words(texts)
    assert found.counts.tolist() == [len(plain.words(text)) for text in texts]
    pairs = set(zip((word for text in texts for word in plain.words(text)), found.values.tolist(), strict=True))
    assert len(pairs) == len({word for word, _ in pairs}) == len({value for _, value in pairs})


def test_case_form_and_punctuation_do_not_count():
    assert hashes("It’s a “CAFÉ” — ﬁne,\u00a0STRAßE soft\u00adware") == hashes(
        "it's a cafe\u0301 fine strasse software"
    )
    assert hashes("café") != hashes("cafe")
    assert [len(hashes(text)) for text in ("今日は雨", "हिन्दी भाषा", "Привет, мир")] == [4, 2, 2]
    assert hashes("?!") != hashes("🙂🙂")


def test_the_measures_agree_with_plain_loops():
    rng, passages = random.Random(1), 0
    for _ in range(300):
        vocabulary = rng.choice([2, 5000])
        one = plain.prose(rng, rng.choice([1, 4, 5, 13, 49, 50, 51, 90, 200]), vocabulary)
        edited = plain.changed(rng, one, min(rng.randrange(5), len(one.split())))
        other = f"{plain.prose(rng, rng.choice([0, 0, 80]), vocabulary)} {edited}"
        a, _, b = profile_texts([one, "in between", other])
        assert a.similarity(b) == b.similarity(a) == plain.similarity(one, other)
        assert a.count_passage_words(b) == b.count_passage_words(a) == plain.passage(one, other)
        passages += bool(a.count_passage_words(b))
    assert 50 < passages < 250


def test_a_repeated_sentence_is_no_passage():
    rng = random.Random(2)
    sentence = plain.prose(rng, 20)
    repeats, once = profile_texts([f"{sentence} " * 5, f"{plain.prose(rng, 200)} {sentence}"])
    assert repeats.count_passage_words(once) == 0


@pytest.mark.parametrize("length", [30, 400])
def test_bands_propose_pairs_as_often_as_minhash_promises(length):
    rng = random.Random(3)
    for extra in (length // 5, length):
        texts = [plain.prose(rng, length) for _ in range(600)]
        longer = [f"{text} {plain.prose(rng, extra)}" for text in texts]
        shared = (band_keys(hash_words(texts)) == band_keys(hash_words(longer))).any(axis=1).mean()
        promised = 1 - (1 - plain.similarity(texts[0], longer[0]) ** 6) ** 20
        assert shared == pytest.approx(promised, abs=0.01 if promised > 0.99 else 0.08)


def test_a_shared_run_of_25_words_always_shares_a_key():
    rng = random.Random(4)
    for _ in range(200):
        run, before = plain.prose(rng, 25), rng.choice([0, 7, 25])
        texts = [f"{plain.prose(rng, before)} {run} {plain.prose(rng, 25 - before)}", f"{run} {plain.prose(rng, 60)}"]
        keys, text_numbers = passage_keys(hash_words([*texts, run, plain.prose(rng, 70)]))
        assert set(keys[text_numbers == 0]) & set(keys[text_numbers == 1])
        assert set(text_numbers) == {0, 1, 3}
        assert not set(keys[text_numbers == 3]) & set(keys[text_numbers < 3])


def test_buckets_keep_the_lowest_ids_however_the_rows_come(monkeypatch):
    monkeypatch.setattr("pipelines.decontamination.buckets._CHUNK_BYTES", 500)
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.zipf(1.5, 900) % 300, rng.integers(200, size=900)]).astype(np.uint64) + (1 << 63)
    asking = np.column_stack([np.arange(320), np.arange(320)]).astype(np.uint64) + (1 << 63)
    members = defaultdict(set)
    for key, id in rows.tolist():
        members[key].add(id)
    assert max(map(len, members.values())) > 10 * MAX_IDS_PER_BUCKET
    expected = sorted(
        [member, id] for key, id in asking.tolist() for member in sorted(members[key])[:MAX_IDS_PER_BUCKET]
    )
    for places in (1, 7, 400):
        pieces = [piece for _, piece in scatter(rows, rng.integers(places, size=900))]
        assert sorted(KeyBuckets(gather(pieces)).find_pairs(asking).tolist()) == expected
    assert KeyBuckets([]).find_pairs(asking).tolist() == []


def test_spellings_of_one_url_agree_and_other_pages_do_not():
    same = [
        "https://example.com/news/café?a=1&b=2",
        " HTTP://WWW.Example.COM:80/news/caf%C3%A9/?b=2&a=1#comments",
        "example.com./old/../news//café/index.html?utm_source=x&a=1&fbclid=9&b=2",
        "//me@example.com/news/./café?a=%31&b=2&",
    ]
    others = [
        "https://example.com/news/café?a=1&b=3",
        "https://example.com/news/café",
        "https://example.com/News/café?a=1&b=2",
        "https://m.example.com/news/café?a=1&b=2",
        "https://example.com/news/caf%E9",
        "https://example.com/news/caf%E8",
        "http://[broken/a",
        "not a url",
    ]
    assert len(set(map(normalise_url, same))) == 1
    assert len(set(map(normalise_url, [same[0], *others]))) == 1 + len(others)
    assert normalise_url("http://bücher.example/") == normalise_url("https://xn--bcher-kva.example")


def test_a_domain_covers_its_subdomains_and_nothing_else():
    spellings = ["stackoverflow.com", " StackOverflow.com. ", "*.stackoverflow.com", "https://stackoverflow.com/"]
    domains = set(map(parse_domain, spellings))
    assert domains == {"stackoverflow.com"}
    for url in ("https://stackoverflow.com/q/1", "http://RU.meta.stackoverflow.com.:8080", "stackoverflow.com/a"):
        assert find_excluded_domain(url, domains) == "stackoverflow.com"
    for host in ("notstackoverflow.com", "stackoverflow.com.example", "a.example/stackoverflow.com", ""):
        assert find_excluded_domain(f"https://{host}", domains) is None
    assert find_excluded_domain("https://example.com/a", {"www.example.com"})
    for wrong in ("", "com", "a.com,b.com", "a.com b.com", "a.com/questions"):
        with pytest.raises(DataError, match="not one domain"):
            parse_domain(wrong)
