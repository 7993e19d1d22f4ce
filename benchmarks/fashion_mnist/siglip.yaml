# siglip-b16, shrunk. Its loss, pooling, tokenizer and padding are unchanged.
base: siglip-b16
model:
  embed_dim: 96
  image: {patch_size: 7, width: 96, layers: 3, heads: 4, mlp_ratio: 2}
  text: {width: 32, layers: 1, heads: 2, mlp_ratio: 2}
  preprocess: {size: 28}
  tokenizer: {length: 16}
train: {steps: 1400, batch_size: 128, micro_batch_size: null}
