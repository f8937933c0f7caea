"""Hands datasets and vocabularies to seqio, and scores predictions with its metrics."""
