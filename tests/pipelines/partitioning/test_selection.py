import hashlib
import random
from collections import Counter

import pytest

from pipelines.partitioning.selection import RecordSelector


@pytest.mark.parametrize("seed", range(60))
def test_streaming_in_any_order_equals_sorting_everything(seed):
    rng = random.Random(seed)
    records = [tuple(rng.randbytes(rng.randint(3, 40)) for _ in range(rng.choice([1, 1, 6]))) for _ in range(150)]
    items = [(texts, f"200{rng.randrange(9)}", "", rng.randint(1, 3)) for texts in rng.choices(records, k=300)]
    max_examples, max_bytes = rng.choice([1, 7, 1000]), rng.choice([30, 400, 10**6])

    expected, lost, cut, taken, full = [], Counter(), Counter(), [], False
    for texts in sorted({item[0] for item in items}, key=lambda texts: hashlib.sha256(b"".join(texts)).digest()):
        earliest, *others = sorted(item for item in items if item[0] == texts)
        fitting = []
        for text in texts:
            full = full or len(taken) == max_examples or sum(map(len, taken)) + len(text) > max_bytes
            if not full:
                taken.append(text)
                fitting.append(text)
        if fitting:
            expected.append((tuple(fitting), *earliest[1:]))
            cut["examples_cut_from_kept_records"] += len(texts) - len(fitting)
        lost["duplicate" if fitting else "over_user_cap"] += sum(item[3] for item in others)
        lost["over_user_cap"] += 0 if fitting else earliest[3]

    for _ in range(3):
        rng.shuffle(items)
        selector, dropped, capped = RecordSelector(max_examples, max_bytes), Counter(), Counter()
        for item in items:
            selector.add(item)
            assert len(selector) <= 2 * max_examples
        assert selector.finish(dropped, capped) == expected
        assert dropped == lost
        assert capped == cut + Counter(users=full)
