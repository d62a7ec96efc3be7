# What each picture in a folder shows, with ResNet-50.
#   hetero run examples/label.yaml --data photos --output labels.csv
name: label
fallback: cpu
inputs:
  picture: {dtype: bytes}
modules:
  - {name: pixels, type: hf.Processor, args: {name: microsoft/resnet-50}, device: cpu}
  - {name: model,  type: hf.Model,     args: {name: microsoft/resnet-50}, device: cuda}
  - {name: best,   type: hf.Labels,    args: {name: microsoft/resnet-50}}
outputs: [best.label, best.score]
batching: {max_size: 16}
