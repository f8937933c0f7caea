"""Tables whose cells have types: Excel sheets, Arrow streams, and rows that are given in Python.

Each reader spells a value as a text file would, so that the same rows give the same dataset in every format.
"""
