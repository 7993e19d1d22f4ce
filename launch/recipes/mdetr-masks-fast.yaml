# The recommended model with masks: mdetr-fast, with MaskFormer's mask embeddings and Mask2Former's losses on points.
# It is close to Mask DINO, but its proposals and denoising queries have no mask loss. It has no published score.
# We have not run it at full size. demo-masks is the same model, tiny.
base: mdetr-fast
model:
  family: grounding-masks
  image: {kind: timm, name: resnet50.a1_in1k, pretrained: true, frozen_statistics: true}
  text: {kind: transformers, pretrained: FacebookAI/roberta-base}
  head:
    kind: detr
    dropout: 0
    strides: [8, 16, 32, 64]
    queries: 300
    anchors: selected
    refine: true
    deformable: true
    denoising: 50
    scoring: phrase
  masks: {kind: embeddings, strides: [4]}
  preprocess: {size: 800, resize: keep_ratio, interpolation: bilinear, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  tokenizer: {name: FacebookAI/roberta-base, length: 256}
  threshold: 0.4
loss: {token: 2}
