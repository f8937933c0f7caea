"""The variance of the noise in an update, ULS's over ELS's, at equal compute."""

from matplotlib.figure import Figure

from accounting import SamplingMethod
from accounting.planner import Budget, Facts, choice_for

USERS, EXAMPLES, COHORT, STEPS, DELTA = 1024, 32, 16, 1000, 1e-6
GROUP_SIZES = (1, 2, 4, 8, 16, 32)
EPSILONS = (0.25, 1, 4, 16, 64)
ASSUMPTIONS = {"L(G) = L(1): a user's gradients are alike": 0.0, "L(G) = L(1) / √G: they are independent": 0.5}


def variance_ratio(facts: Facts, epsilon: float, group_size: int) -> float:
    budget = Budget(epsilon, DELTA, STEPS, group_size * COHORT)
    els = choice_for(SamplingMethod.ELS, EXAMPLES, budget.gradients, facts, budget)
    return (choice_for(SamplingMethod.ULS, group_size, COHORT, facts, budget).expected_noise / els.expected_noise) ** 2


def draw() -> Figure:
    figure, budgets = Figure(figsize=(10, 3.8), layout="constrained"), [size * COHORT for size in GROUP_SIZES]
    for axes, (title, power) in zip(figure.subplots(1, 2, sharey=True), ASSUMPTIONS.items(), strict=True):
        facts = Facts(USERS, EXAMPLES, USERS * EXAMPLES, {size: size**-power for size in GROUP_SIZES})
        print(f"{title}. ε, then ULS's variance over ELS's at budgets", *budgets)
        for epsilon in EPSILONS:
            ratios = [variance_ratio(facts, epsilon, size) for size in GROUP_SIZES]
            print(epsilon, *(f"{ratio:.3g}" for ratio in ratios))
            axes.loglog(budgets, ratios, marker="o", label=f"ε = {epsilon:g}")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="gradients a step")
        axes.set_xticks(budgets, map(str, budgets))
        axes.minorticks_off()
    figure.axes[0].set_ylabel("ULS's variance over ELS's\n(below 1, ULS is better)")
    figure.axes[0].legend()
    return figure
