"""Attacks on a finished run. Each can show that a model leaks, and none that it does not."""
