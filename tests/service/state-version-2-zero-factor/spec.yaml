# The folder beside this is what commit 2cb0a42 left after 3 steps on this spec and a kill.
# acknowledged.safetensors has the weights that its server gave just before the kill.
name: p
inputs: {x: {shape: [-1, 2]}}
modules:
  - {name: a, type: Linear, args: {in_features: 2, out_features: 1}, inputs: [x]}
  - {name: b, type: Linear, args: {in_features: 2, out_features: 1}, inputs: [x]}
  - {name: cost, type: L1Cost, inputs: [a]}
  - {name: unused, type: L1Cost, inputs: [b]}
loss: {cost: 1, unused: 0}
optimizer: {type: AdamW, args: {lr: 0.1, weight_decay: 0.5}}
