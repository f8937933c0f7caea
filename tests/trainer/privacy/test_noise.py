import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from accounting import Mechanism, noise_draws_needed
from tests import tiny
from tests.trainer.harness import Harness
from trainer.privacy import gaussian, noise
from trainer.privacy.secret import Secret, Stream

# RFC 8439, section 2.3.2, and the first two vectors of appendix A.1.
RFC_BLOCK = (
    "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
    "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
)
RFC_ZERO_KEY_STREAM = (
    "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
    "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586"
    "9f07e7be5551387a98ba977c732d080dcb0f29a048e3656912c6533e32ee7aed"
    "29b721769ce64e43d57133b074d839d531ed1f28510afb45ace10a1f4b794d6f"
)


def words(data):
    return np.frombuffer(data, "<u4")


def device_keystream(key, counters, nonce=bytes(12)):
    blocks = jax.jit(gaussian.chacha20_blocks)(words(key), np.array(counters, np.uint32), words(nonce))
    return np.stack(blocks, axis=-1).astype("<u4").tobytes()


@pytest.mark.gpu
def test_the_devices_keystream_is_rfc_8439():
    nonce = bytes.fromhex("000000090000004a00000000")
    assert device_keystream(bytes(range(32)), [1], nonce).hex() == RFC_BLOCK
    assert device_keystream(bytes(32), [0, 1]).hex() == RFC_ZERO_KEY_STREAM


def test_the_hosts_keystream_is_rfc_8439():
    stream = Stream(bytes(32))
    assert (stream.words(3).tobytes() + stream.words(13).tobytes()).hex() == RFC_ZERO_KEY_STREAM


def test_each_gaussian_is_the_quantile_of_its_own_64_bits_of_keystream():
    secret = Secret.from_seed(3)
    drawn = noise.add_noise({"w": jnp.zeros((5, 24))}, 1.0, secret, 7)["w"]
    bits = secret.stream("noise", 7, "w", 0).words(5 * 24)
    magnitude = stats.norm.isf(((bits & np.uint64(2**63 - 1)).astype(float) + 0.5) / 2**64)
    expected = np.where(bits >> np.uint64(63), -magnitude, magnitude)
    np.testing.assert_allclose(np.sort(drawn, axis=1), np.sort(expected.reshape(5, 24), axis=1), atol=2e-6)


def test_both_ways_of_making_noise_use_the_low_bits(monkeypatch):
    low = np.arange(1, 9, dtype=np.uint32) << 20
    words = np.stack([low, np.zeros_like(low)], axis=1).ravel()
    expected = stats.norm.isf((low + 0.5) / 2**64)
    np.testing.assert_allclose(gaussian._add_from_keystream(jnp.zeros(8), words, 1.0), expected, rtol=1e-6)
    monkeypatch.setattr(gaussian, "chacha20_blocks", lambda *_: list(words[:, None]))
    np.testing.assert_allclose(gaussian.standard_gaussians(None, (8,)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("group_size", "sigma", "steps"), [(1, 1.0, 40), (1, 0.168, 40), (1, 0.236, 10_000), (8, 0.6, 40)]
)
def test_outputs_past_the_noises_end_are_far_rarer_than_delta(group_size, sigma, steps):
    mechanism, delta, counts = Mechanism("els", 0.01, 1, group_size, sigma, steps), 1e-6, np.arange(group_size + 1)

    def past_the_end(draws):
        return steps * stats.binom.pmf(counts, group_size, 0.01) @ stats.norm.sf(9.1 * draws**0.5 - counts / sigma)

    draws = noise_draws_needed(mechanism, delta)
    assert past_the_end(draws) < 1e-5 * delta
    assert (draws == 1) == (sigma == 1)
    assert draws == 1 or past_the_end(1) > 0.1 * delta


def test_a_run_with_little_noise_sums_several_gaussians_of_the_right_variance(config):
    harness = Harness(config, "privacy.noise_multiplier=0.1")
    assert harness.mechanism.noise_draws > 4
    summed = tiny.flat(harness.noised_sum([]))
    assert stats.kstest(summed, "norm", args=(0, 0.1)).pvalue > 0.001
    first_alone = tiny.flat(
        Harness(config, **dataclasses.asdict(harness.mechanism) | {"noise_draws": 1}).noised_sum([])
    )
    assert np.corrcoef(summed, first_alone)[0, 1] == pytest.approx(harness.mechanism.noise_draws**-0.5, abs=0.05)


@pytest.mark.gpu
def test_gaussians_reach_past_eight_deviations_on_both_sides():
    low = np.array([0, 0, 1, 2**20, 2**31, 2**32 - 1], np.uint32)
    high = np.array([0, 2**31, 0, 0, 0, 2**31 - 1], np.uint32)
    values = np.asarray(jax.jit(gaussian.gaussian_from_bits)(low, high))
    tails = (low + 0.5 + (high % 2**31) * 2.0**32) / 2**64
    np.testing.assert_allclose(np.abs(values), stats.norm.isf(tails), rtol=1e-6, atol=1e-6)
    assert values[0] > 9
    assert values[1] < -9


@pytest.mark.parametrize("shape", [(200_003,), (301, 701)])
def test_noise_is_gaussian_and_never_repeats(shape):
    drawn = np.ravel(noise.add_noise({"w": jnp.ones(shape)}, 2.5, Secret.from_seed(0), 0)["w"]) - 1
    assert stats.kstest(drawn, "norm", args=(0, 2.5)).pvalue > 0.001
    spectrum = np.abs(np.fft.rfft(drawn, 2 * drawn.size)) ** 2
    autocorrelation = np.fft.irfft(spectrum)[: drawn.size]
    assert np.abs(autocorrelation[1:]).max() / autocorrelation[0] < 6 / np.sqrt(drawn.size)


def test_the_noises_state_moves_on_with_each_update_and_a_resume_gets_it_back():
    transformation = noise.independent_noise(Mechanism("uls", 0.1, 1, 1, 2.0, 4, noise_schedule=(1, 3)))
    secret, shapes = Secret.from_seed(0), {"w": jax.ShapeDtypeStruct((4000,), np.float32)}

    def noise_from(first_step):
        state, drawn = transformation.init(secret, shapes, first_step), []
        for _ in range(first_step, 4):
            sums, state = transformation.update({"w": jnp.zeros(4000)}, state)
            drawn.append(np.asarray(sums["w"]))
        return np.array(drawn)

    whole = noise_from(0)
    np.testing.assert_array_equal(noise_from(3), whole[3:])
    np.testing.assert_allclose(whole.std(axis=1), [2, 2, 6, 6], rtol=0.05)
    assert np.abs(np.corrcoef(whole) - np.eye(4)).max() < 0.08
    assert repr(secret.key) not in repr(transformation.init(secret, shapes, 0))


def test_every_bit_of_the_secret_matters():
    keys = [(1 << bit).to_bytes(32, "little") for bit in range(256)]
    assert len({Secret(key).subkey("noise", 0, "w") for key in [bytes(32), *keys]}) == 257


def test_labels_cannot_run_together():
    secret = Secret.from_seed(0)
    assert len({secret.subkey("a", 1, 23), secret.subkey("a", 12, 3), secret.subkey("a1", 23)}) == 3


def test_a_fresh_secret_is_256_bits_from_the_system_and_does_not_print(monkeypatch):
    assert Secret.fresh() != Secret.fresh()
    monkeypatch.setattr("secrets.token_bytes", lambda count: bytes(range(count)))
    assert Secret.fresh().key == bytes(range(32))
    assert repr(Secret.fresh()) == "Secret()"


@pytest.mark.parametrize("count", [1, 4])
def test_a_new_key_compiles_nothing_so_no_key_is_a_constant(caplog, count):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:count], "rows"), jax.P("rows"))
    other_zeros, zeros = (jax.device_put(np.zeros((4, 11), np.float32), sharding) for _ in range(2))
    first = noise.add_noise({"w": other_zeros}, 1.0, Secret.fresh(), 0)["w"]
    with jax.log_compiles():
        second = noise.add_noise({"w": zeros}, 1.0, Secret.fresh(), 0)["w"]
    assert "Compiling" not in caplog.text
    assert not np.any(first == second)
