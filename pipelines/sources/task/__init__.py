"""The `task` source: the files of GLUE, E2E and DART."""
