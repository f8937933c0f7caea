data: ./datasets/users
execution:
  buckets: 1
  mesh: {data: 1}
  microbatch_size: 4
model: {name: ./base, sequence_length: 16}
training: {learning_rate: 0.01, steps: 4}
tuning: {method: lora, rank: 2}
