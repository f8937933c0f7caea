# ELS against ULS, with three learning rates each: docs/how-to/sweep.md.
data: data/private
model: {name: distilbert/distilgpt2, sequence_length: 64}
tuning: {method: lora, rank: 4}
privacy: {clip_norm: 0.1}
training: {steps: 40}
sweep:
  methods: [els, uls]
  epsilons: [8]
  budgets: [64]
  group_sizes: {els: [median], uls: [1]}
  learning_rates: [0.003, 0.01, 0.03]
  max_examples: 500
