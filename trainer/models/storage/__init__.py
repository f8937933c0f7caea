"""Reads and writes models as transformers and PEFT store them, a tensor at a time."""

from trainer.models.storage.model import Model
from trainer.models.storage.reading import read_architecture, read_model, with_labels
from trainer.models.storage.writing import write_model

__all__ = ["Model", "read_architecture", "read_model", "with_labels", "write_model"]
