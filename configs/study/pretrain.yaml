# The study's starting model: docs/results/study.md.
data: data/study/c4
model: {tokenizer: data/study/vocabulary, layers: 2, width: 64, heads: 2, sequence_length: 32}
privacy: {method: none, batch_size: 64}
training: {steps: 3000, learning_rate: 0.005, warmup_steps: 100, decay: cosine, weight_decay: 0.05}
