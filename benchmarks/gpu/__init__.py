"""Checks and times the private step on a GPU, with no network, no dataset and no model's weights."""
