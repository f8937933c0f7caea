"""Measures what the planner needs to know of a dataset, privately or not, and of the starting model."""
