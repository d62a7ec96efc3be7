# distilgpt2 goes on from each text.
#   hetero run examples/complete.yaml --data examples/prompts.csv --output answers.jsonl --keep id,text
name: complete
fallback: cpu
inputs:
  text: {dtype: string}
modules:
  - {name: prompt, type: hf.Tokenizer, args: {name: distilbert/distilgpt2}, device: cpu}
  - {name: tokens, type: hf.Generate,  args: {name: distilbert/distilgpt2, max_new_tokens: 12}, device: cuda}
  - {name: answer, type: hf.Decode,    args: {name: distilbert/distilgpt2}, device: cpu}
batching: {max_size: 16}
