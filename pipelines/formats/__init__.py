"""Turns the bytes of a file format into rows."""
