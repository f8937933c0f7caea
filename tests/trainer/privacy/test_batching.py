from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trainer.harness import text_unit
from trainer.privacy import batching
from trainer.step.shapes import shapes_for


def unpack(rows):
    for tokens, positions, targets, weights in zip(*rows, strict=True):
        real = weights > 0
        if real.any():
            assert np.isclose(weights.sum(), 1)
            starts = np.flatnonzero(positions[real] == 0)[1:]
            examples = zip(np.split(tokens[real], starts), np.split(targets[real], starts), strict=True)
            yield tuple((*inputs.tolist(), int(following[-1])) for inputs, following in examples)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    length=st.integers(2, 70),
    group_size=st.integers(1, 12),
    microbatch_size=st.integers(1, 9),
    buckets=st.integers(1, 8),
    devices=st.sampled_from([1, 3]),
    count=st.integers(0, 25),
    hosts=st.integers(1, 3),
    shapes_per_group=st.sampled_from([1, 2, 3, 99]),
    stretch=st.integers(1, 2),
)
def test_every_unit_comes_out_whole_in_a_row_of_its_own(
    length, group_size, microbatch_size, buckets, devices, count, hosts, shapes_per_group, stretch
):
    rng = np.random.default_rng(count)

    def example():
        return rng.integers(0, 1000, 1 + rng.choice([1, length, rng.integers(1, length + 1)]))

    units = [text_unit(*(example() for _ in range(rng.integers(1, group_size + 1)))) for _ in range(count)]
    shapes = shapes_for(length, group_size, microbatch_size, buckets, stretch=stretch)
    shape_groups = [index // shapes_per_group for index in range(len(shapes))]
    shares, counts = [units[host::hosts] for host in range(hosts)], []
    for share in shares:
        list(batching.microbatches(share, shapes, devices, gather=lambda own: counts.append(own) or own[None]))
    by_host = [
        list(
            batching.microbatches(share, shapes, devices, shape_groups=shape_groups, gather=lambda _: np.array(counts))
        )
        for share in shares
    ]
    assert len({tuple(rows.tokens.shape for rows in turns) for turns in by_host}) == 1
    laid_out = [rows for turns in by_host for rows in turns]
    expected = Counter(tuple(tuple(example.tokens.tolist()) for example in unit) for unit in units)
    assert Counter(unit for rows in laid_out for unit in unpack(rows)) == expected
    assert {rows.tokens.shape for rows in laid_out} <= {(devices * u, p, s) for u, p, s in shapes}
    group_of = {shape[1:]: group for shape, group in zip(shapes, shape_groups, strict=True)}
    for rows in laid_out:
        for unit in unpack(rows):
            (alone,) = batching.microbatches([text_unit(*unit)], shapes, devices)
            assert group_of[alone.tokens.shape[1:]] == group_of[rows.tokens.shape[1:]]
