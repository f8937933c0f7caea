"""Looks for counterexamples to the paper's conjecture, σ_ELS ≤ G · σ_ULS at equal rates, where rate × steps ≥ 1.

It holds exactly when ELS with noise G · σ costs no more than ULS with σ, which needs no calibration.
"""

import argparse
import math

import numpy as np

from accounting import Mechanism, epsilon_of

# Both values are upper bounds, each within this much of the truth.
ACCURACY = 0.005


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=500)
    rng, found = np.random.default_rng(0), []
    for case in range(parser.parse_args().cases):
        rate, size = 10 ** rng.uniform(-3.5, 0), round(2 ** rng.uniform(1, 8))
        # Every other case lies on the boundary, where a failure is likeliest.
        steps = math.ceil(10 ** rng.uniform(0, 1.5 * (case % 2)) / rate)
        noise, delta = 10 ** rng.uniform(-0.6, 1.3), 10 ** rng.uniform(-9, -2)
        els = Mechanism("els", rate, 1, size, size * noise, steps)
        if uls_epsilon := epsilon_of(Mechanism("uls", rate, 1, 1, noise, steps), delta):
            found.append((epsilon_of(els, delta) / uls_epsilon, uls_epsilon, delta, els))
    found.sort(key=lambda case: -case[0])
    counterexamples = sum(ratio > 1 + ACCURACY for ratio, *_ in found)
    print(f"{counterexamples} counterexamples in {len(found)} cases. The highest ratios of ELS's ε to ULS's:")
    for ratio, uls_epsilon, delta, els in found[: counterexamples + 3]:
        print(f"  {ratio:.4f} at ε = {uls_epsilon:.4g}, δ = {delta:.3g}: {els}")


if __name__ == "__main__":
    main()
