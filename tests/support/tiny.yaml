# Small enough to train in a second. Odd sizes, so that two ranks cannot split every parameter evenly.
model:
  embed_dim: 15
  image: {kind: vit, patch_size: 8, width: 27, layers: 2, heads: 3}
  text: {kind: transformer, width: 15, layers: 2, heads: 3}
  preprocess: {size: 24}
  tokenizer: {length: 32}
data: {train: "scenes:train:96", workers: 0, augment: {crop_area: 0.5}}
train: {steps: 4, batch_size: 16, log_every: 1, save_every: 2, precision: fp32, compile: false}
optim: {lr: 0.001, warmup: 2}
