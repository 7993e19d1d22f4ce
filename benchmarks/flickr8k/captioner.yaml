# SimVLM, shrunk to a small encoder and decoder over the cached features of a frozen DINOv2-small.
# captioner.py adds the data, and a tokenizer of the training captions' words.
base: simvlm
model:
  image: {kind: transformers, pretrained: facebook/dinov2-small, stride: 14}
  preprocess: {size: 112, resize: squash, patch_size: null, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  fusion: {kind: single, width: 192, layers: 1, heads: 3, mlp_ratio: 2}
  decoder_layers: 2
  tokenizer: {length: 32}
loss: {max_prefix_fraction: 0}
data:
  workers: 0
  augment: {crop_area: 1}
train: {steps: 1500, batch_size: 64, micro_batch_size: 64, precision: bf16, cache_frozen: true, log_every: 50}
optim: {name: muon, freeze: [image.maps], lr: 0.002, weight_decay: 0.1, warmup: 0.05}
