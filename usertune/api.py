"""The public functions for planning, training and using a model. Each returns what its command prints with --json.

Their signatures are a promise, while the packages behind them are free to change. Each imports those packages when it
is called, so that `usertune --help` and a mistake in a config need not wait for JAX.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

Path = str | os.PathLike[str]
Table = Any  # a pandas DataFrame, an Arrow table, a Hugging Face Dataset or a list of dicts


class _DefaultSplit(str):
    """A split's name that the caller did not give, so that synthetic data can have another default than a run."""


_VALIDATION = _DefaultSplit("validation")


def _run_in(path: Path) -> Path:
    """Returns the run in the folder of a `fit`, so that either may be given. Any other path is unchanged."""
    from trainer.run_paths import run_in

    return run_in(path)


def fit(
    inputs: Path | Sequence[Path] | Table,
    *overrides: str,
    epsilon: float | None = None,
    risk: float | str | None = None,
    false_accusations: float | str | None = None,
    out: Path,
    minutes: float | None = None,
    gradients: int | None = None,
    delta: float | None = None,
    model: Path | None = None,
    labels: str | Sequence[str] | None = None,
    dry_run: bool = False,
    experiment: bool = False,
    **table_options: Any,
) -> dict[str, Any]:
    """Prepares, plans, trains, scores and reports, and says whether the model improved. The same call resumes.

    `inputs` are table files or a table in memory, which take the keywords of `prepare("table", ...)`, or else one
    prepared dataset. Give either `epsilon` or a target `risk`, such as 0.05 or "5%".
    """
    from usertune.planning.options import RunBudget, check_options
    from usertune.planning.target_risk import privacy_options

    privacy = privacy_options(epsilon, risk, false_accusations)
    budget = check_options(RunBudget, **privacy, delta=delta, minutes=minutes, gradients=gradients)
    if isinstance(labels, str):
        labels = [label.strip() for label in labels.split(",")]
    from trainer.hardware.devices import configure_allocator

    configure_allocator()
    from pipelines.sources import options_that_are_set
    from usertune import fitting

    model_name = str(model) if model else None
    return fitting.fit(
        inputs, overrides, out, budget, model_name, labels, options_that_are_set(table_options), dry_run, experiment
    )


def vocab(corpus: Path, out: Path, *, size: int = 32000) -> dict[str, Any]:
    """Fits a WordPiece vocabulary on a public corpus."""
    from pipelines.vocabulary import fit_vocabulary

    return fit_vocabulary(str(corpus), str(out), size)


def plan(
    data: Path | None = None,
    *overrides: str,
    epsilon: float | None = None,
    risk: float | str | None = None,
    false_accusations: float | str | None = None,
    steps: int | None = None,
    budget: int | None = None,
    minutes: float | None = None,
    gradients: int | None = None,
    delta: float | None = None,
    config: Path | Mapping[str, Any] | None = None,
    out: Path = "plan.yaml",
    overwrite: bool = False,
    method: str | None = None,
    share: float = 0.1,
    sample_users: int = 128,
    again: bool = False,
    uncharged: bool = False,
    proxy: Path | None = None,
    users: int | None = None,
    examples: int | None = None,
    median_examples: int | None = None,
    experiment: bool = False,
) -> dict[str, Any]:
    """Writes a config that `train` runs.

    Given `minutes` or `gradients`, it plans the whole run from a recipe. Given `steps` and `budget`, it chooses between
    ELS and ULS, and their sizes, from a survey of the gradients. Give either `epsilon` or a target `risk`.
    """
    from trainer.errors import TrainingError
    from usertune.planning import options
    from usertune.planning.target_risk import privacy_options

    privacy = privacy_options(epsilon, risk, false_accusations)
    if minutes is not None or gradients is not None:
        if any([steps, budget, uncharged, proxy, users, examples, median_examples]):
            raise TrainingError(
                "Cannot plan: --minutes and --gradients plan the whole run, and do not go with --steps, --budget or "
                "the survey's options. To fix the steps, pass training.steps=N."
            )
        run_budget = options.check_options(
            options.RunBudget, **privacy, delta=delta, minutes=minutes, gradients=gradients
        )
        from usertune.planning.whole_run import plan_whole_run

        flags = [*([f"data={data}"] if data else []), *([f"privacy.method={method}"] if method else [])]
        return plan_whole_run(
            run_budget, config or {}, [*flags, *overrides], str(out), overwrite, again, experiment=experiment
        )
    if steps is None or budget is None:
        raise TrainingError("Cannot plan: give --minutes or --gradients, or else both --steps and --budget.")
    from usertune.planning import workflow

    plan_options = options.check_options(
        options.PlanOptions,
        data=str(data) if data else None,
        **privacy,
        delta=delta,
        steps=steps,
        budget=budget,
        method=method,
        share=share,
        sample_users=sample_users,
        again=again,
        uncharged=uncharged,
        proxy=str(proxy) if proxy else None,
        users=users,
        examples=examples,
        median_examples=median_examples,
    )
    return workflow.make_plan(plan_options, config, overrides, str(out), overwrite, experiment)


def scaling_grid(
    config: Path | Mapping[str, Any], *overrides: str, out: Path, experiment: bool = False
) -> dict[str, Any]:
    """Trains a grid of models and noise levels, and reports how well a fit predicts runs left out of it."""
    from usertune.scaling import grid

    return grid.run_grid(config, overrides, str(out), experiment)


def scaling_query(
    grid: Path, *, compute: float, epsilon: float, users: int, delta: float | None = None, extrapolate: bool = False
) -> dict[str, Any]:
    """Returns the model size, batch and steps with the least loss for `compute` floating-point operations."""
    from usertune.scaling import query

    return query.best_use_of(str(grid), compute, epsilon, users, delta, extrapolate)


def train(
    config: Path | Mapping[str, Any], *overrides: str, out: Path, only_copy: bool = False, experiment: bool = False
) -> dict[str, Any]:
    """Trains from a YAML file or a mapping, with "key=value" overrides. The same call resumes."""
    from trainer.config_file import load_config

    checked_config = load_config(config, overrides)
    from trainer.training import workflow

    return workflow.train(checked_config, out, only_copy, experiment)


def spent(run: Path) -> dict[str, Any]:
    """Returns the privacy cost of a run up to its last checkpoint, with its planning and its ancestors."""
    from trainer.runs import spending

    return spending.spent(_run_in(run))


def ledger(
    path: Path,
    *,
    cap_epsilon: float | None = None,
    cap_delta: float | None = None,
    remove_cap: bool = False,
    reason: str | None = None,
    import_from: Path | Sequence[Path] = (),
    tie: Path | Sequence[Path] = (),
    mark_experiments: Sequence[int] = (),
) -> dict[str, Any]:
    """Returns all that has been spent on one population, entry by entry, after making any changes that are asked for.

    `path` is a ledger, a dataset that has one, or a run or a `fit` that trained on such a dataset.
    """
    from usertune.ledgers import workflow

    changes = workflow.LedgerChanges(cap_epsilon, cap_delta, remove_cap, reason, import_from, tie, mark_experiments)
    return workflow.update_and_describe(path, changes)


def evaluate(
    run: Path,
    *,
    split: str = _VALIDATION,
    data: Path | None = None,
    max_examples: int | None = None,
    embedder: Path | None = None,
) -> dict[str, Any]:
    """Scores a finished run and its starting model. `max_examples=0` scores the whole split.

    Given the `out` of `synthesize`, it scores the synthetic texts, by default on the test split if there is one.
    """
    from trainer.errors import TrainingError
    from trainer.evaluation import loss
    from trainer.synthesis.quality.job import QualityOptions, holds_synthetic_data

    if holds_synthetic_data(run):
        from trainer.synthesis.quality import workflow

        chosen_split = None if split is _VALIDATION else split
        return workflow.evaluate(run, QualityOptions(data, max_examples, embedder, chosen_split))
    if embedder is not None:
        raise TrainingError("--embedder is for scoring synthetic data. Leave it out.")
    return loss.evaluate(_run_in(run), str(split), data, max_examples)


def generate(
    run: Path,
    prompt: str | Sequence[str] = "",
    *,
    prompts: Path | Sequence[str] | None = None,
    label: str | None = None,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    repetition_penalty: float = 1.0,
    samples: int = 1,
    seed: int | None = None,
    beams: int = 1,
    chat: bool | None = None,
) -> dict[str, Any]:
    """Continues prompts with a run, a release or a hub model. A chat model answers them, and a classifier labels them.

    `prompt` is a text or a list of them. `prompts` takes its place, with a list or the path of a file. The result's
    `texts` has each prompt's samples in turn, and `prompt_indices` says which of its `prompts` each text belongs to.
    """
    from trainer.evaluation import generation
    from trainer.inference.settings import DecodingSettings

    all_prompts = generation.gather_prompts(prompt, prompts)
    settings = DecodingSettings(max_new_tokens, (), beams, temperature, seed, top_p, top_k, repetition_penalty)
    texts = generation.generate(_run_in(run), all_prompts, settings, samples, chat, label)
    return {"texts": texts, "prompts": all_prompts, "prompt_indices": [index // samples for index in range(len(texts))]}


def synthesize(
    run: Path,
    *,
    count: int,
    out: Path,
    format: str = "jsonl",
    shares: str | Mapping[str, float] | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    oversample: int | None = None,
    embedder: Path | None = None,
    data: Path | None = None,
    temperature: float = 1.0,
    top_p: float = 0.95,
    top_k: int = 0,
    repetition_penalty: float = 1.0,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    experiment: bool = False,
    only_copy: bool = False,
) -> dict[str, Any]:
    """Writes `count` synthetic texts from a finished run, with a card and their guarantee. The same call resumes.

    Sampling costs no privacy. With `epsilon`, the users also vote, with noise, on the labels and the texts to keep.
    """
    from trainer.hardware.devices import configure_allocator

    configure_allocator()
    from trainer.synthesis.options import SynthesisOptions, check_format
    from usertune.planning.options import check_options

    options = check_options(
        SynthesisOptions,
        "synthesize",
        count=count,
        shares=shares,
        epsilon=epsilon,
        delta=delta,
        oversample=oversample,
        embedder=None if embedder is None else str(embedder),
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        max_new_tokens=max_new_tokens,
        seed=seed,
    )
    data_format = check_format(format)
    from trainer.synthesis import workflow

    return workflow.synthesize(workflow.SynthesisCall(run, out, options, data_format, data, experiment, only_copy))


def score(
    run: Path,
    *,
    split: str = "validation",
    data: Path | None = None,
    max_examples: int | None = None,
    beams: int = 1,
    max_new_tokens: int = 96,
) -> dict[str, Any]:
    """Returns the accuracy, or the BLEU and ROUGE, of a finished run and its starting model."""
    from usertune import task_scores

    return task_scores.score(_run_in(run), split, data, max_examples, max_new_tokens, beams)


def personalize(
    run: Path,
    *,
    split: str = "validation",
    data: Path | None = None,
    users: int = 100,
    examples_per_user: int = 32,
    steps: int = 4,
    learning_rate: float | None = None,
    tuning: str = "lora",
) -> dict[str, Any]:
    """Tunes a finished run on half of each held-out user's examples, and scores the other half before and after."""
    from trainer.evaluation import personalization

    options = personalization.PersonalizationOptions(users, examples_per_user, steps, learning_rate, tuning)
    return personalization.personalize(_run_in(run), split, data, options)


def verify(run: Path, *more_runs: Path) -> dict[str, Any]:
    """Recomputes ε and checks the files' hashes. Several runs are added up."""
    from trainer.runs import verification

    return verification.verify([_run_in(path) for path in (run, *more_runs)])


def audit(
    run: Path,
    *overrides: str,
    attacks: Sequence[str] | None = None,
    users: int = 200,
    examples_per_user: int = 4,
    outsiders: Path | None = None,
    canary_kind: str = "gradient",
    canaries: int = 1000,
    guesses: int | None = None,
    secrets: Path | Sequence[str] | None = None,
    candidates: int = 256,
    repeats: int = 100,
    seed: int | None = None,
) -> dict[str, Any]:
    """Attacks a finished run. `secrets` is a file or a list of lines, and overrides may set `execution` alone."""
    from trainer.audit import workflow

    options = workflow.AuditOptions(
        attacks, users, examples_per_user, outsiders, canary_kind, canaries, guesses, secrets, candidates, repeats, seed
    )
    return workflow.audit(_run_in(run), overrides, options)


def sweep(
    config: Path | Mapping[str, Any],
    *overrides: str,
    out: Path,
    dry_run: bool = False,
    experiment: bool = False,
    only_copy: bool = False,
) -> dict[str, Any]:
    """Trains the grid under the config's `sweep` key, and says what it spent. The same call resumes."""
    from usertune.sweeps.grid import SweepGrid

    grid = SweepGrid(config, overrides)
    from usertune.sweeps import workflow

    if dry_run:
        return workflow.outline(grid)
    follow_ups: workflow.FollowUps = {"audit": audit, "personalize": functools.partial(personalize, split="test")}
    return workflow.run_sweep(grid, str(out), follow_ups, experiment, only_copy)


def report(
    path: Path,
    *more_runs: Path,
    out: Path | None = None,
    public: bool = False,
    data: Path | None = None,
    max_examples: int | None = None,
    embedder: Path | None = None,
) -> dict[str, Any]:
    """Writes one self-contained HTML page about a sweep, a run, several runs side by side, or synthetic data.

    The last three options are those of `evaluate`, for the scores on a private page about synthetic data.
    """
    from trainer.synthesis.quality.job import QualityOptions
    from usertune.reports import page

    paths = [_run_in(given) for given in (path, *more_runs)]
    return page.write_report(paths, out, public, QualityOptions(data, max_examples, embedder))


def describe(
    run: Path,
    *,
    data: str | None = None,
    purpose: str | None = None,
    licence: str | None = None,
    contact: str | None = None,
) -> dict[str, Any]:
    """Sets the owner's own words in a release and its card. A part that is not given is kept, and "" removes one."""
    from usertune.reports import describing

    return describing.describe(_run_in(run), {"data": data, "purpose": purpose, "licence": licence, "contact": contact})
