"""The code that the guarantee rests on. `accounting` computes ε for exactly what is done here.

The guarantee is that adding or removing all the data of one user barely changes the chance of any release. A
*unit* is what is sampled and clipped as one: a user's group of examples under ULS, or one example under ELS.

A privacy review can read the modules in this order:

1. One step: `private_mean` is the whole mechanism, and the others are its parts.
   - `secret` holds the key that all randomness comes from, and `key_file` stores it while the run is unfinished.
   - `sampling` draws the units, and `batching` gives each a row of its own.
   - `gradients` takes each unit's gradient, and `clipping` bounds it, with `ghost` and `adaptive_clipping`.
   - `noise` hides the sum, with Gaussians from `gaussian`.
2. One run: `calibration` fixes the mechanism, `charges` adds up the cost, `risk` puts that in plain rates, and
   `disclosures` says what is left out.
3. Beside training, in `queries`: `private_score` scores held-out users for the model card, and for planning,
   `survey` measures the data privately, with the queries in `noisy_statistics`. `votes` are for synthetic data.

It relies on three things outside this folder:

- `pipelines` and `trainer.data` make a user's examples and tokens from that user's data alone.
- `trainer.step.summation` only adds up what `private_mean` has clipped, over microbatches and devices. Before
  clipping, `trainer.step.layer_stacks` may regroup the parameters, which leaves their joint norm as it is.
- `trainer.training.release` publishes only the final weights and public settings.
"""
