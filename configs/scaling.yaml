# A small grid for `usertune scaling run`: docs/how-to/scaling.md.
data: data/private
model: {tokenizer: data/vocabulary, sequence_length: 32}
training: {steps: 200, optimizer: adam, learning_rate: 0.004}
execution: {buckets: 1}
scaling:
  batch_size: 32
  noise_batch_ratios: [0.0005, 0.002, 0.008, 0.032]
  models: [{layers: 1, width: 16, heads: 1}, {layers: 1, width: 48, heads: 2}, {layers: 2, width: 96, heads: 3}]
