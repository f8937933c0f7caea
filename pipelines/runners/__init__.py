"""Runs Beam pipelines: in this process, in local worker processes, or on Dataflow."""
