# Fine-tunes ResNet-50 on a folder for each class, with augmentation on the CPU worker.
name: shapes
fallback: cpu
inputs:
  picture: {dtype: bytes}
  label:   {columns: folder, classes: &classes [circle, square, triangle]}
modules:
  - {name: pixels, type: hf.Processor, args: {name: microsoft/resnet-50}, inputs: [picture], device: cpu}
  - {name: varied, type: "shape_steps:Augment", args: {size: 96}, inputs: [pixels.pixel_values]}
  - {name: model,  type: hf.Model, args: {name: microsoft/resnet-50, num_labels: 3}, device: cuda}
  - {name: error,  type: CrossEntropyLoss, inputs: [model.logits, label]}
  - {name: best,   function: "shape_steps:likeliest", args: {classes: *classes}, inputs: [model.logits]}
outputs: [best.label, best.chance]
loss: {error: 1}
optimizer: {type: AdamW, args: {lr: 1e-3, fused: true}}
metrics:
  accuracy: {type: MulticlassAccuracy, args: {num_classes: 3}, inputs: [model.logits, label]}
batching: {max_size: 16}
