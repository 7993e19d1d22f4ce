# A tiny CLIP on generated scenes. A few minutes on two cores, with no download.
model:
  embed_dim: 64
  image: {kind: vit, patch_size: 8, width: 96, layers: 3, heads: 4, mlp_ratio: 2}
  text: {kind: transformer, width: 48, layers: 2, heads: 3, mlp_ratio: 2}
  preprocess: {size: 32}
  tokenizer: {length: 40}
data:
  train: scenes:train
  augment: {crop_area: 0.7}
train: {steps: 2000, batch_size: 128, save_every: 500, eval_every: 500}
optim: {lr: 0.003, weight_decay: 0.05}
eval:
  all-30-classes: {task: classification, data: "scenes:classes"}
  5-classes-never-trained-on: {task: classification, data: "scenes:held-out"}
