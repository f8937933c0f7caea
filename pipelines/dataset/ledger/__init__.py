"""Stores a *ledger*: the list of all that has been spent on one population of users, with an optional cap.

`events` says what a ledger holds, `log` keeps that on a disk or in a bucket, and `ties` finds a dataset's ledger.
`trainer.ledger` adds up the costs and enforces the cap.
"""
