"""`usertune score`: decodes with the trainer, and then takes the task's metrics from seqio and t5."""

from typing import Any

from pipelines.seqio_bridge import scoring
from trainer.evaluation.generation import check_decoding_settings
from trainer.evaluation.held_out import example_limit, open_held_out
from trainer.evaluation.prediction import predict
from trainer.files import PathLike


def score(
    run: PathLike, split: str, data: PathLike | None, max_examples: int | None, max_new_tokens: int, beams: int
) -> dict[str, Any]:
    """Returns the metrics of a run and, under the prefix `base_`, of its starting model.

    The metrics and the predictions are also saved in the run's private folder.
    """
    check_decoding_settings(max_new_tokens, beams)
    limit = example_limit(max_examples)
    scoring.require_scoring()
    held_out = open_held_out(run, split, data)
    predictions = predict(held_out, limit, max_new_tokens, beams)
    predictions_path = held_out.save("predictions", {"release": predictions.release, "base": predictions.base})

    task_kind: Any = held_out.task.kind
    release_metrics = scoring.score(held_out.dataset.path, split, task_kind, predictions.release)
    base_metrics = scoring.score(held_out.dataset.path, split, task_kind, predictions.base)
    result: dict[str, Any] = release_metrics | {f"base_{name}": value for name, value in base_metrics.items()}
    result |= {"split": split, "inputs": len(predictions.release), "inputs_in_split": predictions.inputs_in_split}
    held_out.save("scores", result | {"beams": beams, "max_new_tokens": max_new_tokens})
    return result | {"predictions": predictions_path}
