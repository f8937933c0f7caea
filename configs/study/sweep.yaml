# ELS, ULS and training without privacy, at equal compute and with equal tuning: docs/study.md.
data: data/study/stackexchange
model: {name: runs/study/pretrain, sequence_length: 32}
privacy: {clip_norm: 0.1}
training: {steps: 40, decay: linear}
execution: {buckets: 1}
sweep:
  methods: [els, uls, none]
  epsilons: [1, 4, 16]
  budgets: [128, 512]
  group_sizes: [1, 2]
  learning_rates: [0.001, 0.003, 0.009]
  repeats: 3
  repeat: chosen
  max_examples: 0
