"""Each way of computing a step gives what the plain loop gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import tiny
from tests.trainer import combinations
from tests.trainer.harness import Harness, text_unit
from trainer.config import TuningConfig
from trainer.config_file import load_config
from trainer.data.tasks import with_label
from trainer.errors import TrainingError
from trainer.models import attention, fused_attention
from trainer.models.families import FAMILIES
from trainer.models.families.gpt2 import Gpt2Architecture
from trainer.models.network import Network
from trainer.models.taps import Factors
from trainer.privacy import batching
from trainer.privacy.batching import Shape
from trainer.privacy.clipping import ClipRule, clip_and_sum
from trainer.privacy.ghost import Ghost, weighted_sum
from trainer.step import memory
from trainer.step.tactics import TacticsChooser

LORA = ("tuning.method=lora", "tuning.rank=2", "tuning.alpha=3")
SCALES = "tuning.scales={h.0.attn.c_attn: 0.3, h.1.attn.c_attn: 5}"
GHOST, DIRECT = "execution.clipping=ghost", "execution.clipping=direct"
PATHS = {
    "ghost": ((GHOST,), {}),
    "direct": ((DIRECT,), {}),
    "ghost-remat-scan": ((GHOST, "execution.remat=true"), {"scan": True}),
    "direct-chunks": ((DIRECT,), {"logit_chunks": 5}),
    "lora-remat-scan-chunks": ((*LORA, SCALES, "execution.remat=true"), {"scan": True, "logit_chunks": 3}),
    "gemma3-direct-remat-scan-chunks": (
        ("gemma3_text", DIRECT, "execution.remat=true"),
        {"scan": True, "logit_chunks": 3},
    ),
    **{f"{family}-ghost-scan": ((family, GHOST), {"scan": True}) for family in FAMILIES if family != "gpt2"},
    "lora-on-one-layer-scan": ((*LORA, "tuning.targets=[h.1.attn.c_attn]"), {"scan": True}),
}


@pytest.mark.parametrize(("overrides", "forced"), PATHS.values(), ids=PATHS)
def test_a_fast_path_equals_the_plain_loop(config, families, monkeypatch, overrides, forced):
    overrides = combinations.resolved(overrides, families)
    usual = TacticsChooser.tactics
    monkeypatch.setattr(TacticsChooser, "tactics", lambda *situation: usual(*situation)._replace(**forced))
    harness, rng = (
        Harness(config, "privacy.group_size=3", "privacy.clip_norm=1e-3", *overrides),
        np.random.default_rng(0),
    )
    # Few distinct tokens, so that the tied table's two uses overlap.
    units = [text_unit(*(rng.integers(0, 6, rng.integers(13, tiny.LENGTH + 2)) for _ in range(3))) for _ in range(3)]
    if harness.job.task.kind == "classification":
        units = [
            tuple(with_label(example.tokens[:-1] + 2, example.tokens[-1] % 3) for example in unit) for unit in units
        ]
    expected = sum(gradient / np.linalg.norm(gradient) for gradient in harness.reference_gradients(units))
    np.testing.assert_allclose(harness.total(units), expected, atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_ghost_moves_the_sum_by_more_than_one_however_its_tokens_cancel(dtype):
    clip = jax.jit(
        lambda left, right: clip_and_sum({"w": Ghost((Factors(left, right),))}, {"w": (8, 12)}, ClipRule(1e-6)).total
    )
    rng = np.random.default_rng(0)
    for _ in range(300):
        left, right = rng.standard_normal((1, 8, 8)), rng.standard_normal((1, 8, 12))
        left[:, 4:], right[:, 4:] = left[:, :4], -right[:, :4] * (1 + 10 ** rng.uniform(-8, 0))
        sizes = 10 ** rng.uniform(-25, 25, 2)
        total = clip(jnp.asarray(left * sizes[0], dtype), jnp.asarray(right * sizes[1], dtype))["w"]
        assert np.linalg.norm(np.asarray(total, np.float64)) <= 1 + 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nor_does_a_ghost_as_wide_as_a_vocabulary_just_above_its_floor(dtype):
    shape = {"w": (50257, 32)}
    clip = jax.jit(lambda left, right: clip_and_sum({"w": Ghost((Factors(left, right),))}, shape, ClipRule(1e-6)).total)
    rng = np.random.default_rng(0)
    for _ in range(25):
        left, right = (
            np.full((1, 8, 50257), rng.uniform(1, 2) / 50257),
            np.repeat(rng.standard_normal((1, 1, 32)), 8, 1),
        )
        left[..., 0] = -1
        right[:, 4:] *= -1 - rng.uniform(0.032, 0.036)
        assert np.linalg.norm(np.asarray(clip(jnp.asarray(left, dtype), jnp.asarray(right, dtype))["w"], float)) <= 1


@pytest.mark.gpu
def test_a_bfloat16_ghost_is_summed_as_precisely_as_a_float32_one():
    rng = np.random.default_rng(0)
    left, right = (jnp.asarray(rng.standard_normal((3, 8, size)), jnp.bfloat16) for size in (16, 24))
    scales = rng.uniform(0.1, 1, 3).astype(np.float32)
    total = jax.jit(weighted_sum, static_argnums=1)(Ghost((Factors(left, right),)), (16, 24), scales, np.ones(3, bool))
    expected = np.einsum("u,utl,utr->lr", scales, np.asarray(left, float), np.asarray(right, float))
    assert np.linalg.norm(total - expected) < 5e-7 * np.linalg.norm(expected)


def test_a_long_newcomer_does_not_change_how_users_whose_tokens_cancel_are_clipped(config):
    overrides = "privacy.group_size=4", "privacy.clip_norm=0.01", "privacy.cohort_size=32"
    harness = Harness(config, *overrides, "execution={mesh: {data: 1}}")
    both = text_unit([30, 1, 31], [30, 2, 31])
    row = jax.tree.map(lambda array: array[0, 0], batching.pack([both], Shape(1, 1, 4)))
    adam = optax.adam(0.01)

    def learn(_, state):
        update, moments = adam.update(jax.grad(harness.job.network.row_loss)(state[0], row), state[1])
        return optax.apply_updates(state[0], update), moments

    # Once the model expects either text equally, the gradients of the two cancel.
    harness.weights = jax.device_get(jax.lax.fori_loop(0, 250, learn, (harness.weights, adam.init(harness.weights)))[0])
    newcomer = text_unit(*np.random.default_rng(0).integers(0, 29, (4, tiny.LENGTH + 1)))
    assert np.linalg.norm(harness.total([*[both] * 20, newcomer]) - harness.total([both] * 20)) <= 1 + 1e-4


def test_below_float32_a_units_shape_follows_from_its_own_length(config):
    step = Harness(config, "execution.dtype=bfloat16", "execution.buckets=2", *LORA).step
    assert step.shape_groups == [0, 1]
    assert Harness(config, "execution.buckets=2", *LORA).step.shape_groups == [0, 0]


def test_ghosts_are_multiplied_at_the_highest_precision_from_one_copy():
    def clip(left, right):
        return clip_and_sum({"w": Ghost((Factors(left, right),))}, {"w": (8, 12)}, ClipRule(1.0))

    program = jax.jit(clip).lower(np.ones((2, 4, 8), np.float32), np.ones((2, 4, 12), np.float32)).as_text()
    assert program.count("stablehlo.dot_general") == program.count("precision = [HIGHEST, HIGHEST]") == 3
    assert "optimization_barrier" in program


def test_short_rows_take_ghosts_and_long_ones_direct_gradients(config):
    network, settings = Network(Gpt2Architecture(n_layer=1), TuningConfig()), load_config(config)
    short, long = (TacticsChooser(network, settings, jax.devices()[0]).ghosts(Shape(4, 1, n)) for n in (64, 1024))
    assert {"wte.weight", "h.0.attn.c_proj.weight"} <= set(short)
    assert "h.0.attn.c_proj.weight" not in long


@pytest.mark.parametrize(
    ("sizes", "hints"),
    [
        ((8, 3, 1), {}),
        ((8, 3, 1, 8, 5, 1, 1), {"longest": 8}),
        ((8, 2, 7), {"longest": 8, "most_examples": 3}),
        ((8, 8, 1, 1), {"longest": 8, "most_examples": 3}),
    ],
    ids=["whole", "banded", "slots", "slots-with-padding"],
)
@pytest.mark.parametrize(("window", "halved_from"), [(None, 1000), (3, 1000), (None, 4), (3, 4)])
def test_each_layout_of_attention_equals_jaxs_on_each_example_alone(monkeypatch, sizes, hints, window, halved_from):
    monkeypatch.setattr(attention, "_MIN_LENGTH_TO_HALVE", halved_from)
    positions = np.concatenate([np.arange(size) for size in sizes])
    queries, keys, values = np.random.default_rng(0).standard_normal((3, positions.size, 4, 8), np.float32)
    parts = queries, keys[:, :2], values[:, :2]
    mixed = jax.jit(lambda *parts: attention.within_examples(jnp.array(positions), **hints)(*parts, window=window))(
        *parts
    )
    reach = (window - 1, 0) if window else None
    for end, size in list(zip(np.cumsum(sizes), sizes, strict=True))[: hints.get("most_examples")]:
        alone = jax.nn.dot_product_attention(
            *(part[end - size : end] for part in parts), is_causal=True, local_window_size=reach
        )
        np.testing.assert_allclose(mixed[end - size : end], alone, atol=1e-5)


@pytest.mark.parametrize(
    ("causal", "heads", "window"),
    [
        (True, 2, None),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(False, 1, None), (True, 1, 20), (False, 1, 20)]),
    ],
)
def test_the_tpu_kernel_equals_plain_attention(causal, heads, window):
    positions = jnp.concatenate([jnp.arange(size) for size in (100, 7, 128, 1, 60)])
    queries, keys, values = np.random.default_rng(0).standard_normal((3, positions.size, heads, 128), np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def output_and_gradients(kernel):
        attend = attention.with_window(kernel(positions, causal=causal), window)
        output, backward = jax.vjp(attend, queries, keys[:, :1], values[:, :1])
        return jnp.concatenate([output, *backward(values)], axis=1)

    splash = functools.partial(fused_attention.on_tpu, longest=128, interpret=True)
    np.testing.assert_allclose(output_and_gradients(splash), output_and_gradients(attention.within_examples), atol=1e-4)


@pytest.mark.parametrize(
    ("causal", "most_examples", "has_mask"), [(True, 1, 0), (True, 3, 0), (True, 8, 1), (True, None, 1), (False, 3, 1)]
)
@pytest.mark.parametrize("window", [None, 3])
def test_the_gpu_kernel_traces_over_several_rows_of_odd_length(monkeypatch, causal, most_examples, has_mask, window):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)

    def total(queries, keys, positions):
        return jnp.sum(
            queries * fused_attention.on_gpu(positions, 8, causal, most_examples)(queries, keys, keys, window)
        )

    queries, keys = (jnp.ones((5, 15, heads, 8), jnp.bfloat16) for heads in (4, 2))
    program = jax.make_jaxpr(jax.vmap(jax.grad(total)))(queries, keys, jnp.zeros((5, 15), jnp.int32))
    assert program.out_avals[0].shape == queries.shape
    assert ("bf16[5,4,16,16]" in str(program)) == has_mask
    assert ("sliding_window_length=3" in str(program)) == bool(window and not has_mask)


def test_the_microbatch_shrinks_to_fit_memory_and_a_hopeless_step_is_refused(config, monkeypatch):
    job = Harness(config, "privacy.cohort_size=4", "execution={mesh: {data: 1}, buckets: 1}").job
    arguments = job.network, job.step.mesh, job.config, job.step.averaging
    usual = memory.fitted_step(*arguments)
    monkeypatch.setattr(memory, "capacity", lambda _: max(usual.peak_bytes()))
    smaller = memory.fitted_step(*arguments)
    assert smaller.microbatch_size < usual.microbatch_size
    assert max(smaller.peak_bytes()) <= memory.USABLE_SHARE * max(usual.peak_bytes())
    monkeypatch.setattr(memory, "capacity", lambda _: 1000)
    with pytest.raises(TrainingError, match="A step needs"):
        memory.fitted_step(*arguments)


def test_replicated_weights_meet_once_a_step_and_never_before_clipping(config):
    step = Harness(config, "execution.mesh={data: 8}").step
    collectives = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
    microbatch = step.summation.program(step.shapes[0]).as_text()
    assert not any(name in microbatch for name in collectives)
    assert step.summation.finish.lower(step.summation.abstract_running).compile().as_text().count(" all-reduce(") == 1


def test_fsdp_spreads_the_weights_the_optimizer_and_the_sums(config):
    harness = Harness(config, "execution.mesh={data: 2, fsdp: 4}", "training.optimizer=adam")
    state, _ = harness.take_step([])
    matrices = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim == 2]
    assert len(matrices) == 3 * 10
    assert all(leaf.addressable_shards[0].data.size * 4 == leaf.size for leaf in matrices)


def test_compilations_do_not_grow_with_the_steps(config, caplog):
    harness = Harness(config, "privacy.group_size=2", "execution.buckets=2")
    harness.noised_sum([])
    for shape in harness.step.shapes:
        harness.step.summation.program(shape)
    draws = [harness.draw(number) for number in range(30)]
    assert len(set(map(len, draws))) > 5
    caplog.clear()
    with jax.log_compiles():
        for number, units in enumerate(draws):
            harness.noised_sum(units, number)
        assert "Compiling" not in caplog.text
        jax.jit(lambda value: value + 1)(1)
        assert "Compiling" in caplog.text
