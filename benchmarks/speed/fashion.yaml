# clip-fast, shrunk to the model that both sides train in to_accuracy.py.
base: clip-vit-b32
model:
  embed_dim: 64
  image: {patch_size: 7, width: 128, layers: 4, heads: 4}
  text: {width: 64, layers: 2, heads: 2}
  preprocess: {size: 28}
  tokenizer: {length: 12}
data:
  augment: {crop_area: 1}
  workers: 0
train: {steps: 600, batch_size: 128, micro_batch_size: null, precision: bf16}
optim: {lr: 0.002, warmup: 0.05}
