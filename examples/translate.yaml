# T5 follows the instruction at the start of each text, such as "translate English to German: ".
#   hetero run examples/translate.yaml --data examples/prompts.csv --output answers.csv --keep id
name: translate
fallback: cpu
inputs:
  text: {dtype: string}
modules:
  - {name: prompt, type: hf.Tokenizer, args: {name: google-t5/t5-small}, device: cpu}
  - {name: tokens, type: hf.Generate,  args: {name: google-t5/t5-small, max_new_tokens: 40}, device: cuda}
  - {name: answer, type: hf.Decode,    args: {name: google-t5/t5-small}, device: cpu}
batching: {max_size: 16}
