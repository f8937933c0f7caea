# The run that docs/results/methods.md varies, one key at a time.
data: data/shakespeare
model: {name: distilbert/distilgpt2, sequence_length: 32}
tuning: {method: lora}
privacy: {method: uls, epsilon: 8, cohort_size: 32, group_size: 1, clip_norm: 0.1}
training: {steps: 24, learning_rate: 0.01}
