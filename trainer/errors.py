"""The error that the trainer raises for bad input."""


class TrainingError(ValueError):
    """Bad input to the trainer. The message names the file or key, and the remedy."""
