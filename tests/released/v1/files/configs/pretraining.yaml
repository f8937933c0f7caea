data: ./datasets/corpus
execution:
  buckets: 1
  mesh: {data: 1}
  microbatch_size: 4
model: {heads: 1, layers: 1, sequence_length: 16, tokenizer: ./vocabulary, width: 
    8}
privacy: {batch_size: 4, method: none}
training: {learning_rate: 0.01, optimizer: adafactor, steps: 4}
