"""`usertune ledger`: shows a population's ledger, changes its cap, and imports earlier work into it."""
