"""Tuning only the last layer of a classifier's head."""

from trainer.errors import TrainingError
from trainer.models.family import Transformer
from trainer.models.tuning.method import TuningMethod


class HeadTuning(TuningMethod):
    """Trains the layer that gives the labels' logits, on features that stay as they are.

    It has a few thousand parameters, so little noise is added, and a step needs no backward pass through the encoder.
    """

    def attach(self, model: Transformer) -> None:
        if not self.architecture.is_classifier:
            raise TrainingError("`tuning.method: head` is for classifiers. Choose another, such as lora.")

    def trains(self, name: str) -> bool:
        return False

    def trains_in_head(self, name: str) -> bool:
        return name.startswith(self.architecture.LABEL_LAYER)
