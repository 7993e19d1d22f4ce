# Segmenter, Seg-B-Mask/16 (Strudel et al., 2021): class tokens go through a transformer with the patches, and a mask
# is the cosine similarity of a class with each patch.
# Departs from the paper: a fixed temperature in the place of its code's LayerNorm over the classes, so that their
# number can change; no stochastic depth in the decoder; AdamW, not SGD; images are squashed to a square and cropped
# from that, with no sliding window or multi-scale test. We have not run it at full size.
base: setr-naive
model:
  image: {drop_path: 0.1}
  head: {kind: mask_transformer}
train: {batch_size: 8}
