"""Real posts and articles, planted in real C4."""

import gzip
import json
import random
from collections import Counter

import pytest

from pipelines.decontamination import decontaminate
from pipelines.formats.tfrecords import parse_example, read_records
from pipelines.prepare import prepare
from tests.pipelines.decontamination import plain


def c4_samples(real_data):
    """Each sample as {URL: text}."""
    with gzip.open(next((real_data / "c4/jsonl").iterdir()), "rt") as lines:
        first = {row["url"]: row["text"] for row in map(json.loads, lines)}
    records = (data for file in (real_data / "c4/tfds").rglob("*.tfrecord-*") for _, data in read_records(file))
    return first, {row["url"][0].decode(): row["text"][0].decode() for row in map(parse_example, records)}


@pytest.mark.slow
def test_each_sample_is_read_whole_with_its_urls(real_data, tmp_path):
    for name, count, sample in zip(("jsonl", "tfds"), (1000, 1200), c4_samples(real_data), strict=True):
        result = decontaminate(real_data / "c4" / name, tmp_path / name)
        assert (result["read"], result["kept"]) == (count, count)
        assert {example.url: example.text for example in plain.kept(tmp_path / name)} == sample


@pytest.mark.slow
@pytest.mark.parametrize("sentences", [False, True])
def test_planted_text_goes_and_clean_text_stays_once(real_data, tmp_path, sentences):
    rng, (first, second) = random.Random(0), c4_samples(real_data)
    clean, in_both = first | second, first.keys() & second.keys()
    assert (len(clean), len(in_both)) == (2000, 200)
    prepare("stackexchange", real_data / "stackexchange", tmp_path / "posts")
    prepare("news", real_data / "news/articles.jsonl.gz", tmp_path / "articles")
    hosts = sorted(clean.values())

    def edited(text):
        return plain.changed(rng, text, -(-len(text.split()) // 100))

    def inside(text):
        return f"{rng.choice(hosts)}\n{text}\n{rng.choice(['', rng.choice(hosts)])}"

    ways = {"verbatim": str, "edited": edited, "inside": inside, "both": lambda text: inside(edited(text))}
    planted = []
    for name in ("posts", "articles"):
        long = [example.text for example in plain.kept(tmp_path / name) if len(example.text.split()) >= 100]
        rng.shuffle(long)
        for way, plant in ways.items():
            planted += [(plant(long.pop()), f"https://{way}.{name}.test/{n}") for n in range(250)]

    inputs = [real_data / "c4", plain.write_pages(tmp_path / "planted.jsonl", planted)]
    against = [tmp_path / ("sentences" if sentences else "posts"), tmp_path / "articles"]
    if sentences:  # as the paper's Stack Overflow is stored
        prepare("stackexchange", real_data / "stackexchange", against[0], sentences=True)
    result = decontaminate(inputs, tmp_path / "out", against=against)
    assert result["read"] == 2200 + 2000
    stayed = Counter(example.url for example in plain.kept(tmp_path / "out"))
    missed = Counter(url.split("/")[2] for _, url in planted if url in stayed)
    lost = clean.keys() - stayed.keys()
    print(f"planted pages that stayed: {dict(missed)}; clean pages that went: {sorted(lost)}; {result['dropped']}")
    assert max(missed.values(), default=0) <= 0.01 * 250
    assert len(lost) <= 0.005 * len(clean)
    assert [stayed[url] for url in in_both] == [1] * 200
