# Yu et al. 2021: 50 epochs of 67,349 examples. Not run at full size; see docs/results/methods.md.
data: data/sst2
model: {name: FacebookAI/roberta-base, sequence_length: 128}
task: {kind: classification, labels: [negative, positive]}
tuning: {method: lora, rank: 16}
privacy: {method: els, level: example, epsilon: 6.7, delta: 1e-6, batch_size: 2000, clip_norm: 10}
training: {steps: 1683, learning_rate: 0.001}
