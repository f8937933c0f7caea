"""Where Beam runs: in local worker processes, or on Dataflow."""
