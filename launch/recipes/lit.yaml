# LiT (Zhai et al., 2022): a dual encoder from two published encoders, each named by `model.image` and `model.text`.
model:
  embed_dim: 256
  image: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
optim: {image_lr_scale: 0, text_lr_scale: 0}
