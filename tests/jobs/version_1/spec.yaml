# `checkpoint` beside this file is the result of 2 epochs over data.csv, in batches of 2.
# It stands for the folders that users have: never write it anew.
name: line
inputs:
  x: {shape: [-1, 2], columns: [a, b]}
  y: {shape: [-1, 1], columns: [y]}
modules:
  - {name: fit, type: Linear, args: {in_features: 2, out_features: 1}, inputs: [x]}
  - {name: error, type: MSELoss, inputs: [fit, y]}
loss: {error: 1}
optimizer: {type: Adam, args: {lr: 0.1}}
