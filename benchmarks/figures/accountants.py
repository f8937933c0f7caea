"""ε against the group size, by the tight accountant and by generic group privacy."""

from matplotlib.figure import Figure

from accounting import Mechanism, epsilon_of, generic_epsilon, renyi_epsilon

RATE, STEPS, DELTA = 0.01, 2000, 1e-6
GROUP_SIZES = (1, 2, 4, 8, 16, 32)
BOUNDS = {"tight": epsilon_of, "Rényi": renyi_epsilon, "generic": generic_epsilon}


def draw() -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    print("σ, bound, then ε at G =", *GROUP_SIZES)
    for axes, noise in zip(figure.subplots(1, 3, sharey=True), (1, 2, 4), strict=True):
        for (name, bound), style in zip(BOUNDS.items(), ("o-", "x:", "^--"), strict=True):
            epsilons = [bound(Mechanism("els", RATE, 1, size, noise, STEPS), DELTA) for size in GROUP_SIZES]
            print(noise, name, *(f"{epsilon:.4g}" for epsilon in epsilons))
            axes.loglog(GROUP_SIZES, epsilons, style, label=name)
        axes.set(title=f"σ = {noise}", xlabel="group size G")
        axes.set_xticks(GROUP_SIZES, map(str, GROUP_SIZES))
        axes.minorticks_off()
    figure.axes[0].set_ylabel("user-level ε")
    figure.axes[-1].legend()
    return figure
