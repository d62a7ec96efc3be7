# The hidden folder beside this is what commit 2cb0a42 left after 8 of the 20 rows of data.csv.
inputs: {x: {shape: [-1, 2], columns: [a, b]}}
modules:
  - {name: y, type: Linear, args: {in_features: 2, out_features: 1}}
