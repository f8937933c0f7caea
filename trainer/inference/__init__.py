"""Runs a model without training it: the loss of examples, and decoding."""
