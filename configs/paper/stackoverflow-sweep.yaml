# ELS against ULS on Stack Overflow, for `make paper`. docs/how-to/tpu.md says which settings are the paper's.
data: data/stackoverflow
model: {name: runs/paper/pretrain, layers: 24, width: 1024, heads: 16, vocabulary_size: 32000, sequence_length: 128}
privacy: {clip_norm: 1}
training: {steps: 10000, optimizer: adafactor}
execution: {dtype: bfloat16, checkpoint_seconds: 600}
sweep:
  methods: [els, uls]
  epsilons: [1, 4, 16, 64]
  budgets: [1024, 4096, 16384]
  group_sizes: {els: [32, 128, 512], uls: [2, 8, 32]}
  learning_rates: [0.00003, 0.0001, 0.0003]
  max_examples: 100000
  then: [personalize]
