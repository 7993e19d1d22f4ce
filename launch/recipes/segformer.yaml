# SegFormer-B0 (Xie et al., 2021): the hierarchical MiT encoder, and an all-MLP decoder over its four stages.
# Departs from the paper: images are squashed to a square and cropped from that, with no sliding window or multi-scale
# test; plain dropout before the classifier, as in transformers; gradient clipping. We have not run it at full size.
base: setr-naive
model:
  image: {kind: transformers, config: {model_type: segformer}, pretrained: nvidia/mit-b0}
  head: {kind: all_mlp, dropout: 0.1}
