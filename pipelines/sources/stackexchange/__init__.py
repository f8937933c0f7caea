"""The `stackexchange` source: the posts and comments of Stack Exchange dumps and CSV exports."""
