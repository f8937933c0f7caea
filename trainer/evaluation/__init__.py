"""Uses a finished run: held-out scores, predictions, generated text and personalization."""
