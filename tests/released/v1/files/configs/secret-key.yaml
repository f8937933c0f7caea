data: ./datasets/users
execution:
  buckets: 1
  mesh: {data: 1}
  microbatch_size: 4
model: {name: ./base, sequence_length: 16}
privacy: {clipping: adaptive, cohort_size: 12, count_noise: 2.0, group_size: 2, 
    method: uls, noise_multiplier: 1.0}
training: {learning_rate: 0.01, steps: 4}
tuning: {method: lora, rank: 2}
