# The paper's 350M model, pretrained on C4 without the fine-tuning data. docs/how-to/tpu.md says which settings are the paper's.
data: data/c4
model: {tokenizer: data/vocabulary, layers: 24, width: 1024, heads: 16, vocabulary_size: 32000, sequence_length: 128}
privacy: {method: none, batch_size: 512}
training: {steps: 400000, optimizer: adafactor, learning_rate: 0.0003, warmup_steps: 2000, decay: cosine}
execution: {dtype: bfloat16, checkpoint_seconds: 600}
