"""The quality benchmark: what `fit` reaches, beside the first release's recipe and a tuned run without privacy."""
