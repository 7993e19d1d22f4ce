# SETR-Naive (Zheng et al., 2021): a ViT whose last tokens are classified by two 1 x 1 convolutions, then upsampled.
# Departs from the paper: ViT-B, not ViT-L; no auxiliary losses; AdamW, not SGD; images are squashed to a square and
# cropped from that, with no sliding window or multi-scale test. We have not run it at full size.
model:
  family: per_pixel
  image: {kind: timm, name: vit_base_patch16_384.augreg_in21k_ft_in1k, pretrained: true}
  head: {kind: naive}
  preprocess: {size: 512, resize: squash, interpolation: bilinear}
data:
  augment: {crop_area: 0.25, flip: true, jitter: 0.5}
  held_out: auto  # A tenth, unless you give an `eval`.
train: {steps: 160000, batch_size: 16, micro_batch_size: auto, eval_every: 4000}
optim: {lr: 0.00006, head_lr_scale: 10, betas: [0.9, 0.999], weight_decay: 0.01, warmup: 0.01, schedule: linear}
