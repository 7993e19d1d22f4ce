# A tiny CLIP on generated scenes, with clip-fast's optimiser. A minute or two on two cores, with no download.
model:
  embed_dim: 64
  image: {kind: vit, patch_size: 4, width: 64, layers: 3, heads: 4, mlp_ratio: 2, positions: sincos}
  text: {kind: transformer, width: 32, layers: 1, heads: 2, mlp_ratio: 2}
  preprocess: {size: 24, like: transformers}
  tokenizer: {length: 40}
data:
  train: scenes:train
  workers: 1
  augment: {crop_area: 1}
train: {steps: 1200, batch_size: 64, save_every: 300, eval_every: 300}
optim: {name: muon, lr: 0.003, betas: [0.8, 0.95], weight_decay: 0.2, warmup: 0.03, schedule: linear}
eval:
  all-30-classes: {task: classification, data: "scenes:classes"}
  5-classes-never-trained-on: {task: classification, data: "scenes:held-out"}
