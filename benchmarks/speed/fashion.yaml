# clip-fast, shrunk to the model that both sides train in to_accuracy.py. With 16 patches, dropping some gains nothing.
base: clip-fast
model:
  embed_dim: 64
  scale: 7
  image: {patch_size: 7, width: 128, layers: 4, heads: 4}
  text: {width: 64, layers: 2, heads: 2}
  preprocess: {size: 28}
  tokenizer: {length: 12}
data:
  augment: {crop_area: 1}
  workers: 0
train: {steps: 625, batch_size: 128, micro_batch_size: null, precision: bf16, reduced: {dropped_patches: 0}}
optim: {lr: 0.004, betas: [0.8, 0.95], weight_decay: 0.6, warmup: 0.02}
