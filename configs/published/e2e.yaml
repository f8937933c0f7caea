# Yu et al. 2021: 20 epochs of 42,061 examples. Not run at full size; see docs/results/methods.md.
data: data/e2e
model: {name: openai-community/gpt2, sequence_length: 128}
task: {kind: chat}
tuning: {method: lora, rank: 4, alpha: 32}
privacy: {method: els, level: example, noise_multiplier: 0.6, delta: 1e-5, batch_size: 128, clip_norm: 1}
training: {steps: 6572, learning_rate: 0.0004}
