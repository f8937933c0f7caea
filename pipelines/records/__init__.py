"""Defines an input record, its owner and its date, and the settings that all sources share."""
