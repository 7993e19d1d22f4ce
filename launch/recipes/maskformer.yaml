# MaskFormer (Cheng et al., 2021): mask embeddings over a pixel decoder, matched by their masks, with no boxes.
# Departs from the paper: a sigmoid for each phrase replaces the softmax over classes; the encoder also reads the text;
# the pixel decoder adds position embeddings, and ends in a 1 x 1 convolution; the losses are taken at half of the
# input's resolution; and the schedule is that of mdetr-fast. We have not run it at full size.
base: mdetr-masks-fast
model:
  head: {strides: [32], queries: 100, anchors: none, refine: false, deformable: false, denoising: 0}
  masks: {strides: [4, 8, 16], boxes: false}
loss: {points: 0, bce: 0, focal: 20, dice: 1}
