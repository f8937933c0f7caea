"""The commands that make datasets: from private text, from a public corpus, and from downloads."""
