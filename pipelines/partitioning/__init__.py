"""The Beam job that groups records by user and writes the shards."""
