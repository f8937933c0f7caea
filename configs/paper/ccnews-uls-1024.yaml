# ULS on CC-News at 1,024 gradients a step, for v3:4x4. docs/how-to/tpu.md says which settings are the paper's.
data: data/ccnews
model: {name: runs/paper/pretrain, layers: 24, width: 1024, heads: 16, vocabulary_size: 32000, sequence_length: 128}
privacy: {method: uls, epsilon: 4, cohort_size: 512, group_size: 2, clip_norm: 1, population_factor: 10}
training: {steps: 2000, optimizer: adafactor, learning_rate: 0.0001}
execution: {dtype: bfloat16, checkpoint_seconds: 600}
