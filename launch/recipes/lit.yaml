# LiT (Zhai et al., 2022): a dual encoder from two published encoders, each named by `model.image` and `model.text`.
# As in the paper, the image encoder is frozen, and its outputs are computed once.
# It departs from the paper by freezing the text encoder too, and by training a projection on each side. That suits a few
# thousand photos. With more, train the text encoder as the paper does: optim.freeze=[image], with a lower optim.lr.
model:
  embed_dim: 256
  image: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
data:
  augment: {crop_area: 1}
train: {epochs: 20, batch_size: 256, micro_batch_size: auto, cache_frozen: true}
optim: {freeze: [image, text], lr: 0.003, weight_decay: 0.2, warmup: 0.05}
