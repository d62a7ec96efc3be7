inputs: {x: {dtype: float64, shape: [-1, 1], columns: [x]}}
modules:
  - {name: y, type: Linear, args: {in_features: 1, out_features: 1}}
  - {name: cost, type: MSELoss, inputs: [y, x]}
loss: cost
optimizer: SGD
