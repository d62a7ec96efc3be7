# Sentiment from raw text: the tokenizer on the CPU worker, DistilBERT on the GPU worker.
#   hetero run examples/sentiment.yaml --data examples/sentiment.csv
name: sentiment
fallback: cpu
inputs:
  text: {dtype: string}
modules:
  - name: tokens
    type: hf.Tokenizer
    args: {name: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
    device: cpu
  - name: classifier
    type: hf.Model
    args: {name: distilbert/distilbert-base-uncased-finetuned-sst-2-english}
    device: cuda
  - name: probabilities   # for each text: negative, positive
    type: Softmax
    args: {dim: -1}
    inputs: [classifier.logits]
outputs: [probabilities]
