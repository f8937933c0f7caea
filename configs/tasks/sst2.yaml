# Sentiment, at a size for a laptop. docs/results/methods.md has its score.
data: data/sst2
model: {name: FacebookAI/roberta-base, sequence_length: 64}
task: {kind: classification, labels: [negative, positive]}
tuning: {method: lora, rank: 4, alpha: 64, targets: [query, key, attention.output.dense]}
privacy: {method: els, level: example, epsilon: 8, delta: 1e-5, batch_size: 128, clip_norm: 8}
training: {steps: 100, learning_rate: 0.002, warmup_steps: 5, decay: linear}
