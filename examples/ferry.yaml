# Tunes Granite, a mixture of experts, on a help desk's conversations, which are model-written.
# The experts, nine tenths of its weights, stay in host memory. README.md has the commands.
name: ferry
fallback: cpu
dtype: bfloat16
inputs:
  messages: {dtype: messages}
modules:
  - {name: chat, type: hf.Chat, args: {name: &base ibm-granite/granite-3.1-1b-a400m-instruct}, device: cpu}
  - name: model
    type: hf.Model
    args: {name: *base, lora: {r: 8, lora_alpha: 16, target_modules: [q_proj, v_proj, o_proj]}}
    device: cuda
    device_map: {"*.experts": host}
loss: {model.loss: 1}
optimizer: {type: AdamW, args: {lr: 2e-3}, clip_norm: 1.0}
