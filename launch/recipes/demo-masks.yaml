# demo-mdetr with MaskFormer's mask head, on generated scenes in which shapes cover each other.
# About 5 minutes on one core, with no download.
model:
  family: grounding-masks
  image: {kind: timm, name: test_resnet}
  text: {kind: transformer, width: 48, layers: 1, heads: 2, mlp_ratio: 2, causal: false}
  head:
    kind: detr
    width: 64
    heads: 4
    hidden: 128
    dropout: 0
    encoder_layers: 1
    decoder_layers: 2
    strides: [8]
    queries: 10
    anchors: selected
    refine: true
    deformable: true
    denoising: 4
    scoring: phrase
  masks: {kind: embeddings, width: 16, strides: [1, 2], target_stride: 1}
  preprocess: {size: 64, resize: squash}
  tokenizer: {length: 64}
  phrases: 10
  threshold: 0.4
loss: {token: 10, points: 384}
data:
  train: scenes:masks
  workers: 0
  augment: {crop_area: 1}
train: {steps: 2400, batch_size: 16, save_every: 1200, eval_every: 1200}
optim: {lr: 0.002, weight_decay: 0.05, warmup: 0.05}
eval:
  unseen-scenes: {task: referring-segmentation, data: "scenes:masks-val:150"}
