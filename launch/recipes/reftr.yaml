# Referring Transformer's box branch, without its joint segmentation.
# After Li and Sigal (2021): each phrase of a sentence becomes a query, so it needs no Hungarian matching.
# Departs from the paper: boxes only (reftr-masks has the masks); a phrase's vector comes from the sentence's own pass through BERT; it
# also predicts whether the object is present; and the schedule is that of transvg.
# Published: 85.65% on RefCOCO val, with ResNet-101 and Visual Genome pretraining. We have not run it at full size.
base: transvg
model:
  head: {kind: reftr}
  tokenizer: {length: 128}
  phrases: 4
optim: {clip_norm: 0.1}
