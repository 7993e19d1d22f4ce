# A tiny CLIP for 28-pixel photos.
base: clip-vit-b32
model:
  embed_dim: 64
  image: {patch_size: 7, width: 96, layers: 4, heads: 4, mlp_ratio: 2}
  text: {width: 32, layers: 1, heads: 2, mlp_ratio: 2}
  preprocess: {size: 28}
  tokenizer: {length: 16}
data:
  augment: {crop_area: 1}
train: {steps: 2000, batch_size: 128, micro_batch_size: null}
optim: {lr: 0.002, warmup: 0.05}
