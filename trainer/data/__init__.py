"""Turns a dataset's examples into the tokens of each training step."""
