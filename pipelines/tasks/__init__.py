"""The benchmark tasks: what each is, its seqio Task, and its metrics. Importing this imports nothing heavy."""
