"""Adds up a population's ledger, and keeps jobs within its cap. `pipelines.dataset.ledger` stores it.

Guarantee: a job records its charges before it draws any noise, and a capped ledger records none that would take its
total past the cap. The ε and δ of its entries add, which holds even though each job, and its ε, may be chosen after
seeing the results of the others (Rogers et al. 2016, arXiv 1605.08294).

`balance` has the arithmetic, and `account` is what a job calls.
"""
