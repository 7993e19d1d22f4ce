# MaX-DeepLab (Wang et al., 2021): a dual-path transformer, a softmax over masks and the PQ-style loss, with no boxes.
# Departs from the paper: a ResNet-50 and an encoder that also reads the text replace the axial-attention backbone; the
# dual-path blocks all follow them, at stride 16, and their memory starts from one decoder layer; an FPN replaces the
# stacked decoder, and there is no BatchNorm; a sigmoid for each phrase replaces the softmax over classes; the softmax
# over masks has one more entry, for no mask; a pixel in no true mask is not ignored, but counts as outside them all;
# of the auxiliary losses, only the mask-ID cross-entropy is kept, at a higher weight; the losses are divided by the
# number of true masks; and the schedule is that of mdetr-fast. We have not run it at full size.
base: mdetr-masks-fast
model:
  head: {strides: [16], queries: 128, anchors: none, refine: false, deformable: false, denoising: 0, encoder_layers: 2, decoder_layers: 1}
  masks: {kind: dual_path, strides: [4, 8]}
loss: {token: 3, dice: 3, mask_id: 1}
