"""`usertune scaling`: scaling laws for private training (McKenna et al. 2025, arXiv 2501.18914).

Their premise is that privacy affects the loss through one number, the *noise-batch ratio* σ / B: the noise multiplier
divided by the batch size. `grid` trains models of several sizes at several ratios, `surface` fits the loss to those
runs, and `query` finds the best use of a compute budget and a privacy budget on that fit.
"""
