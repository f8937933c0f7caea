"""`usertune synthesize`: synthetic text from a finished run, and a private look at how good it is.

Guarantee: sampling reads only the release, and so costs nothing. Given an ε, the private data is read for two noisy
histograms, in `voting`, and for nothing else. The method is that of Yue et al. 2022 (arXiv 2210.14348), with the
resampling of Yu et al. 2024 (arXiv 2402.13659).

`workflow` has the steps in order.
"""
