# Large tables stay in the CPU's memory, and only the rows that a batch names cross to the GPU.
name: recommender
fallback: cpu
inputs:
  user:   {dtype: int64, shape: [-1], columns: [user]}
  item:   {dtype: int64, shape: [-1], columns: [item]}
  rating: {dtype: float32, shape: [-1], columns: [rating]}
modules:
  - name: user_table
    type: Embedding
    args: {num_embeddings: 1000000, embedding_dim: 16, sparse: true}
    inputs: [user]
    device: cpu
  - name: item_table
    type: Embedding
    args: {num_embeddings: 100000, embedding_dim: 16, sparse: true}
    inputs: [item]
    device: cpu
  - {name: pair,      type: Concat,  args: {dim: 1}, inputs: [user_table, item_table], device: cuda}
  - {name: hidden,    type: Linear,  args: {in_features: 32, out_features: 64}}
  - {name: bent,      type: ReLU}
  - {name: score,     type: Linear,  args: {in_features: 64, out_features: 1}}
  - {name: predicted, type: Flatten, args: {start_dim: 0}}
  - {name: error,     type: MSELoss, inputs: [predicted, rating]}
outputs: [predicted]
loss: {error: 1.0}
optimizer: {type: Adagrad, args: {lr: 0.1}}   # it takes sparse and dense gradients alike
