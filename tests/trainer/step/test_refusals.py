"""A compiler's refusal for lack of memory means that a step does not fit, in each accelerator's words."""

import jax
import pytest

from trainer.step.memory import bytes_needed, fits


class RefusedStep:
    def __init__(self, message):
        self._message = message

    def peak_bytes(self):
        yield 1
        raise jax.errors.JaxRuntimeError(self._message)


@pytest.mark.parametrize(
    ("message", "size"),
    [
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 17.5G of 15.48G hbm.", 17.5 * 2**30),
        ("RESOURCE_EXHAUSTED: Allocation (size=34359738368) would exceed memory (size=17179869184) :: hbm", 2**35),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4194304 bytes.", 2**22),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.50GiB.", 2.5 * 2**30),
    ],
)
def test_a_refusal_does_not_fit_whatever_its_size(message, size):
    assert not fits(RefusedStep(message), limit=2**50)
    assert bytes_needed(RefusedStep(message)) == size


def test_another_error_is_not_taken_for_one():
    with pytest.raises(jax.errors.JaxRuntimeError, match="INTERNAL"):
        fits(RefusedStep("INTERNAL: a kernel failed"), limit=2**50)
