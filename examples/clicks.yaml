# A click log with no header: a label, 13 counts with gaps, a site's name and a list of tags.
name: clicks
fallback: cpu
inputs:
  counts: {shape: [-1, 13], columns: "c1:c13", missing: 0}
  site:   {dtype: string, columns: [c14]}
  tags:   {dtype: string, columns: [c15], ragged: true, separator: "|"}
  label:  {shape: [-1, 1], columns: [c0]}
modules:
  - {name: scaled,  type: Scale, args: {factor: 0.1}, inputs: [counts]}
  - {name: site_id, type: Hash, args: {buckets: 1000000}, inputs: [site]}
  - {name: tag_ids, type: Hash, args: {buckets: 1000000}, inputs: [tags]}
  - name: sites
    type: Embedding
    args: {num_embeddings: 1000000, embedding_dim: 8, sparse: true}
    inputs: [site_id]
    optimizer: {type: Adagrad, args: {lr: 0.5}}
  - name: bags
    type: EmbeddingBag
    args: {num_embeddings: 1000000, embedding_dim: 8, sparse: true}
    inputs: [tag_ids]
    optimizer: {type: Adagrad, args: {lr: 0.5}}
    shards: 2
  - {name: joined, type: Concat, args: {dim: 1}, inputs: [scaled, sites, bags], device: cuda}
  - {name: hidden, type: Linear, args: {in_features: 29, out_features: 32}}
  - {name: bent,   type: ReLU}
  - {name: score,  type: Linear, args: {in_features: 32, out_features: 1}}
  - {name: chance, type: Sigmoid}
  - {name: error,  type: BCEWithLogitsLoss, inputs: [score, label]}
outputs: [chance]
loss: {error: 1}
optimizer:
  type: Adam
  args: {lr: 0.003}
  schedule: {type: CosineAnnealingLR, args: {T_max: 600}, warmup_steps: 20}
metrics:
  auc: {type: BinaryAUROC, inputs: [score, label]}
batching: {max_size: 256}
