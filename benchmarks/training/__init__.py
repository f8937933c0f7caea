"""The trainer's benchmarks, which `make bench` runs. docs/results/speed.md has the method and the results."""
