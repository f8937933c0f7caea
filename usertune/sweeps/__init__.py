"""`usertune sweep`: a grid of runs at equal compute, chosen on validation data and reported on test data."""
