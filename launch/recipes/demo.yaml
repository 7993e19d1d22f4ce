# A tiny CLIP on generated scenes. A few minutes on two cores, with no download.
model:
  embed_dim: 64
  image: {kind: vit, patch_size: 4, width: 64, layers: 3, heads: 4, mlp_ratio: 2}
  text: {kind: transformer, width: 32, layers: 1, heads: 2, mlp_ratio: 2}
  preprocess: {size: 24, like: transformers}
  tokenizer: {length: 40}
data:
  train: scenes:train
  workers: 1
train: {steps: 3200, batch_size: 64, save_every: 500, eval_every: 1000}
optim: {lr: 0.002, weight_decay: 0.05, warmup: 0.1}
eval:
  all-30-classes: {task: classification, data: "scenes:classes"}
  5-classes-never-trained-on: {task: classification, data: "scenes:held-out"}
