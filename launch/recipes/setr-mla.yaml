# SETR-MLA (Zheng et al., 2021): four evenly spaced layers of a ViT, summed top-down, refined and concatenated.
# Departs from the paper as setr-naive does; and the logits are upsampled, not the streams before their linear
# classifier. We have not run it at full size.
base: setr-naive
model:
  head: {kind: multi_level, strides: [16, 16, 16, 16]}
