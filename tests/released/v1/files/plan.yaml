# Written by `usertune plan`. `privacy.planning` is what planning has cost: keep it with these settings.
data: datasets/users
model: {name: ./base, sequence_length: 16}
tuning: {method: lora, rank: 2}
privacy:
  method: uls
  epsilon: 8.0
  delta: 1e-06
  cohort_size: 8
  group_size: 1
  clip_norm: 0.2102
  population: 44
  planning:
    charges:
    - id: c0dd33b1d3716408c73de138d6979a7b
      unit: person
      epsilon: 3.999999996004001
      queries:
      - {name: users, epsilon: 0.5999999994}
      - {name: median examples, epsilon: 0.5999999994}
      - {name: pooled examples, epsilon: 0.7999999992000002}
      - {name: gradient norms, epsilon: 1.999999998}
      populations: [44, 110]
training: {learning_rate: 0.01, steps: 4}
execution:
  buckets: 1
  mesh: {data: 1}
  microbatch_size: 4
