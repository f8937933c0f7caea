# Yu et al. 2021: 20 epochs of 62,659 examples. Not run at full size; see docs/results/methods.md.
data: data/dart
model: {name: openai-community/gpt2, sequence_length: 256}
task: {kind: chat}
tuning: {method: lora, rank: 4, alpha: 32}
privacy: {method: els, level: example, epsilon: 6.8, delta: 1e-5, batch_size: 128, clip_norm: 1}
training: {steps: 9790, learning_rate: 0.0004}
