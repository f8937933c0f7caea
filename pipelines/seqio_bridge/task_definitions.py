"""The seqio Tasks that have `inputs` and `targets`, made of t5's parts."""

import functools
from typing import Any

import seqio
from t5.data import postprocessors, preprocessors
from t5.evaluation.metrics import accuracy

from pipelines.dataset import Dataset
from pipelines.seqio_bridge.metrics import bleu, rouge
from pipelines.seqio_bridge.task_sources import ChatSource, GlueSource, LabelSource
from pipelines.sources.task.glue import GLUE

_TOKENIZE = (seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim)


def task_arguments(dataset: Dataset, kind: str, vocabulary: seqio.Vocabulary) -> dict[str, Any]:
    """The keywords of `seqio.Task`, but for its name. `kind` is "classification" or "chat"."""
    features = dict.fromkeys(["inputs", "targets"], seqio.Feature(vocabulary))
    shared = {"output_features": features, "preprocessors": _TOKENIZE}
    if kind == "chat":
        return shared | {
            "source": ChatSource(dataset),
            "postprocess_fn": postprocessors.qa,
            "metric_fns": [bleu, rouge],
        }
    if (name := dataset.manifest.job.settings.get("task")) not in GLUE:
        return shared | {"source": LabelSource(dataset), "metric_fns": [accuracy]}
    labels = list(GLUE[name].labels)
    # Sorted, as t5 has them: MNLI's hypothesis comes before its premise.
    as_text = functools.partial(
        preprocessors.glue, benchmark_name=name, label_names=labels, feature_names=sorted(GLUE[name].features)
    )
    return shared | {
        "source": GlueSource(dataset),
        "preprocessors": (as_text, *_TOKENIZE),
        "postprocess_fn": functools.partial(postprocessors.string_label_to_class_id, label_classes=labels),
        "metric_fns": [accuracy],
    }
