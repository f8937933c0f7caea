"""The figures of docs/results/findings.md, drawn from the product's own code."""
