import json

import numpy as np
from upath import UPath

from trainer.synthesis.pool import Sample, SamplePool
from trainer.synthesis.release import Selection


def test_texts_are_published_in_the_order_of_their_numbers_and_not_shortest_first(tmp_path):
    finished = [Sample(number, 0, "w " * length, False) for length, number in enumerate([3, 0, 2, 1], 1)]
    (tmp_path / "0000001.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in finished))
    (kept,) = Selection(SamplePool(UPath(tmp_path)), is_kept=np.array([True, True, False, True])).batches()
    assert [sample.number for sample in kept] == [0, 1, 3]
