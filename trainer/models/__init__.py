"""The model families, their tokenizers, the ways to tune them, and their files in Hugging Face's layout.

Start with `network.py`, which is what the rest of the trainer calls. An array's name ends in its axes: S is the
tokens of a row, D the model's width and V the vocabulary, so `x_SxD` holds one vector for each token.
"""
