"""The GLUE tasks that usertune knows."""

from typing import NamedTuple


class GlueSchema(NamedTuple):
    """The names of one GLUE task's labels and columns."""

    labels: tuple[str, ...]  # as t5 spells them, in the order of their numbers
    features: tuple[str, ...]  # the sentences, as TFDS, t5 and Hugging Face name them
    tsv_columns: tuple[str, ...]  # the sentences and last the label, as GLUE's own files name them


GLUE = {
    "sst2": GlueSchema(
        labels=("negative", "positive"),
        features=("sentence",),
        tsv_columns=("sentence", "label"),
    ),
    "mnli": GlueSchema(
        labels=("entailment", "neutral", "contradiction"),
        features=("premise", "hypothesis"),
        tsv_columns=("sentence1", "sentence2", "gold_label"),
    ),
    "qqp": GlueSchema(
        labels=("not_duplicate", "duplicate"),
        features=("question1", "question2"),
        tsv_columns=("question1", "question2", "is_duplicate"),
    ),
    "qnli": GlueSchema(
        labels=("entailment", "not_entailment"),
        features=("question", "sentence"),
        tsv_columns=("question", "sentence", "label"),
    ),
}
