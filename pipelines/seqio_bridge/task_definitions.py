"""Defines the seqio Tasks that have `inputs` and `targets`, from t5's preprocessors, postprocessors and metrics."""

import functools
from typing import Any

import seqio
from t5.data import postprocessors, preprocessors
from t5.evaluation.metrics import accuracy

from pipelines.dataset import Dataset
from pipelines.seqio_bridge.metrics import bleu, rouge
from pipelines.seqio_bridge.task_sources import ChatSource, GlueSource, LabelSource
from pipelines.sources.task.glue import GLUE

_TOKENIZING_STEPS = (seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim)


def make_task_arguments(dataset: Dataset, kind: str, vocabulary: seqio.Vocabulary) -> dict[str, Any]:
    """Returns the keyword arguments of `seqio.Task`, except for its name. `kind` is "classification" or "chat"."""
    features = dict.fromkeys(["inputs", "targets"], seqio.Feature(vocabulary))
    common = {"output_features": features, "preprocessors": _TOKENIZING_STEPS}
    if kind == "chat":
        return common | {
            "source": ChatSource(dataset),
            "postprocess_fn": postprocessors.qa,
            "metric_fns": [bleu, rouge],
        }
    benchmark_name = dataset.manifest.job.settings.get("task")
    if benchmark_name not in GLUE:
        return common | {"source": LabelSource(dataset), "metric_fns": [accuracy]}

    labels = list(GLUE[benchmark_name].labels)
    # Sorted, as t5 has them: MNLI's hypothesis comes before its premise.
    feature_names = sorted(GLUE[benchmark_name].features)
    format_as_text = functools.partial(
        preprocessors.glue, benchmark_name=benchmark_name, label_names=labels, feature_names=feature_names
    )
    return common | {
        "source": GlueSource(dataset),
        "preprocessors": (format_as_text, *_TOKENIZING_STEPS),
        "postprocess_fn": functools.partial(postprocessors.string_label_to_class_id, label_classes=labels),
        "metric_fns": [accuracy],
    }
