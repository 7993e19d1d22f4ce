# MDETR (Kamath et al., 2021), from DETR-R50 and RoBERTa-base: 40 epochs of 1.3 million texts in batches of 64.
# Departs from the paper: ResNet-50, not 101; the encoder and decoder start from DETR's; images are padded to a
# square that depends on the step, not to the batch's largest, and the limit on their longer side shrinks with their
# scale; one warm-up and cosine schedule for all weights; Adam's eps is 1e-6, not 1e-8; padding is no negative in the
# alignment loss; a text may join several captions; and in use, a box's words are read from the alignment head, not
# from the soft tokens, which need far more data to learn them.
# Published: 82.5% R@1 on Flickr30k Entities val (any box), with ResNet-101. We have not run it at full size.
model:
  family: grounding
  image: {kind: timm, name: resnet50, frozen_statistics: true}
  text: {kind: transformers, pretrained: FacebookAI/roberta-base}
  head: {kind: detr, pretrained: facebook/detr-resnet-50}
  preprocess: {size: 800, resize: keep_ratio, interpolation: bilinear, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  tokenizer: {name: FacebookAI/roberta-base, length: 256}
  threshold: 0.7
data:
  augment: {crop_area: 0.5, flip: true, min_scale: 0.6}
train: {steps: 812500, batch_size: 64, micro_batch_size: auto}
optim:
  lr: 0.0001
  image_lr_scale: 0.1
  text_lr_scale: 0.5
  betas: [0.9, 0.999]
  weight_decay: 0.0001
  warmup: 0.01
  clip_norm: 0.1
  ema: 0.9998
