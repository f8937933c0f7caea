# ELS on Stack Overflow at 1,024 gradients a step, for v3:4x4. docs/how-to/tpu.md says which settings are the paper's.
data: data/stackoverflow
model: {name: runs/paper/pretrain, layers: 24, width: 1024, heads: 16, vocabulary_size: 32000, sequence_length: 128}
privacy: {method: els, epsilon: 4, batch_size: 1024, group_size: 128, clip_norm: 1}
training: {steps: 10000, optimizer: adafactor, learning_rate: 0.0001}
execution: {dtype: bfloat16, checkpoint_seconds: 600}
