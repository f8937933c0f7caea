"""Prints how often the canary audit refutes a sound trainer and catches half the noise: docs/results/methods.md.

The noised sums are simulated from each mechanism, which allows hundreds of audits. The scores, the number of guesses
and the tests are the audit's own. tests/trainer/audit/test_power.py audits the real trainer.
"""

import argparse
import sys
from typing import Any

import numpy as np

import accounting
from trainer.audit import curve_audit, guessing, likelihood, statistics

_README_RUN = {"epsilon": 8, "delta": 4.6e-5, "rate": 64 / 8711, "steps": 40}
SETTINGS: dict[str, dict[str, Any]] = {
    "ε = 8, rate 1": {"epsilon": 8, "rate": 1.0, "steps": 2},
    "ε = 4, rate 1": {"epsilon": 4, "rate": 1.0, "steps": 2},
    "ε = 1, rate 1": {"epsilon": 1, "rate": 1.0, "steps": 2},
    "ε = 8, rate 0.1, 40 steps": {"epsilon": 8, "rate": 0.1, "steps": 40},
    "The same with 4 bands": {"epsilon": 8, "rate": 0.1, "steps": 40, "bands": 4},
    "ε = 8, ELS with G = 4, rate 0.03, 40 steps": {
        "epsilon": 8,
        "rate": 0.03,
        "steps": 40,
        "method": "els",
        "group_size": 4,
    },
    "The README's ULS run": _README_RUN,
    "The README's ULS run with 4 bands": _README_RUN | {"bands": 4},
}
_COLUMNS = (
    "Run",
    "Guesses",
    "ε ≥, assuming nothing",
    "The same from a tenth",
    "ε ≥, own sampling",
    "Sound trainer refuted",
    "Half the noise caught",
    "The same by (ε, δ) alone",
)


def claim_for(
    epsilon: float,
    rate: float,
    steps: int,
    delta: float = 1e-6,
    method: str = "uls",
    group_size: int = 1,
    bands: int = 1,
) -> guessing.PrivacyClaim:
    """Returns the claim of a run whose noise is calibrated to these settings."""
    settings: dict[str, Any] = {"method": method, "rate": rate, "steps": steps, "group_size": group_size}
    noise = accounting.calibrate(epsilon=epsilon, delta=delta, bands=bands, **settings)
    coefficients = accounting.best_coefficients(bands, steps) if bands > 1 else ()
    mechanism = accounting.Mechanism(divisor=1, noise_multiplier=noise, band_coefficients=coefficients, **settings)
    return guessing.PrivacyClaim(mechanism, epsilon, delta)


def right_guesses(
    mechanism: accounting.Mechanism,
    canaries: int,
    audits: int,
    noise_share: float = 1.0,
    scored_as: float | None = None,
) -> np.ndarray:
    """Returns, at [n, audit], how many of the n surest guesses are right if the trainer adds this share of noise."""
    rng, counts = np.random.default_rng(1), []
    for _ in range(audits):
        included = rng.random(canaries) < 0.5
        sums = likelihood.simulated_sums(mechanism, included, noise_share, rng)
        scores = likelihood.log_likelihood_ratios(sums, mechanism, scored_as or noise_share)
        counts.append(np.cumsum(np.r_[0, guessing.right_among_surest(scores, included)]))
    return np.transpose(counts)


def table_row(name: str, claim: guessing.PrivacyClaim, canaries: int, audits: int) -> str:
    """Returns a run's row. Its bounds are those of the median audit of the sound trainer."""
    guesses = guessing.guesses_with_most_power(claim, canaries)
    needed = guessing.right_to_refute(claim, canaries, guesses) or guesses + 1
    sound, faulty = (right_guesses(claim.mechanism, canaries, audits, share) for share in (1.0, 0.5))

    def median_audit(made: int) -> curve_audit.Guesses:
        return curve_audit.Guesses(canaries, made, int(np.median(sound[made])))

    noise = curve_audit.noise_bound(claim.mechanism, claim.delta, median_audit(guesses))
    p_values = [statistics.one_run_p_value(canaries, guesses, n, claim.epsilon, claim.delta) for n in faulty[guesses]]
    cells = [
        name,
        str(guesses),
        *(f"{statistics.one_run_bound(*median_audit(made), claim.delta):.2f}" for made in (guesses, canaries // 10)),
        f"{noise.epsilon if noise else 0:.2f}",
        f"{np.mean(sound[guesses] >= needed):.1%}",
        f"{np.mean(faulty[guesses] >= needed):.1%}",
        f"{np.mean(np.array(p_values) < 1 - statistics.CONFIDENCE):.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--canaries", type=int, default=1000)
    parser.add_argument("--audits", type=int, default=200)
    args = parser.parse_args()
    print(f"| {' | '.join(_COLUMNS)} |\n" + "|---" * len(_COLUMNS) + "|")
    for name, settings in SETTINGS.items():
        print(table_row(name, claim_for(**settings), args.canaries, args.audits), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
