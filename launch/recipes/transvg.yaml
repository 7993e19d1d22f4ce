# TransVG (Deng et al., 2021): a regression token in the joint encoder gives one box. 90 epochs of RefCOCO.
# Departs from the paper: ResNet-50 starts from ImageNet and has no DETR encoder after it; the layers are MDETR's;
# the token is made from the phrase, and also predicts whether the object is present; a warm-up and a cosine schedule,
# not one drop at epoch 60; Adam's eps is 1e-6, not 1e-8; a text has 40 tokens, not 20; no colour jitter or translation.
# Published: 80.3% on RefCOCO val. We have not run it at full size.
base: mdetr-r50
model:
  image: {name: resnet50.a1_in1k, pretrained: true}
  text: {pretrained: google-bert/bert-base-uncased}
  head: {kind: transvg}
  preprocess: {size: 640, resize: pad}
  tokenizer: {name: google-bert/bert-base-uncased, length: 40}
  phrases: 1
  threshold: 0.5
data:
  augment: {min_scale: 1}
loss: {l1: 1, giou: 1}
train: {steps: 170000}
optim: {text_lr_scale: 0.1, clip_norm: 0, ema: 0}
