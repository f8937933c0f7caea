"""Scores synthetic texts against real held-out users. It reads the private data exactly, so every result is private.

A score alone says little, so each is placed between a *floor* and a *ceiling*. The floor is as many samples from the
model before its training, and the ceiling is as many real texts by the training users. Each set of texts is a *source*.

`workflow` has the steps in order. Nothing here writes to release/.
"""
