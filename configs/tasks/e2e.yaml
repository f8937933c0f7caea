# Table-to-text, at a size for a laptop. docs/results/methods.md has its score.
data: data/e2e
model: {name: openai-community/gpt2, sequence_length: 96}
task: {kind: chat}
tuning: {method: lora, rank: 4, alpha: 16}
privacy: {method: els, level: example, epsilon: 8, delta: 1e-5, batch_size: 64, clip_norm: 0.1}
training: {steps: 50, learning_rate: 0.004, warmup_steps: 3, decay: linear}
execution: {buckets: 6}
