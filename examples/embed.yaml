# A vector for each document, with MiniLM.
#   hetero run examples/embed.yaml --data examples/prompts.csv --output vectors.parquet --keep id
name: embed
fallback: cpu
inputs:
  text: {dtype: string}
modules:
  - name: tokens
    type: hf.Tokenizer
    args: {name: sentence-transformers/all-MiniLM-L6-v2, max_length: 256}
    device: cpu
  - name: encoder
    type: hf.Model
    args: {name: sentence-transformers/all-MiniLM-L6-v2}
    device: cuda
  - name: embedding
    type: hf.Pool
    args: {mode: mean, normalize: true}
    inputs: [encoder.last_hidden_state, tokens.attention_mask]
batching: {max_size: 32}
