# align, shrunk: timm's smallest EfficientNet and a one-layer BERT. Its loss and tokenizer are unchanged.
base: align
model:
  embed_dim: 64
  image: {name: test_efficientnet}
  text:
    config: {hidden_size: 32, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 64}
  preprocess: {size: 48}
  tokenizer: {length: 16}
data:
  augment: {crop_area: 1}
train: {steps: 1400, batch_size: 128, micro_batch_size: null}
optim: {lr: 0.004, warmup: 0.05}
