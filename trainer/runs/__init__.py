"""What a run stores: its settings, key, checkpoints, metrics and privacy statement."""
