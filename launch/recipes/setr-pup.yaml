# SETR-PUP (Zheng et al., 2021): progressive upsampling, in which 3 x 3 convolutions alternate with doubling.
# Departs from the paper as setr-naive does. We have not run it at full size.
base: setr-naive
model:
  head: {kind: progressive}
