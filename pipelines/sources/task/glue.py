"""The GLUE tasks that usertune knows."""

from typing import NamedTuple


class Glue(NamedTuple):
    labels: tuple[str, ...]  # as t5 spells them, in the order of their numbers
    features: tuple[str, ...]  # the sentences, as TFDS, t5 and Hugging Face name them
    tsv_columns: tuple[str, ...]  # the sentences and last the label, as GLUE's own files name them


GLUE = {
    "sst2": Glue(("negative", "positive"), ("sentence",), ("sentence", "label")),
    "mnli": Glue(
        ("entailment", "neutral", "contradiction"), ("premise", "hypothesis"), ("sentence1", "sentence2", "gold_label")
    ),
    "qqp": Glue(("not_duplicate", "duplicate"), ("question1", "question2"), ("question1", "question2", "is_duplicate")),
    "qnli": Glue(("entailment", "not_entailment"), ("question", "sentence"), ("question", "sentence", "label")),
}
