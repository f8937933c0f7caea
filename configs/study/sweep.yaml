# ELS, ULS and training without privacy, at equal compute and with equal tuning: docs/results/study.md.
data: data/study/sentences
model: {name: runs/study/pretrain, sequence_length: 32}
privacy: {delta: 1e-6, clip_norm: 0.1}
training: {steps: 16, beta1: 0.5, warmup_steps: 2, decay: linear, decay_share: 0.5}
execution: {buckets: 1}
sweep:
  methods: [els, uls, none]
  epsilons: [1, 4]
  budgets: [256, 1024, 4096]
  group_sizes: [1, 2, 4, 8]
  learning_rates: [0.002, 0.004, 0.008]
  repeats: 3
  repeat: chosen
  max_examples: 6000
