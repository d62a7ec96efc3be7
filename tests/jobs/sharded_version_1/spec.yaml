# The hidden folder beside this is what commit 2cb0a42 left when it stopped at the id 99 of data.csv.
inputs: {ids: {dtype: int64, shape: [-1], columns: [id]}}
modules:
  - {name: y, type: Embedding, args: {num_embeddings: 12, embedding_dim: 2, sparse: true}, shards: 2}
