# The folder beside this is what commit 2cb0a42 left after 14 steps on this spec and a kill.
# acknowledged.safetensors has the weights that its server gave just before the kill.
name: bags
inputs: {ids: {dtype: int64, ragged: true}}
modules:
  - {name: bags, type: EmbeddingBag, args: {num_embeddings: 40, embedding_dim: 3, sparse: true}}
  - {name: norm, type: BatchNorm1d, args: {num_features: 3}, frozen: true}
  - {name: cost, type: L1Cost}
loss: cost
optimizer: {type: Adagrad, args: {lr: 0.1}}
