# Granite answers with the adapters that ferry.yaml trains, once they are exported to ferry-adapter.
name: ferry-answers
fallback: cpu
dtype: bfloat16
inputs:
  messages: {dtype: messages}
modules:
  - {name: chat, type: hf.Chat, args: {name: &base ibm-granite/granite-3.1-1b-a400m-instruct}, device: cpu}
  - name: tokens
    type: hf.Generate
    args: {name: *base, adapter: ferry-adapter, max_new_tokens: 24}
    device: cuda
    device_map: {"*.experts": host}
  - {name: answer, type: hf.Decode, args: {name: *base}, device: cpu}
