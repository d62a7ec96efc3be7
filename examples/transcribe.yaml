# What is said in each clip, with Whisper.
#   hetero run examples/transcribe.yaml --data clips --output transcripts.jsonl
name: transcribe
fallback: cpu
inputs:
  sound: {dtype: bytes}
modules:
  - {name: features, type: hf.Processor, args: {name: openai/whisper-tiny}, device: cpu}
  - {name: tokens,   type: hf.Generate,  args: {name: openai/whisper-tiny}, device: cuda}
  - {name: text,     type: hf.Decode,    args: {name: openai/whisper-tiny}, device: cpu}
batching: {max_size: 8}
