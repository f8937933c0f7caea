"""`usertune sweep`: trains a grid of runs at equal compute, chooses on validation data, and reports on test data.

Every run uses the private data again, so a sweep costs more privacy than any one of its runs. It keeps count by
*booking* each run: storing the run's charge before the run begins. Runs that are booked together form a *stage*.
Since none of them depends on the result of another, their cost composes to far less than the sum of their ε.
"""
