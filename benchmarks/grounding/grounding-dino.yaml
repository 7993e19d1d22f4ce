# A tiny MM-Grounding-DINO, from random weights, on generated scenes.
model:
  family: grounding-dino
  image:
    kind: transformers
    config: {model_type: swin, embed_dim: 24, depths: [1, 1], num_heads: [1, 2], window_size: 4, mlp_ratio: 2.0,
             drop_path_rate: 0.0}
  text:
    kind: transformers
    config: {model_type: bert, hidden_size: 48, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 96,
             hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0}
  head: {width: 64, heads: 4, hidden: 128, encoder_layers: 1, decoder_layers: 2, strides: [8, 16], queries: 10,
         drop_path: 0, scaled_logits: true, shared_box_head: false}
  preprocess: {size: 64, resize: keep_ratio, max_size: 64}
  tokenizer: {name: scenes, length: 64}
  phrases: 10
data:
  train: scenes:refs
  workers: 0
  augment: {crop_area: 1}
train: {steps: 3000, batch_size: 16, save_every: 1000, precision: fp32}
optim: {lr: 0.002, weight_decay: 0.05, warmup: 0.05}
