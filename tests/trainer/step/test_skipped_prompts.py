"""Computing logits only for the answers of chats changes nothing but the work."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import tiny
from tests.trainer.harness import Harness
from trainer.models import loss
from trainer.models.encoded import EncodedExample
from trainer.models.loss import Chunking, output_loss
from trainer.step import tactics

TOKENS, WIDTH, VOCABULARY = 22, 8, 13


def arrays(seed, rows):
    rng = np.random.default_rng(seed)
    shares_in_loss = np.linspace(0, 1, rows)[:, None]
    weights = (rng.random((rows, TOKENS)) < shares_in_loss) * rng.random((rows, TOKENS), np.float32)
    matrix, x = rng.standard_normal((VOCABULARY, WIDTH), np.float32), rng.standard_normal((rows, TOKENS, WIDTH))
    return matrix, x.astype(np.float32), rng.integers(VOCABULARY, size=(rows, TOKENS)), weights


def by_row(row_loss):
    return jax.jit(jax.vmap(jax.value_and_grad(row_loss, argnums=(0, 1)), in_axes=(None, 0, 0, 0)))


def skipping(chunks):
    return lambda *row: output_loss(*row, Chunking(chunks, skip_prompts=True), None)


def test_each_rows_loss_and_gradients_equal_optaxs_wherever_its_answers_lie():
    def whole(matrix, x, targets, weights):
        return optax.softmax_cross_entropy_with_integer_labels(x @ matrix.T, targets) @ weights

    ours, theirs = by_row(skipping(5)), by_row(whole)
    for seed in range(20):
        for found, expected in zip(*(jax.tree.leaves(one(*arrays(seed, 6))) for one in (ours, theirs)), strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-5)


def test_only_the_chunks_that_the_answer_fills_are_computed(monkeypatch):
    usual, calls = loss._unchunked_loss, []

    def counted(*arguments, **options):
        jax.debug.callback(lambda: calls.append(None))
        return usual(*arguments, **options)

    monkeypatch.setattr(loss, "_unchunked_loss", counted)
    matrix, x, targets, _ = arrays(0, 1)
    jax.jit(skipping(5))(matrix, x[0], targets[0], jnp.zeros(TOKENS).at[::4].set(1))
    jax.effects_barrier()
    assert len(calls) == 2  # 6 tokens, in chunks of 5


def test_a_prompts_logits_cannot_spoil_a_row_in_any_size_of_chunk():
    matrix, x, targets, _ = arrays(0, 1)
    x[0, 3], weights = np.inf, np.eye(1, TOKENS, TOKENS - 1, np.float32)
    for chunks in (1, 2, 11):
        results = by_row(skipping(chunks))(matrix, x, targets, weights)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_a_step_on_chats_skips_prompts_and_equals_the_plain_loop(config, families, monkeypatch):
    monkeypatch.setattr(tactics, "_ANSWER_TOKENS_AT_ONCE", 12)
    harness = Harness(config, *families["llama"], "tuning={method: lora, rank: 2, alpha: 3}", "privacy.clip_norm=1e-3")
    assert " sort(" in harness.step.summation.program(harness.step.shapes[0]).as_text()
    rng, places = np.random.default_rng(0), np.arange(tiny.LENGTH)
    masks = [places > 13, places % 3 == 1, places > 1]
    units = [(EncodedExample(rng.integers(29, size=tiny.LENGTH), mask),) for mask in masks]
    expected = sum(gradient / np.linalg.norm(gradient) for gradient in harness.reference_gradients(units))
    np.testing.assert_allclose(harness.total(units), expected, atol=2e-5)
