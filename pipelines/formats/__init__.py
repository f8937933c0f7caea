"""Turns the bytes of a file format into rows, which the sources then turn into records.

Several workers can share one large file in two ways. A table is scanned once and cut between rows, into
`RecordRange`s (see `text_cuts`). An XML dump or an mbox is cut at fixed offsets, into `FileSpan`s (see `spans`).
"""
