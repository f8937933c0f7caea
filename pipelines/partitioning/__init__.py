"""The Beam job that groups records by user and writes the shards.

`job.run_job` runs it. `reading` reads the source and packs its records into blocks, `layout` decides each user's split
and shard, `selection` removes a user's duplicates and applies the caps, `partition` writes the shards, and `output`
moves them into place. Each user's data is selected and split without looking at any other user's, since the privacy
guarantee assumes that adding or removing one user changes nothing else in the dataset.
"""
