# Conversations: each sampled customer gives one, and only its responses are learnt.
data: data/private
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, sequence_length: 96}
task: {kind: chat}
tuning: {method: lora, rank: 4}
privacy: {method: uls, epsilon: 8, cohort_size: 32, group_size: 1, clip_norm: 0.1}
training: {steps: 16, learning_rate: 0.005}
execution: {buckets: 1}
